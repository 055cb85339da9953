"""Random calls of any shape for any loss, modelled on the example in the server's catalogue."""

from contextlib import suppress
from typing import Any

import numpy as np


def draw_call(
    description: dict[str, Any], shape: tuple[int, ...], dtype: np.dtype, options: dict[str, Any]
) -> dict[str, Any]:
    """The inputs and options of a call whose first input has `shape`."""
    random = np.random.default_rng()
    kinds = {entry["name"]: entry["kind"] for entry in description["inputs"]}
    examples = {name: np.array(value) for name, value in description["example"].items() if name in kinds}
    call = {name: value for name, value in description["example"].items() if name not in kinds} | options
    defaults = {option["name"]: option["default"] for option in description["options"]}
    axis = defaults.get("axis") or -1
    with suppress(ValueError):  # the server will say what is wrong with it
        axis = int(call.get("axis", axis))
    first, layout = examples[description["forms"][0][0]], dict(description["layouts"][0])
    if first.ndim == 3 and len(shape) == 2:  # sequences get the example's steps
        shape = (shape[0], first.shape[1], shape[1])
    if {"list", "some_classes"} & {*layout.values()}:  # room for the classes that the example names
        shape = (*shape[:-1], max(shape[-1], first.shape[-1]))
    if "elementwise" in defaults and first.ndim == 1 and "axis" not in call:
        call.setdefault("elementwise", True)
    axis %= len(shape)

    for name, example in examples.items():
        if description["row_length"] or layout[name] == "some_classes":  # a row's values go together
            rows = example[random.integers(len(example), size=shape[:axis] + shape[axis + 1 :])]
            call[name] = np.moveaxis(rows, -1, axis).astype(dtype)
            continue
        if kinds[name] == "shared":
            size = (shape[axis],) * example.ndim
        elif example.shape == first.shape:
            size = shape
        elif example.shape == first.shape[:-1] and first.ndim == 2:
            size = shape[:axis] + shape[axis + 1 :]
        else:
            call[name] = example[np.arange(shape[0]) % len(example)]
            continue
        if kinds[name] == "label":
            call[name] = random.integers(shape[axis], size=size)
        else:
            call[name] = _like(example, size, axis, random).astype(dtype, copy=False)
    for name in examples:
        call[name] = np.array(call[name])
        call[name].flags.writeable = False  # so that the client need not copy it
    return call | options


def _like(example: np.ndarray, size: tuple[int, ...], axis: int, random: np.random.Generator) -> np.ndarray:
    """Values in the example's domain: its own if they are whole numbers, else any between its extremes."""
    if (example == example.round()).all():
        return random.choice(np.unique(example).astype(np.float32), size)
    values = random.random(size, np.float32)
    values *= example.max() - example.min()
    values += example.min()
    if example.ndim > 1 and example.min() >= 0 and np.allclose(example.sum(-1), 1, atol=0.02):
        values /= values.sum(axis, keepdims=True)
    return values
