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
from ..linear import sparse
from ..linear.sparse import SparseRows
from ..planning.outputs import FLOAT64

Fold = Callable[[Callable[[Any], Any], Iterable[Any], Callable[[Any], object]], None]

_BLOCK = 1 << 20  # entries
_SAMPLE_ROWS = 30_000  # or 100 a column, if that is more
_GRAM_BLOCK = 1 << 18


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
        self.sample_rows = min(self.rows, max(_SAMPLE_ROWS, 100 * self.width))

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
        return Sample(rows, self.rows / len(range(0, self.rows, stride)), None, stride == 1)

    def gram(self, sample: Sample, weights: np.ndarray) -> np.ndarray:
        """Σ weight·x·xᵀ over the sample's rows, where x ends in a 1."""
        assert isinstance(sample.rows, slice)
        total, stride = np.zeros((self.width + 1,) * 2), sample.rows.step
        step = max(_GRAM_BLOCK // self.width, 256)

        def multiply(start: int) -> np.ndarray:
            own = weights[start : start + step, None]
            rows = np.empty((len(own), self.width + 1))
            np.subtract(
                self._matrix(slice(start * stride, (start + step) * stride, stride)),
                self.mean,
                out=rows[:, :-1],
            )
            rows[:, -1] = 1
            if own.min() < 0:
                return (rows * own).T @ rows
            rows *= np.sqrt(own)
            return rows.T @ rows  # BLAS knows that this is symmetric

        self._fold(multiply, range(0, len(weights), step), total.__iadd__)
        return total

    def gram_diagonal(self, weights: np.ndarray) -> np.ndarray:
        """Roughly that of `gram` on all rows, for each column of `weights`."""
        return np.outer(np.where(self.scale < math.inf, self.scale, 0) ** 2, weights.sum(0))

    def gram_cost(self) -> float:
        """In multiplications, of which a pass over the features takes as long as 30 for each entry."""
        return self.sample_rows * self.width**2

    def _blocks(self) -> list[slice]:
        step = max(1, self.rows * self._block_entries() // max(self.entries, 1))
        return [slice(start, min(start + step, self.rows)) for start in range(0, self.rows, step)]

    def _block_entries(self) -> int:
        return _BLOCK if self._tensors["features"].dtype == FLOAT64 else _BLOCK // 8  # a copy stays in cache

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

    def _moments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mean, and about it the mean square and size: of some rows, if a column varies in those."""
        some = self._matrix(slice(0, self.rows, max(1, self.entries // _GRAM_BLOCK)))
        mean = some[0] + (some - some[0]).mean(0) if self._has_intercept else np.zeros(self.width)
        moments = _about(some, mean) / len(some)
        if len(some) < self.rows and len(flat := np.flatnonzero(moments[0] == 0)):
            whole = np.zeros((2, len(flat)))
            self._fold(
                lambda rows: _about(self._matrix(rows)[:, flat], mean[flat]), self._blocks(), whole.__iadd__
            )
            moments[:, flat] = whole / self.rows
        return mean, moments[0], moments[1]


def _about(features: np.ndarray, mean: np.ndarray) -> np.ndarray:
    sizes = np.abs(features - mean)
    return np.stack([np.einsum("ij,ij->j", sizes, sizes), sizes.sum(0)])


class SparseDesign(Design):
    def __init__(self, job: Job, has_intercept: bool, fold: Fold) -> None:
        super().__init__(job, has_intercept, fold)
        self._parts = {it.start: SparseRows.of(job.tensors, it, self.width, FLOAT64) for it in self._blocks()}
        self._matrices: dict[int, tuple[Any, Any]] = {}
        self._leverage: np.ndarray | None = None

    def tidy(self, counted: np.ndarray) -> None:
        super().tidy(counted)
        for part in self._parts.values():
            part.values = np.nan_to_num(part.values, posinf=0, neginf=0)
        self._matrices.clear()

    def sample(self) -> Sample:
        """A row is the likelier the more it holds of some column's weight, so no rare column is missed."""
        chances = np.ones(self.rows)
        if not (is_whole := 2 * self.sample_rows > self.rows):
            inverse = 1 / self._squares.clip(min=np.finfo(float).tiny) / self.rows

            def weigh(rows: slice) -> None:
                chances[rows] = self._squared(rows).matrix @ inverse + 1 / self.rows

            self._fold(weigh, self._blocks(), lambda _: None)
            chances = np.minimum(chances * (self.sample_rows / chances.sum()), 1)
        rows = np.flatnonzero(np.diff(chances.cumsum().astype(np.int64), prepend=0))
        parts = []
        for block in self._blocks():
            own = slice(*np.searchsorted(rows, (block.start, block.stop)))
            part = self._matrix(block) if is_whole else self._matrix(block)[rows[own] - block.start]
            parts.append((own, part, part.T.tocsr()))
        return Sample(rows, 1 / chances[rows], parts, is_whole)

    def gram(self, sample: Sample, weights: np.ndarray) -> np.ndarray:
        total = np.zeros((self.width + 1,) * 2)

        def multiply(part: tuple[slice, Any, Any]) -> tuple[np.ndarray, np.ndarray]:
            own, rows, columns = part
            weighted = columns.copy()
            weighted.data *= weights[own][columns.indices]
            return (weighted @ rows).toarray(), columns @ weights[own]

        def add(part: tuple[np.ndarray, np.ndarray]) -> None:
            total[:-1, :-1] += part[0]
            total[:-1, -1] += part[1]

        self._fold(multiply, sample.features, add)
        total[-1, -1] = weights.sum()
        centred = total[:-1, -1] - self.mean * total[-1, -1]
        total[:-1, :-1] -= np.outer(self.mean, total[:-1, -1]) + np.outer(centred, self.mean)
        total[:-1, -1] = total[-1, :-1] = centred
        return total

    def gram_diagonal(self, weights: np.ndarray) -> np.ndarray:
        total = np.zeros((self.width, weights.shape[1]))
        self._fold(
            lambda rows: self._squared(rows).transposed @ weights[rows], self._blocks(), total.__iadd__
        )
        uncentred = np.where(self._squares > 0, self._squares, 1)
        return np.vstack(
            [total * (np.minimum(self.scale[:-1] ** 2, uncentred) / uncentred)[:, None], weights.sum(0)]
        )

    def gram_cost(self) -> float:
        return (
            150 * self.sample_rows * (self.entries / self.rows) ** 2 + 30 * len(self._parts) * self.width**2
        )

    def _block_entries(self) -> int:
        return max(_BLOCK, 4 * self.width)

    def _matrix(self, rows: slice) -> Any:
        return self._both(rows)[0]

    def _transposed(self, rows: slice) -> Any:
        return self._both(rows)[1]

    def _both(self, rows: slice) -> tuple[Any, Any]:
        if rows.start not in self._matrices:
            self._matrices[rows.start] = self._parts[rows.start].matrix, self._parts[rows.start].transposed
        return self._matrices[rows.start]

    def _squared(self, rows: slice) -> SparseRows:
        return self._parts[rows.start].with_values(self._parts[rows.start].values ** 2)

    def _rows_not_finite(self, rows: slice) -> np.ndarray:
        return self._parts[rows.start].rows_not_finite()

    def _check(self, row: int) -> None:
        sparse.check_row(self._tensors, row)

    def _moments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        def sums(rows: slice) -> np.ndarray:
            part, ones = self._parts[rows.start], np.ones(rows.stop - rows.start)
            kinds = part.values, part.values**2, np.abs(part.values)
            return np.stack([part.with_values(values).transposed @ ones for values in kinds])

        totals = np.zeros((3, self.width))
        self._fold(sums, self._blocks(), totals.__iadd__)
        mean, self._squares, sizes = totals / self.rows
        mean *= self._has_intercept
        squares = np.maximum(self._squares - mean**2, 1e-12 * self._squares)  # repeated entries blur it
        return mean, squares, sizes * squares / self._squares
