"""Cuts a batch into pieces whose terms, in order, are exactly the batch's terms."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from lossd.tensors import Ref

Tensors = dict[str, np.ndarray | Ref]


class Piece(NamedTuple):
    tensors: Tensors
    origin: tuple[int, ...] = ()  # where its first term lies among the batch's, for each axis that was cut


class Cutter:
    """Knows from a loss's description which axes of its inputs run over terms."""

    def __init__(self, description: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        self._term = description["term"]
        self._outputs = ["features", *(form[0] for form in description["forms"])]
        self._shared = {each["name"] for each in description["inputs"] if each["kind"] == "shared"}
        self._options = options

    def is_shared(self, name: str) -> bool:
        """Whether every term needs the whole of this input."""
        return name in self._shared

    def size(self, tensors: Tensors) -> int:
        return sum(getattr(t, "nbytes", 0) for name, t in tensors.items() if name not in self._shared)

    def cut(self, piece: Piece, limit: int) -> Iterator[Piece]:
        """Pieces of about `limit` bytes. What cannot be cut, or has shapes that disagree, comes whole."""
        size = self.size(piece.tensors)
        for term_axis in range(self._cuttable_axes(piece.tensors) if size > limit else 0):
            along = self._along(piece.tensors, term_axis)
            lengths = {array.shape[axis] for array, axis in along.values()}
            if len(lengths) != 1:
                break
            if (length := lengths.pop()) == 1:
                continue
            step = max(1, length * limit // size)
            for start in range(0, length, step):
                part = slice(start, start + step)
                cut = {name: array[(slice(None),) * axis + (part,)] for name, (array, axis) in along.items()}
                origin = [*piece.origin, *[0] * (term_axis + 1 - len(piece.origin))]
                origin[term_axis] += start
                smaller = Piece(piece.tensors | cut, tuple(origin))
                yield from self.cut(smaller, limit) if step == 1 else [smaller]
            return
        yield piece

    def input_axis(self, tensors: Tensors, name: str, term_axis: int) -> int:
        """The axis of this input that runs along the given axis of the terms."""
        output, shape, classes = self._output_shape(tensors), _shape(tensors, name), self._class_axis(tensors)
        if classes is None or term_axis < classes or name == "sample_weight":
            return term_axis
        return term_axis + (len(shape) == len(output) and shape[classes] in (1, output[classes]))

    def _along(self, tensors: Tensors, term_axis: int) -> dict[str, tuple[np.ndarray, int]]:
        """The inputs that run along this axis of the terms, each with its own axis; none if one cannot."""
        along = {}
        for name, tensor in tensors.items():
            if name in self._shared:
                continue
            if isinstance(tensor, Ref):
                return {}
            axis = self.input_axis(tensors, name, term_axis)
            if axis < tensor.ndim and not (name == "sample_weight" and axis and tensor.shape[axis:] == (1,)):
                along[name] = tensor, axis
            elif name != "sample_weight":  # only weights may stop at the leading axes
                return {}
        return along

    def _output_shape(self, tensors: Tensors) -> tuple[int, ...]:
        return next((_shape(tensors, name) for name in self._outputs if name in tensors), ())

    def _class_axis(self, tensors: Tensors) -> int | None:
        if "axis" not in self._options or "features" in tensors:
            return None
        output, target = self._output_shape(tensors), _shape(tensors, "target")
        if self._term == "element" and output in (target, (*target, 1), target[:-1]):
            return None  # such a loss has classes only where its target is labels
        try:
            axis = self._options["axis"]
            return range(len(output))[-1 if axis is None else int(float(axis))]
        except (IndexError, ValueError, OverflowError):  # the server says what is wrong
            return None

    def _cuttable_axes(self, tensors: Tensors) -> int:
        if self._term == "call":
            return 0
        classes = self._class_axis(tensors)
        has_columns = any(_shape(tensors, n) or isinstance(tensors.get(n), Ref) for n in self._shared)
        has_rows = self._term == "row" or classes is not None or has_columns or "features" in tensors
        count = len(self._output_shape(tensors)) - has_rows
        if self._term == "example":
            count = min(count, classes != 0)
        if self._options.get("normalization") == "batch_size":  # an example that was cut would count twice
            count = min(count, 1 if classes is None else classes)
        return count


def _shape(tensors: Tensors, name: str) -> tuple[int, ...]:
    return getattr(tensors.get(name), "shape", ())
