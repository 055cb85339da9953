"""What running a block needs of the place where it runs."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from lossd_service.losses import Axes

from ..planning.layout import Shape
from .cache import TensorCache


class Transfer(Protocol):
    """One block's way in and out."""

    def send(self, array: np.ndarray | Tensor, shape: Shape, dtype: np.dtype) -> Tensor: ...

    def receive(self, target: np.ndarray, shape: Shape) -> Tensor:
        """A tensor whose values are in `target` once the transfer ends."""


class Device(ABC):
    name: str
    is_host: bool
    block_elements: int
    resident_elements: int  # of a block that need not travel
    feature_bytes: int  # of a block of a linear model's features
    output_bytes: int  # of a block of a wide linear model's output
    short_axis = 0  # a last axis below this length leaves too much of a vector empty

    def __init__(self, lanes: int, budget: int) -> None:
        """`lanes` blocks run at once, and copies of stored tensors may take `budget` bytes."""
        self.lanes = lanes
        self.copies = TensorCache(budget)

    @abstractmethod
    def info(self) -> dict[str, Any]: ...

    @abstractmethod
    def tile(self, axes: Axes, width: int) -> int:
        """How many terms a kernel gets side by side on a last axis of fixed length, or 0."""

    @abstractmethod
    def transfer(self) -> AbstractContextManager[Transfer]: ...

    @abstractmethod
    def resident(self, stored: np.ndarray) -> Any:
        """A stored tensor as blocks are to be cut from it."""

    @abstractmethod
    def place(self, array: np.ndarray, dtype: np.dtype) -> Tensor: ...

    @abstractmethod
    def product(self, left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor: ...

    def whole(self, array: np.ndarray, dtype: np.dtype, stored: bool) -> Tensor:
        """A tensor that every block uses. A stored one is converted once."""
        if not stored or (self.is_host and array.dtype == dtype):
            return self.place(array, dtype)
        return self.copies.get(array, dtype, array.size * dtype.itemsize, lambda: self.place(array, dtype))

    def operand_dtype(self, features: np.dtype, coefficients: np.dtype, compute: np.dtype) -> np.dtype:
        """The type in which a linear model's products are taken."""
        return compute

    def all_lanes(self, wanted: bool) -> AbstractContextManager[None]:
        """Gives all of the device to the block of a call that cannot be cut."""
        return nullcontext()
