"""Cuts a batch into pieces whose terms are exactly the batch's, and puts their arrays together again."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lossd.client import sparse
from lossd.client.geometry import Geometry, Shape
from lossd.errors import Index
from lossd.tensors import Ref


class Piece(NamedTuple):
    geometry: Geometry  # of the whole batch
    tensors: dict[str, Any]
    origin: Shape  # where its first term lies among the batch's
    first_entry: int = 0  # and its first sparse feature

    @property
    def size(self) -> int:
        return sum(getattr(t, "nbytes", 0) for n, t in self.tensors.items() if n not in self.geometry.shared)

    def cut(self, limit: int, term_axis: int = 0) -> Iterator["Piece"]:
        """Pieces of about `limit` bytes, in the order of their terms. What cannot be cut comes whole."""
        if self.size <= limit or term_axis >= self.geometry.separable_axes:
            yield self
            return
        along = self.geometry.along(term_axis)
        is_sparse = term_axis == 0 and sparse.INDPTR in self.tensors
        if is_sparse:
            along.pop("features", None)
        if any(isinstance(self.tensors[name], Ref) for name in along) or (
            is_sparse and not sparse.can_cut(self.tensors)
        ):
            yield self
            return
        lengths = [self.tensors[name].shape[axis] for name, axis in along.items()]
        length = max(1, *lengths, len(self.tensors[sparse.INDPTR]) - 1 if is_sparse else 1)
        step = max(1, length * limit // self.size)
        for start in range(0, length, step):
            part, first_entry = slice(start, start + step), self.first_entry
            cut = {name: self.tensors[name][(slice(None),) * axis + (part,)] for name, axis in along.items()}
            if is_sparse:
                cut |= sparse.take_rows(self.tensors, start, start + step)
                first_entry += int(self.tensors[sparse.INDPTR][start])
            origin = tuple(at + start * (axis == term_axis) for axis, at in enumerate(self.origin))
            smaller = Piece(self.geometry, self.tensors | cut, origin, first_entry)
            yield from smaller.cut(limit, term_axis + 1) if step == 1 else [smaller]

    def row_in_batch(self, name: str, index: Index) -> int | None:
        """Of an element of this piece, where that is known."""
        if name not in sparse.PARTS:
            return dict(enumerate(self.index_in_batch(name, index))).get(self.geometry.axis(name, 0))
        if name == sparse.INDPTR or not sparse.can_cut(self.tensors):
            return None
        return (
            sum(self.origin[:1])
            + int(np.searchsorted(self.tensors[sparse.INDPTR], index[0] or 0, "right"))
            - 1
        )

    def index_in_batch(self, name: str, index: Index) -> Index:
        if name in (sparse.INDICES, sparse.VALUES):
            return (self.first_entry + (index[0] or 0), *index[1:])
        moved = list(index)
        for term_axis, start in enumerate(self.origin):
            axis = self.geometry.along(term_axis).get(name, len(index))
            if axis < len(index) and (at := index[axis]) is not None:
                moved[axis] = at + start
        return tuple(moved)


class Blocks:
    """An array that comes in blocks. Where they overlap they add up, and where there is none it is 0."""

    def __init__(self) -> None:
        self._blocks: dict[tuple[Shape, Shape], np.ndarray] = {}
        self.shape: Shape = ()

    def add(self, origin: Sequence[int], block: np.ndarray) -> None:
        start = (*origin, *[0] * block.ndim)[: block.ndim]
        end = tuple(at + length for at, length in zip(start, block.shape, strict=True))
        self.shape = tuple(map(max, end, self.shape or end))
        earlier = self._blocks.get((start, end))
        self._blocks[start, end] = block if earlier is None else earlier + block

    def whole(self) -> np.ndarray:
        whole = np.zeros(self.shape, np.result_type(*{block.dtype for block in self._blocks.values()}))
        for (start, end), block in self._blocks.items():
            whole[tuple(map(slice, start, end))] += block
        return whole
