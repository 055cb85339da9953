"""A call that is sent again and again, with the reply that it must get."""

import math
from collections.abc import Awaitable
from typing import Any

import numpy as np

from lossd import AsyncClient
from lossd.result import Result


class Probe:
    def __init__(self, loss: str, gradient: bool, arguments: dict[str, Any]) -> None:
        self.loss, self._gradient, self._arguments = loss, gradient, arguments
        self.size = sum(value.nbytes for value in arguments.values() if isinstance(value, np.ndarray))

    def send(self, client: AsyncClient) -> Awaitable[Result]:
        return (client.gradient if self._gradient else client.loss)(self.loss, **self._arguments)

    def expect(self, result: Result) -> "Probe":
        self._value = result.value
        self._arrays = []
        for array in _arrays(result):
            right = array.astype(np.float32 if array.itemsize == 2 else array.dtype)
            share = 1e-2 if array.itemsize == 2 else 1e-4
            self._arrays.append((right, share**2 * _squared_norm(right)))
        return self

    def matches(self, result: Result) -> bool:
        """Equal but for rounding, which depends on the block that a call joined and on the kernel."""
        arrays = _arrays(result)
        if not math.isclose(result.value, self._value, rel_tol=1e-5) or len(arrays) != len(self._arrays):
            return False
        for array, (right, allowed) in zip(arrays, self._arrays, strict=True):
            if array.shape != right.shape:
                return False
            if not (
                _squared_norm(array - right) <= allowed or np.array_equal(array, right)
            ):  # as infinities are
                return False
        return True


def _arrays(result: Result) -> list[np.ndarray]:
    return [result.outputs[name] for name in sorted(result.outputs)]


def _squared_norm(array: np.ndarray) -> float:
    return float(np.vdot(array, array))
