"""The host, where a block's arrays are used in place."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossd_service.losses import Axes

from ..planning.layout import Shape
from .arrays import as_array, as_tensor, copy, plain
from .device import Device


class _Transfer:
    def __init__(self) -> None:
        self._returns: list[tuple[np.ndarray, np.ndarray]] = []

    def __enter__(self) -> "_Transfer":
        return self

    def __exit__(self, fault: object, *_: object) -> None:
        for target, staged in () if fault else self._returns:
            copy(target, staged)

    def send(self, array: np.ndarray | Tensor, shape: Shape, dtype: np.dtype) -> Tensor:
        return as_tensor(plain(as_array(array) if isinstance(array, Tensor) else array, dtype).reshape(shape))

    def receive(self, target: np.ndarray, shape: Shape) -> Tensor:
        if target.flags.c_contiguous:
            return as_tensor(target.reshape(shape))
        staged = np.empty(target.shape, target.dtype)
        self._returns.append((target, staged))
        return as_tensor(staged.reshape(shape))


class Cpu(Device):
    name = "cpu"
    is_host = True
    block_elements = resident_elements = 1 << 18
    feature_bytes = 4 << 20  # they stay in cache between their two products
    output_bytes = 52 << 20
    narrow_rows = 32  # up to this length, rows are turned so that vectors run across them
    tile_terms = 128
    short_axis = 16

    def __init__(self, lanes: int) -> None:
        super().__init__(lanes, 1 << 30)

    def info(self) -> dict[str, Any]:
        return {"name": self.name, "threads": self.lanes}

    def tile(self, axes: Axes, width: int) -> int:
        narrow = axes in (Axes.CLASSES, Axes.VECTOR, Axes.EXAMPLE) and width <= self.narrow_rows
        return self.tile_terms if narrow else 0

    def transfer(self) -> _Transfer:
        return _Transfer()

    def resident(self, stored: np.ndarray) -> Any:
        return stored

    def place(self, array: np.ndarray, dtype: np.dtype) -> Tensor:
        return as_tensor(plain(array, dtype))

    def product(self, left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
        # NumPy's BLAS is up to twice as quick as torch's at matrix-vector products.
        return torch.from_numpy(
            np.matmul(left.numpy(), right.numpy(), out=None if out is None else out.numpy())
        )

    @contextmanager
    def all_lanes(self, wanted: bool) -> Iterator[None]:
        torch.set_num_threads(self.lanes if wanted else 1)
        try:
            yield
        finally:
            torch.set_num_threads(1)
