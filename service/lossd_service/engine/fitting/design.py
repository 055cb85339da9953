"""A fit's features as a linear map from its parameters to the model's output.

Parameters are a matrix: a row for each feature, a last one for the intercept, and a column for each output.
With an intercept the columns count as centred, so that a large mean costs no digits.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from lossd_service.losses import Finite

from ..devices.arrays import plain
from ..faults import check_whole
from ..job import Job
from ..planning.outputs import FLOAT64

Fold = Callable[[Callable[[Any], Any], Iterable[Any], Callable[[Any], object]], None]

BLOCK = 1 << 20  # entries
_SAMPLE_ROWS = 30_000  # or 100 a column, if that is more
_MEASURED_ROWS = 2048
_CHUNK = 1 << 18  # entries


def sample_rows(rows: int, width: int) -> int:
    """How many rows a Hessian is gathered from, at first."""
    return min(rows, max(_SAMPLE_ROWS, 100 * width))


class Sample(NamedTuple):
    """Rows that stand for all, each for as many as its weight."""

    rows: slice | np.ndarray
    weights: np.ndarray | float
    features: Any
    is_whole: bool


class Design:
    """Dense features. `fold` runs blocks on the engine's threads, and adds their results in order."""

    mean: np.ndarray
    scale: np.ndarray  # each parameter row's root mean square feature
    peak: np.ndarray  # and its typical size where it is not 0

    def __init__(self, job: Job, has_intercept: bool, fold: Fold) -> None:
        *rows, self.width = job.plan.shapes["features"]
        self.rows, self.entries = math.prod(rows), job.plan.entries
        self._tensors, self._has_intercept, self._fold = job.tensors, has_intercept, fold
        self._is_tidied = False
        self.mean = np.zeros(self.width)
        self.sample_rows = sample_rows(self.rows, self.width)
        self._chunk = max(
            _CHUNK // self.width, min(256, _CHUNK * 16 // self.width), 1
        )  # rows that are copied

    def times(self, parameters: np.ndarray) -> np.ndarray:
        coefficients, output = parameters[:-1], np.empty((self.rows, parameters.shape[1]))
        intercept = parameters[-1] - self.mean @ coefficients

        def multiply(rows: slice) -> None:
            np.add(self._matrix(rows) @ coefficients, intercept, out=output[rows])

        self._fold(multiply, self._blocks(), lambda _: None)
        return output

    def transposed_times(self, slopes: np.ndarray) -> np.ndarray:
        total = np.zeros((self.width + 1, slopes.shape[1]))

        def add(part: tuple[np.ndarray, np.ndarray]) -> None:
            total[:-1] += part[0]
            total[-1] += part[1]

        self._fold(
            lambda rows: (self._transposed(rows) @ slopes[rows], slopes[rows].sum(0)), self._blocks(), add
        )
        total[:-1] -= np.outer(self.mean, total[-1])
        total[-1] *= self._has_intercept
        return total

    def tidy(self, counted: np.ndarray) -> None:
        """Raises for a value that is not finite in a row that counts. In other rows it is 0 from now on."""

        def inspect(rows: slice) -> None:
            spoilt = self._rows_not_finite(rows) + rows.start
            for row in spoilt[counted[spoilt]][:1].tolist():
                self._check(row)

        self._fold(inspect, self._blocks(), lambda _: None)
        self._is_tidied = True

    def measure(self) -> None:
        """Finds the columns' centres and scales."""
        mean, squares, sizes = self._moments()
        is_constant = ~(squares > 0)
        self.mean = mean
        self.scale = np.append(np.where(is_constant, math.inf, np.sqrt(squares)), 1.0)
        self.peak = np.append(np.where(is_constant, 0, squares / sizes), 1.0)

    def sample(self) -> Sample:
        stride = self.rows // self.sample_rows
        rows = slice(0, self.rows, stride)
        count = len(range(0, self.rows, stride))
        kept = self._centred(rows) if count <= self._chunk else None
        return Sample(rows, self.rows / count, kept, stride == 1)

    def gram(self, sample: Sample, weights: np.ndarray) -> np.ndarray:
        """Σ weight·x·xᵀ over the sample's rows, where x ends in a 1."""
        assert isinstance(sample.rows, slice)

        def multiply(part: slice, rows: slice) -> np.ndarray:
            own, centred = (
                weights[part, None],
                self._centred(rows) if sample.features is None else sample.features,
            )
            if own.min() < 0 < own.max():
                return (centred * own).T @ centred
            weighted = centred * np.sqrt(np.abs(own))
            return weighted.T @ weighted * (-1 if own.min() < 0 else 1)  # BLAS sees that it is symmetric

        return self._sum_over(sample.rows.step, multiply)

    def gram_diagonal(self, weights: np.ndarray) -> np.ndarray:
        """Roughly that of `gram` on all rows, for each column of `weights`."""
        return np.outer(np.where(self.scale < math.inf, self.scale, 0) ** 2, weights.sum(0))

    def _blocks(self) -> list[slice]:
        step = max(1, self.rows * self._block_entries() // max(self.entries, 1))
        return [slice(start, min(start + step, self.rows)) for start in range(0, self.rows, step)]

    def _block_entries(self) -> int:
        return BLOCK if self._tensors["features"].dtype == FLOAT64 else BLOCK // 8  # a copy stays in cache

    def _matrix(self, rows: slice) -> Any:
        features = self._tensors["features"].reshape(self.rows, -1)[rows]
        features = (
            features if features.dtype == FLOAT64 and features.flags.aligned else plain(features, FLOAT64)
        )
        return np.nan_to_num(features, posinf=0, neginf=0) if self._is_tidied else features

    def _transposed(self, rows: slice) -> Any:
        return self._matrix(rows).T

    def _rows_not_finite(self, rows: slice) -> np.ndarray:
        return np.flatnonzero(~np.isfinite(self._matrix(rows)).all(1))

    def _check(self, row: int) -> None:
        features = self._tensors["features"]
        check_whole(
            "features", Finite, features.reshape(self.rows, -1)[row], row * self.width, features.shape
        )

    def _centred(self, rows: slice) -> np.ndarray:
        """With a last column of ones."""
        features = self._matrix(rows)
        centred = np.empty((len(features), self.width + 1))
        np.subtract(features, self.mean, out=centred[:, :-1])
        centred[:, -1] = 1
        return centred

    def _sum_over(self, stride: int, work: Callable[[slice, slice], np.ndarray]) -> np.ndarray:
        """Over every so many rows, in chunks. `work` gets a chunk's place among those rows, and among all."""
        total: Any = 0

        def add(part: np.ndarray) -> None:
            nonlocal total
            total += part

        def chunk(start: int) -> np.ndarray:
            stop = start + self._chunk
            return work(slice(start, stop), slice(start * stride, stop * stride, stride))

        self._fold(chunk, range(0, -(-self.rows // stride), self._chunk), add)
        return total

    def _moments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mean, and about it the mean square and size: of some rows, if a column varies in those."""
        stride = max(1, self.rows // _MEASURED_ROWS)
        count, mean = -(-self.rows // stride), np.zeros(self.width)
        if self._has_intercept:
            first = self._matrix(slice(0, 1))[0]  # so that a constant column's mean is exact
            mean = first + self._sum_over(stride, lambda _, rows: (self._matrix(rows) - first).sum(0)) / count
        moments = self._sum_over(stride, lambda _, rows: _about(self._matrix(rows), mean)) / count
        if stride > 1 and len(flat := np.flatnonzero(moments[0] == 0)):
            whole = self._sum_over(1, lambda _, rows: _about(self._matrix(rows)[:, flat], mean[flat]))
            moments[:, flat] = whole / self.rows
        return mean, moments[0], moments[1]


def _about(features: np.ndarray, mean: np.ndarray) -> np.ndarray:
    sizes = np.abs(features - mean)
    return np.stack([np.einsum("ij,ij->j", sizes, sizes), sizes.sum(0)])
