"""The exact area under the ROC curve, with weights and ties, and DeLong's influences."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lossd.report import inference
from lossd.report.columns import SCORES, chained, numbers
from lossd.report.estimators import Estimator, Influence
from lossd.report.ranking import Ranking, Sorted
from lossd.report.slices import Part
from lossd.report.sorting import Groups, narrowed
from lossd.report.workspace import Workspace

_SAMPLES = 256  # of each part's scores, from which the edges are chosen
_WEIGHTED_NOISE = 1e-11  # running sums of weights round, where those of counts are exact


class Auc(Estimator):
    higher_is_better = has_classes = True
    width = 2
    columns_of_influence = ("label", "weight")

    def __init__(self) -> None:
        self._samples: list[pa.Table] = []
        self._kinds: set[str] = set()
        self._weighted = False
        self._lock = threading.Lock()

    def sample(self, rows: pa.Table, part_rows: int) -> None:
        """Sees each part once, before `settle`."""
        kinds = [name for name in SCORES if name in rows.column_names and rows[name].null_count < len(rows)]
        picks = np.random.default_rng(0).integers(len(rows), size=1 + len(rows) * _SAMPLES // part_rows)
        with self._lock:
            self._samples.append(rows.select(kinds).take(picks))
            self._kinds.update(kinds)
            self._weighted |= "weight" in rows.column_names

    def totals(self, rows: pa.Table, groups: Groups) -> list[np.ndarray]:
        positive, weights = groups.arrange(_positive(rows)), self.weights(rows, groups)
        if weights is not None:
            return [groups.sum(weights * ~positive), groups.sum(weights * positive)]
        positives = groups.sum(positive)
        return [groups.sizes - positives, positives]

    def settle(self, totals: np.ndarray) -> None:
        self.count = totals.sum(0)
        self.value = np.full(len(self.count), np.nan)  # until the sweep
        # A power of two brings each class of each slice to a like total, without rounding.
        self._units = np.ldexp(1.0, -np.frexp(totals)[1]) if self._weighted else np.ones_like(totals)
        self._classes = totals * self._units
        self.noise = np.full(len(self.count), _WEIGHTED_NOISE if self._weighted else inference.ROUNDING)

    def sort(self, work: Workspace, parts: Sequence[Part], side: int) -> list[Sorted]:
        """The first step of ranking, after `settle`."""
        sampled = np.sort(self._keys(chained(self._samples)))
        marks, times = np.unique(sampled[_SAMPLES::_SAMPLES], return_counts=True)
        edges = np.union1d(marks, marks[times > 1] + 1)  # a very common score is a band of its own
        units = self._units if self._weighted else None
        self._ranking = Ranking(work, edges, len(parts[0].slices), self._classes, units)

        def sort_part(part: Part) -> Sorted:
            rows, codes = part.sides[side](), part.codes()
            tables = [narrowed(of_codes, len(self.count)) for of_codes in part.slices]
            slices = [tables[at].take(codes[at].to_numpy()) for at in range(1, len(tables))]
            keys = self._keys(part.scores.pop(side)())
            return self._ranking.sort(keys, _positive(rows), numbers(rows, "weight", 1.0), slices)

        return list(work.map(sort_part, parts))

    def sweep(self, parts: Sequence[Sorted], part_rows: int) -> None:
        """The second step, which finds the value."""
        self._ranking.sweep(parts, part_rows)
        pairs = 2 * self._classes.prod(0)
        self.value = np.where(pairs > 0, np.minimum(self._ranking.area / pairs, 1), np.nan)
        # u = weight · (rank − centre) · scale, with a centre and a scale for each class of each slice
        self._centres = 2 * self._classes[::-1] * [1 - self.value, self.value]
        self._scales = self._units * [[-1], [1]] / pairs

    def with_ranks(self, rows: pa.Table, part: Part) -> pa.Table:
        """The part's rows with a column of ranks for each grouping."""
        for grouping, ranks in enumerate(self._ranking.ranks(part.index)):
            rows = rows.append_column(f"rank {grouping}", pa.array(ranks))
        return rows

    def influence(self, rows: pa.Table, groups: Groups, grouping: int) -> Influence:
        positive, weights = groups.arrange(_positive(rows)), self.weights(rows, groups)
        cells = np.arange(0, 2 * len(groups.slices), 2).repeat(groups.sizes)
        cells += positive
        values = self._centres.T[groups.slices].take(cells)
        np.subtract(groups.arrange(rows[f"rank {grouping}"].to_numpy()), values, out=values)
        values *= self._scales.T[groups.slices].take(cells)
        if weights is None:
            return Influence(values, None, (positive, ~positive))
        counted = weights > 0
        return Influence(values * weights, counted, (positive & counted, ~positive & counted))

    def fields(self) -> dict[str, list[Any]]:
        return {**super().fields(), "higher_is_better": [True] * len(self.count)}

    def _keys(self, rows: pa.Table) -> np.ndarray:
        """Integers in the order of the scores. A run with both kinds is ranked by logit."""
        scores, logits = (numbers(rows, name, np.nan) if name in self._kinds else None for name in SCORES)
        if scores is not None and len(self._kinds) == 2:
            scores = np.log(scores) - np.log1p(-scores)
        if logits is not None:
            scores = logits if scores is None else np.fmax(scores, logits)
        assert scores is not None
        bits = (scores + 0.0).view(np.int64)  # -0.0 becomes 0.0
        return bits if bits.min() >= 0 else bits ^ ((bits >> 63) & np.iinfo(np.int64).max)


def _positive(rows: pa.Table) -> np.ndarray:
    return rows["label"].to_numpy() > 0
