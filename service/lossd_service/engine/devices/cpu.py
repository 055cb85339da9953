"""The host, where a block's arrays are used in place."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossd.tensors import BFLOAT16
from lossd_service.losses import Axes

from .copies import Copies

# Requests and stored tensors are read-only, and no kernel writes to an input.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")

Shape = tuple[int, ...]


def as_tensor(array: np.ndarray) -> Tensor:
    if array.dtype.kind == "V":  # bfloat16
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_array(tensor: Tensor) -> np.ndarray:
    return (
        tensor.view(torch.int16).numpy().view(BFLOAT16) if tensor.dtype is torch.bfloat16 else tensor.numpy()
    )


@functools.cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def plain(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Contiguous, aligned and of that type, copied only if need be."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype == dtype:
        return array
    result = np.empty(array.shape, dtype)
    copy(result, array)
    return result


def copy(target: np.ndarray, source: np.ndarray) -> None:
    """NumPy is the quicker, but for half floats and for rows of a few numbers."""
    if source.size > 4096 and source.dtype.kind in "fV" and source.flags.aligned:
        short = min(zip(target.squeeze().strides, target.squeeze().shape, strict=True))[1] < 8
        if short or (2 in (source.itemsize, target.itemsize) and source.dtype != target.dtype):
            as_tensor(target).copy_(as_tensor(source))
            return
    np.copyto(target, source, casting="unsafe")


class Transfer:
    """One block's way in and out."""

    def __init__(self) -> None:
        self.returns: list[tuple[np.ndarray, Any]] = []

    def send(self, array: np.ndarray | Tensor, shape: Shape, dtype: np.dtype) -> Tensor:
        return as_tensor(plain(as_array(array) if isinstance(array, Tensor) else array, dtype).reshape(shape))

    def receive(self, target: np.ndarray, shape: Shape) -> Tensor:
        """A tensor whose values are in `target` once the transfer ends."""
        if target.flags.c_contiguous:
            return as_tensor(target.reshape(shape))
        staged = np.empty(target.shape, target.dtype)
        self.returns.append((target, staged))
        return as_tensor(staged.reshape(shape))


class Cpu:
    name = "cpu"
    is_host = True
    block_elements = 1 << 18
    resident_elements = 1 << 18  # of a block that need not travel
    narrow_rows = 32  # up to this length, rows are turned so that vectors run across them
    tile_terms = 128
    feature_bytes = 4 << 20  # a block of features stays in cache between its two products
    output_bytes = 52 << 20  # a block of a wide linear model's output

    def __init__(self, lanes: int, budget: int = 1 << 30) -> None:
        self.lanes = lanes
        self.copies = Copies(budget)

    def info(self) -> dict[str, Any]:
        return {"name": self.name, "threads": self.lanes}

    def tile(self, axes: Axes, width: int) -> int:
        """How many terms a kernel gets side by side on a last axis of fixed length, or 0."""
        narrow = axes in (Axes.CLASSES, Axes.VECTOR, Axes.EXAMPLE) and width <= self.narrow_rows
        return self.tile_terms if narrow else 0

    @contextmanager
    def transfer(self) -> Iterator[Transfer]:
        transfer = Transfer()
        yield transfer
        for target, staged in transfer.returns:
            copy(target, staged)

    def resident(self, stored: np.ndarray) -> Any:
        """A stored tensor as blocks are to be cut from it."""
        return stored

    def whole(self, array: np.ndarray, dtype: np.dtype, stored: bool) -> Tensor:
        """A tensor that every block uses. A stored one is converted once."""
        if not stored or (self.is_host and array.dtype == dtype):
            return self.place(array, dtype)
        return self.copies.get(array, dtype, array.size * dtype.itemsize, lambda: self.place(array, dtype))

    def place(self, array: np.ndarray, dtype: np.dtype) -> Tensor:
        return as_tensor(plain(array, dtype))

    def operand_dtype(self, features: np.dtype, coefficients: np.dtype, compute: np.dtype) -> np.dtype:
        return compute

    def product(self, left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
        # NumPy's BLAS is up to twice as quick as torch's at matrix-vector products.
        return torch.from_numpy(
            np.matmul(left.numpy(), right.numpy(), out=None if out is None else out.numpy())
        )
