"""J's second derivative by the parameters: as a matrix where that is cheap, and else by its products."""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, cg

_NULL = 1e-13  # eigenvalues below this share of the largest are rounding
_MOST_PRODUCTS = 250


class Curvature(Protocol):
    """Vectors are flat parameters."""

    diagonal: np.ndarray
    is_convex: bool
    unsolved: float  # the share of the last right-hand side that lay where there is no curvature

    def times(self, vector: np.ndarray) -> np.ndarray: ...

    def solve(self, right: np.ndarray, accuracy: float, free: np.ndarray | None = None) -> np.ndarray:
        """With `free`, only those move, and a direction with no curvature gets a very long step."""


def _equilibrating(diagonal: np.ndarray) -> np.ndarray:
    return 1 / np.sqrt(np.where(diagonal != 0, np.abs(diagonal), 1))


class Matrix:
    def __init__(self, matrix: np.ndarray, norm: np.ndarray) -> None:
        """Of equally good steps the shortest is taken, with `norm` weighing the parameters."""
        self.diagonal, self.is_convex, self.unsolved = matrix.diagonal().copy(), True, 0.0
        self._norm, self._scale = norm, _equilibrating(self.diagonal)
        matrix *= self._scale
        matrix *= self._scale[:, None]
        self._matrix = matrix  # with 1 on its diagonal, so that a column's unit does not matter
        self._factor: torch.Tensor | None = None
        self._spectrum: tuple[np.ndarray, np.ndarray] | None = None

    def times(self, vector: np.ndarray) -> np.ndarray:
        return self._matrix @ (vector / self._scale) / self._scale

    def solve(self, right: np.ndarray, accuracy: float, free: np.ndarray | None = None) -> np.ndarray:
        right = right * self._scale
        if free is not None:
            step = np.zeros_like(right)
            step[free] = _substitute(self._damped_factor(free), right[free])
            return step * self._scale
        if self._factor is None and self._spectrum is None:
            self._decompose()
        if self._factor is not None:
            return _substitute(self._factor, right) * self._scale
        assert self._spectrum
        values, vectors = self._spectrum
        parts, is_null = right @ vectors, values <= _NULL * values.max()
        self.unsolved = np.linalg.norm(parts[is_null]).item() / (np.linalg.norm(parts).item() or 1)
        step = vectors[:, ~is_null] @ (parts[~is_null] / values[~is_null]) * self._scale
        null = vectors[:, is_null] * self._scale[:, None]
        return step - null @ np.linalg.lstsq(null * self._norm[:, None], step * self._norm, rcond=None)[0]

    def _decompose(self) -> None:
        """By torch, whose LAPACK lets the event loop run meanwhile."""
        factor, failed = torch.linalg.cholesky_ex(torch.from_numpy(self._matrix))
        if not failed and factor.diagonal().min() > 1e-5:
            self._factor = factor
            return
        values, vectors = (it.numpy() for it in torch.linalg.eigh(torch.from_numpy(self._matrix)))
        self.is_convex = bool(values[0] >= -1e-5 * values[-1])
        self._spectrum = np.abs(values), vectors  # so that a step leads away from a saddle

    def _damped_factor(self, free: np.ndarray) -> torch.Tensor:
        part, added = torch.from_numpy(self._matrix[np.ix_(free, free)]), 0.0
        for damping in 1e-10 * 100.0 ** np.arange(9):
            part.diagonal().add_(damping - added)
            factor, failed = torch.linalg.cholesky_ex(part)
            if not failed:
                break
            added = damping
        self.is_convex = bool(damping < 1e-3)
        return factor


def _substitute(factor: torch.Tensor, right: np.ndarray) -> np.ndarray:
    return torch.cholesky_solve(torch.from_numpy(right)[:, None], factor)[:, 0].numpy()


class Products:
    """Solves by conjugate gradients, with the diagonal as the preconditioner."""

    unsolved = 0.0

    def __init__(self, times: Callable[[np.ndarray], np.ndarray], diagonal: np.ndarray) -> None:
        self.times, self.diagonal, self.is_convex = times, diagonal, True

    def solve(self, right: np.ndarray, accuracy: float, free: np.ndarray | None = None) -> np.ndarray:
        scale = _equilibrating(self.diagonal) * (1 if free is None else free)
        damping, size = 1e-12 if free is None else 1e-7, np.linalg.norm(right * scale).item()

        def times(vector: np.ndarray) -> np.ndarray:
            product = scale * self.times(scale * vector)
            self.is_convex &= bool(vector @ product >= -1e-5 * (vector @ vector))
            return product + damping * vector

        if not 0 < size < math.inf:
            return np.zeros_like(right)
        operator = LinearOperator((len(right),) * 2, times, dtype=float)
        step = cg(operator, right * scale / size, rtol=accuracy, maxiter=_MOST_PRODUCTS)[0] * scale * size
        return step if step @ right > 0 else right * scale * scale
