"""A block's weights, on the host. Labels are made safe here, before any kernel can index with them."""

import math
from collections.abc import Mapping

import numpy as np

from ..planning.fields import WEIGHT
from ..planning.plan import FLOAT64, Plan


def weigh(plan: Plan, arrays: dict[str, np.ndarray], sound: bool = False) -> np.ndarray | None:
    """Each term's weight, or None if all are 1. It is NaN where a weight or a label is bad.

    Takes `sample_weight` out of `arrays`, and leaves the labels there as int64 within the classes.
    If an earlier pass has found them `sound`, they are not tested again.
    """
    weight = arrays.pop(WEIGHT, None)
    if weight is not None:
        weight = weight.astype(FLOAT64 if weight.dtype.itemsize == 8 else plan.compute, copy=False)
        if not (sound or ((distinct := unspread(weight)).min() >= 0 and distinct.max() < math.inf)):
            weight = np.where((weight >= 0) & (weight < math.inf), weight, math.nan)
    if plan.ignored is None:
        return weight

    given, ignore = arrays[plan.ignored], plan.options["ignore_index"]
    usable = None
    if plan.labels:
        labels = arrays[plan.labels] = given.astype(np.int64, copy=False)
        usable = labels.view(np.uint64) < plan.layout.classes  # as unsigned, a negative label is huge
        if given.dtype.kind != "i":
            usable &= labels == given
        if np.count_nonzero(usable) < usable.size:
            arrays[plan.labels] = labels * usable
        elif not 0 <= ignore < plan.layout.classes:
            return weight

    kept = given != (ignore if given.dtype.kind in "iu" else np.float64(ignore))
    if plan.layout.events[plan.ignored]:  # many labels to a term: the loss leaves out those marked -1
        assert usable is not None
        arrays[plan.ignored] = np.where(kept, arrays[plan.ignored], -1)
        within = tuple(range(1, 1 + len(plan.layout.events[plan.ignored])))
        usable, kept = (usable | ~kept).all(within), kept.any(within)
    elif usable is None and np.count_nonzero(kept) == kept.size:
        return weight
    weight = kept.astype(plan.compute) if weight is None else weight * kept
    if sound or usable is None or (good := usable | (weight == 0)).all():
        return weight
    return np.where(good, weight, math.nan)


def shares(plan: Plan, arrays: Mapping[str, np.ndarray], weight: np.ndarray | None) -> np.ndarray | None:
    """What each term adds to the count, or None if each adds 1. As in torch, class weights count."""
    if plan.labels and "class_weight" in plan.shared:
        share = arrays["class_weight"].astype(FLOAT64).reshape(-1)[arrays[plan.labels]]
        return share if weight is None else share * weight
    return weight


def unspread(array: np.ndarray) -> np.ndarray:
    """A broadcast array's own numbers, each once."""
    return (
        array[tuple(slice(None if stride else 1) for stride in array.strides)]
        if 0 in array.strides
        else array
    )
