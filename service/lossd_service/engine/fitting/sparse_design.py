"""A fit's sparse features. Columns are centred in the arithmetic alone, so the matrix stays sparse."""

from typing import Any

import numpy as np

from ..job import Job
from ..linear import sparse
from ..linear.sparse import SparseRows
from ..planning.outputs import FLOAT64
from .design import BLOCK, Design, Fold, Sample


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

    def _block_entries(self) -> int:
        return max(BLOCK, 4 * self.width)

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
