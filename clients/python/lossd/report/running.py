"""A loss's values and errors in one pass and fixed memory, for rows that need no matching and no clusters."""

import threading
from typing import Any

import numpy as np

from lossd.report import inference

_ROWS, _CLUSTERS, _SUM, _COUNT, _SQUARES, _CROSS, _COUNT_SQUARES = range(7)


class RunningMeans:
    """For each slice: ΣS and ΣW, and with r = S − m·W about the slice's own mean m, Σr², ΣrW and ΣW²."""

    def __init__(self) -> None:
        self._moments = np.zeros((7, 0))
        self._lock = threading.Lock()

    @np.errstate(all="ignore")
    def add(
        self, sums: np.ndarray, counts: np.ndarray | None = None, codes: np.ndarray | None = None
    ) -> None:
        """`codes` has each row's slice, from 0. Any thread may call this."""
        slices = None if codes is None else codes.astype(np.intp, copy=False)

        def total(values: np.ndarray) -> np.ndarray:
            return (
                values.sum(keepdims=True, dtype=np.float64) if slices is None else np.bincount(slices, values)
            )

        rows = np.array([len(sums)]) if slices is None else np.bincount(slices)
        moments = np.zeros((7, len(rows)))
        moments[_ROWS], moments[_SUM] = rows, total(sums)
        moments[_COUNT] = rows if counts is None else total(counts)
        centres = _means(moments)
        residuals = np.full(len(sums), centres[0]) if slices is None else centres.take(slices)
        if counts is not None:
            residuals *= counts
        np.subtract(sums, residuals, out=residuals)
        left_over = total(residuals)  # the rounding of the first sum
        if counts is None:
            moments[_CLUSTERS], moments[_CROSS], moments[_COUNT_SQUARES] = rows, left_over, rows
        else:
            moments[_CLUSTERS], moments[_CROSS] = total(counts > 0), total(residuals * counts)
            moments[_COUNT_SQUARES] = total(counts * counts)
        moments[_SQUARES] = total(np.square(residuals, out=residuals))
        shift = np.where(np.isfinite(left_over) & (moments[_COUNT] > 0), left_over, 0)
        moments[_SUM] = np.where(shift != 0, centres * moments[_COUNT] + shift, moments[_SUM])
        _move(moments, _means(moments) - centres)
        with self._lock:
            both = np.zeros((7, 2, max(len(rows), self._moments.shape[1])))
            both[:, 0, : self._moments.shape[1]], both[:, 1, : len(rows)] = self._moments, moments
            self._moments = _pooled(both)

    def whole(self) -> "RunningMeans":
        """All the rows as one slice."""
        whole = RunningMeans()
        whole._moments = _pooled(self._moments[:, :, None].copy())
        return whole

    @np.errstate(all="ignore")
    def entries(
        self, confidence: float = 0.95, finish: inference.Finish | None = None
    ) -> list[dict[str, Any]]:
        """Each slice's entry of a report, with its `rows`."""
        inference.check_confidence(confidence)
        rows, clusters, sums, counts, squares = self._moments[:_CROSS]
        means = np.where(counts > 0, sums / counts, np.nan)
        values, slopes = inference.finished(means, finish)
        squares = np.maximum(squares, 0) * (slopes / counts) ** 2
        estimate = inference.estimate(values, squares, clusters, inference.ROUNDING * np.abs(means * slopes))
        totals = {"sum": inference.nullable(sums), "count": counts.tolist()}
        sizes = {"rows": rows.astype(int).tolist(), "clusters": clusters.astype(int).tolist()}
        return inference.records({**inference.describe(estimate, confidence), **totals, **sizes})


def _means(moments: np.ndarray) -> np.ndarray:
    return np.where(moments[_COUNT] > 0, moments[_SUM] / moments[_COUNT], 0)


def _move(moments: np.ndarray, shift: np.ndarray) -> None:
    """Takes the moments about a mean that is greater by `shift`."""
    moments[_SQUARES] += shift * (shift * moments[_COUNT_SQUARES] - 2 * moments[_CROSS])
    moments[_CROSS] -= shift * moments[_COUNT_SQUARES]


@np.errstate(all="ignore")
def _pooled(moments: np.ndarray) -> np.ndarray:
    """Adds along axis 1."""
    _move(moments, _means(moments.sum(1, keepdims=True)) - _means(moments))
    return moments.sum(1)
