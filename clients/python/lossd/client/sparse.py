"""Sparse features, which travel as the three arrays of a CSR matrix."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lossd.client.arrays import is_torch, to_array
from lossd.errors import InvalidArgument

INDPTR, INDICES, VALUES = PARTS = ("features.indptr", "features.indices", "features.values")
WIDTH = "n_features"


@dataclass(frozen=True)
class Sparse:
    """A CSR matrix that can stand as `features`. `put` returns one whose three parts are refs."""

    indptr: Any
    indices: Any
    values: Any
    shape: tuple[int, int]

    @property
    def parts(self) -> tuple[Any, Any, Any]:
        return self.indptr, self.indices, self.values


def to_sparse(value: Any) -> Sparse | None:
    """A sparse matrix of SciPy or torch, in any format. None for anything else."""
    if hasattr(value, "tocsr"):
        if value.ndim != 2:
            raise InvalidArgument(f"sparse features need the shape (N, D), not {value.shape}", "features")
        matrix = value.tocsr()
        entries = slice(matrix.indptr[-1])  # its arrays may have room to spare
        return Sparse(matrix.indptr, matrix.indices[entries], matrix.data[entries], matrix.shape)
    if is_torch(value) and value.ndim == 2 and not value.dense_dim():
        matrix = value.detach()
        if matrix.is_sparse_csr:
            indptr, indices = matrix.crow_indices().numpy(force=True), matrix.col_indices().numpy(force=True)
        else:
            matrix = matrix.to_sparse_coo().coalesce()
            rows, indices = matrix.indices().numpy(force=True)
            indptr = np.searchsorted(rows, np.arange(len(matrix) + 1))
        return Sparse(indptr, indices, to_array(matrix.values(), VALUES), tuple(matrix.shape))
    return value if isinstance(value, Sparse) else None


def expand_sparse(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """The fields as the service takes them: sparse `features` become three tensors and `n_features`."""
    if (matrix := to_sparse(fields.get("features"))) is None:
        return fields
    for name in PARTS:
        if fields.get(name) is not None:
            raise InvalidArgument(f"give features or {name}, not both", name)
    if fields.get(WIDTH) not in (None, width := int(matrix.shape[1])):
        raise InvalidArgument(f"n_features is {fields[WIDTH]}, but features has {width} columns", WIDTH)
    others = {name: value for name, value in fields.items() if name != "features"}
    return others | dict(zip(PARTS, matrix.parts, strict=True)) | {WIDTH: width}


def can_cut(tensors: Mapping[str, Any]) -> bool:
    """A malformed matrix goes whole, as its pieces might hide the fault from the server."""
    indptr, indices, values = parts = [tensors.get(name, "") for name in PARTS]
    if not all(isinstance(part, np.ndarray) and part.ndim == 1 for part in parts):
        return False
    is_ordered = indptr.dtype.kind in "iu" and indptr[0] == 0 and (indptr[:-1] <= indptr[1:]).all()
    return bool(is_ordered and indptr[-1] == len(indices) == len(values))


def take_rows(tensors: Mapping[str, Any], start: int, stop: int) -> dict[str, np.ndarray]:
    indptr = tensors[INDPTR][start : stop + 1]
    entries = slice(indptr[0], indptr[-1])
    return {INDPTR: indptr - indptr[0], INDICES: tensors[INDICES][entries], VALUES: tensors[VALUES][entries]}
