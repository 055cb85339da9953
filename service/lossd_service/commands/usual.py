"""Each loss's usual calls, made from its example in the catalogue."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lossd_service.engine import catalogue
from lossd_service.losses import LOSSES, Axes
from lossd_service.losses.inputs import SHARED

_LARGE = 1 << 16  # elements, which are too many to be joined


class Call(NamedTuple):
    loss: str
    gradient: bool
    tensors: dict[str, np.ndarray]
    options: dict[str, Any]


def usual_call(name: str, gradient: bool, dtype: type, elements: int = 0) -> Call:
    """The example, repeated until its first input has about that many elements."""
    loss = LOSSES[name]
    form, fields = loss.forms[0], catalogue.describe(name)["example"]
    copies = max(1, elements // np.size(fields[form.first]))
    if loss.traits.coupled:  # whose work grows with the square of its rows
        copies = min(copies, 256)
    tensors = {}
    for field in filter(fields.__contains__, form.inputs):
        axes = form.inputs[field].axes
        array = np.array(fields[field], np.int64 if axes is Axes.LABEL else dtype)
        tensors[field] = array if axes in (*SHARED, Axes.COLUMN) else array.repeat(copies, 0)
    options = {field: value for field, value in fields.items() if field not in tensors}
    return Call(name, gradient and bool(form.outputs), tensors, options)


def usual_calls(name: str) -> Iterator[Call]:
    """Small and large, with and without the gradient, in both types. Wide rows take a small call's kernel."""
    for choice in itertools.product((True, False), (np.float32, np.float64), (0, _LARGE)):
        yield usual_call(name, *choice)
