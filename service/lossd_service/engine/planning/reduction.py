"""How a call's terms become its value: the count, the mean, the last step, the scale and the penalty."""

import inspect
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lossd.errors import InvalidArgument
from lossd_service.losses import PENALTIES, Form, Loss, sqrt
from lossd_service.losses.inputs import Count
from lossd_service.losses.registry import Finish

from .fields import WEIGHT
from .layout import Layout


class OwnCount(NamedTuple):
    """A loss's own rule for what each term adds to the count."""

    function: Count  # with its options filled in
    inputs: dict[str, str]  # by parameter


class Undefined(InvalidArgument):
    """No input is out of its domain, and yet there is no result."""


@dataclass(slots=True)
class Reduction:
    loss: Loss
    output: str  # the input that is blamed for an undefined result
    is_mean: bool
    finish: Finish | None
    scale: float
    penalties: dict[str, float]  # the strengths that were given
    own_count: OwnCount | None = None
    counted_axes: tuple[int, ...] | None = None  # the axes of the terms that give the count, if no value does
    fixed_count: float | None = None

    def factor(self, count: float) -> float:
        """What the weighted sum is multiplied by, where there is no last step."""
        if not self.is_mean:
            return self.scale
        return self.scale / count if count else 0.0

    def factors(self, total: float, count: float) -> tuple[float, float]:
        """The kernel's `factor` and `curvature`, which take derivatives through the last step."""
        _, slope, bend = self._finished(total, count)
        factor = self.factor(count) * slope
        return factor, bend / slope / slope / self.scale if self.scale and slope else 0.0

    def value(self, total: float, count: float, penalty: float = 0.0) -> float:
        if self.finish:
            total = self._finished(total, count)[0]
        elif self.is_mean:
            total = total / count if count else 0.0
        value = self.scale * (total + penalty)
        if value != value or count == math.inf:
            raise self.undefined(count)
        return value

    def values(self, sums: np.ndarray, counts: np.ndarray, out: np.ndarray) -> np.ndarray:
        """`value` of each sum and count, with no penalty."""
        if self.finish and self.finish is not sqrt:
            out.flat[:] = [
                self._finished(float(s), float(n))[0] for s, n in zip(sums.flat, counts.flat, strict=True)
            ]
        else:
            np.divide(sums, counts if self.is_mean else 1, out=out)
            if self.is_mean and not counts.all():
                out[counts == 0] = 0
            if self.finish:
                np.sqrt(out, out=out)
        if self.scale != 1 and np.isnan(np.multiply(out, self.scale, out=out)).any():
            raise self.undefined()
        return out

    def undefined(self, count: float = 0.0) -> InvalidArgument:
        if count == math.inf:
            return InvalidArgument("sample_weight adds up to more than a float64 holds", WEIGHT)
        if not self.scale:
            return Undefined("scale is 0 and the loss is infinite, so the result is undefined", "scale")
        message = f"{self.output} gives infinities that cancel, so {self.loss.name} has no defined result"
        return Undefined(message, self.output)

    def _finished(self, total: float, count: float) -> tuple[float, float, float]:
        if not count or total != total:
            return total * count, 0.0, 0.0
        reduced = total / count if self.is_mean else total
        try:
            return self.finish(reduced) if self.finish else (reduced, 1.0, 0.0)
        except (ArithmeticError, ValueError) as error:
            message = f"{self.loss.name} has no result for terms that come to {reduced:g}: {error}"
            raise Undefined(message, self.output) from None


def plan_reduction(
    loss: Loss, form: Form, layout: Layout, options: Mapping[str, Any], given: Collection[str], ignores: bool
) -> Reduction:
    """`given` names the call's inputs and options. If it `ignores`, a target can leave its term out."""
    output = "features" if "features" in given else form.first
    penalties = {name: options[name] for name in PENALTIES if name in given}
    finish = loss.traits.finish if options.get("finish") else None
    reduction = Reduction(loss, output, options["reduction"] == "mean", finish, options["scale"], penalties)
    chosen = {loss.options[name].counts.get(options[name]) for name in form.options & loss.options.keys()}
    own_count = _own_count(loss, form, options, given)
    if "examples" in chosen:
        reduction.counted_axes = tuple(range(layout.example_axes))
    elif "terms" in chosen or not (ignores or own_count or WEIGHT in given):
        reduction.counted_axes = tuple(range(len(layout.terms)))
    else:
        reduction.own_count = own_count
        return reduction
    lengths = [layout.terms[axis] for axis in reduction.counted_axes]
    reduction.fixed_count = float(math.prod(lengths) if layout.rows * layout.inner else 0)
    return reduction


def _own_count(loss: Loss, form: Form, options: Mapping[str, Any], given: Collection[str]) -> OwnCount | None:
    counts = [declared.count for name, declared in form.inputs.items() if name in given]
    counts += [option.count for name, option in loss.options.items() if options[name]]
    for count in filter(None, counts):
        names = inspect.signature(count).parameters
        inputs = {it: (form.labels or "") if it == "labels" else it for it in names if it not in options}
        if all(name in given for name in inputs.values()):
            return OwnCount(partial(count, **{it: options[it] for it in names if it in options}), inputs)
    return None
