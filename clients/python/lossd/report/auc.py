"""The exact area under the ROC curve and DeLong's placements, in every slice and in bounded memory.

Each part is sorted by score and cut at shared edges. The pieces between two edges make a band, which fits
the memory. One sweep over the bands, from the lowest scores up, gives every row its `rank`: the weight of the
other class below it in its slice, plus that of the class at or below it. Ranks go back in the same pieces.
"""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lossd.report import inference
from lossd.report.columns import SCORES, chained, numbers
from lossd.report.estimators import Estimator, Influence
from lossd.report.shelf import Kept
from lossd.report.slices import Part
from lossd.report.sorting import Groups, arranged, changes, narrowed, restored, stable_sort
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
        self._orders: dict[int, Kept] = {}
        self._ranks: dict[int, list[Kept]] = {}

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
        # A power of two brings each class of each slice to a like total, without rounding.
        self._units = np.ldexp(1.0, -np.frexp(totals)[1]) if self._weighted else np.ones_like(totals)
        self._classes = totals * self._units
        self._below = np.zeros(totals.shape, np.float64 if self._weighted else np.int64)
        self._rank_type = np.float64 if self._weighted or self.count[0] >= 2**31 else np.uint32
        self._area = np.zeros(len(self.count))
        self.noise = np.full(len(self.count), _WEIGHTED_NOISE if self._weighted else inference.ROUNDING)
        keys = np.sort(self._keys(chained(self._samples))) if self._samples else np.zeros(0, np.int64)
        marks, times = np.unique(keys[_SAMPLES::_SAMPLES], return_counts=True)
        self._edges = np.union1d(marks, marks[times > 1] + 1)  # a very common score is a band of its own

    def cut(self, work: Workspace, parts: Sequence[Part], side: int) -> list[list[tuple[int, Kept]]]:
        """Each band's pieces, with the part that each is from."""

        def cut_part(part: Part) -> list[tuple[int, Kept]]:
            rows, codes = part.sides[side](), part.codes()
            order, keys = stable_sort(self._keys(part.scores.pop(side)()))
            columns = {"key": keys, "positive": arranged(_positive(rows).view(np.uint8), order)}
            if self._weighted:
                weights = numbers(rows, "weight", 1.0)
                columns["weight"] = np.ones(len(keys)) if weights is None else arranged(weights, order)
            for at, slices in enumerate(part.slices[1:], 1):
                numbered = narrowed(slices, len(self.count)).take(codes[at].to_numpy())
                columns[f"slice {at}"] = arranged(numbered, order)
            if order is not None:
                self._orders[part.index] = work.shelf.keep(pa.table({"order": order.astype(np.int32)}))
            cuts = np.concatenate([[0], keys.searchsorted(self._edges), [len(keys)]])
            filled = np.flatnonzero(np.diff(cuts))
            pieces = work.shelf.keep_pieces(pa.table(columns), [*cuts[filled].tolist(), len(keys)])
            return list(zip(filled.tolist(), pieces, strict=True))

        bands: list[list[tuple[int, Kept]]] = [[] for _ in range(len(self._edges) + 1)]
        for part, pieces in zip(parts, work.map(cut_part, parts), strict=True):
            self._ranks[part.index] = []
            for band, piece in pieces:
                bands[band].append((part.index, piece))
        return bands

    def sweep(self, work: Workspace, bands: list[list[tuple[int, Kept]]]) -> None:
        """Ranks every row, and finds the value."""
        for at, band in enumerate(bands):
            work.check()
            if 0 < at < len(self._edges) and self._edges[at] - 1 == self._edges[at - 1]:
                ranks = [work.shelf.keep(table) for table in self._rank_ties([piece for _, piece in band])]
            elif band:
                tables = [piece() for _, piece in band]
                cuts = np.cumsum([0, *map(len, tables)]).tolist()
                ranks = work.shelf.keep_pieces(self._rank(pa.concat_tables(tables)), cuts)
            for (part, _), piece in zip(band, ranks if band else [], strict=True):
                self._ranks[part].append(piece)
            band.clear()
        pairs = 2 * self._classes.prod(0)
        self.value = np.where(pairs > 0, np.minimum(self._area / pairs, 1), np.nan)
        # u = weight · (rank − centre) · scale, with a centre and a scale for each class of each slice
        self._centres = 2 * self._classes[::-1] * [1 - self.value, self.value]
        self._scales = self._units * [[-1], [1]] / pairs

    def with_ranks(self, rows: pa.Table, part: Part) -> pa.Table:
        """The part's rows with a column of ranks for each grouping."""
        ranks = pa.concat_tables([piece() for piece in self._ranks.pop(part.index)])
        kept = self._orders.pop(part.index, None)
        order = None if kept is None else kept()["order"].to_numpy().astype(np.intp)
        for name in ranks.column_names:
            rows = rows.append_column(name, pa.array(restored(ranks[name].to_numpy(), order)))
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

    def _groupings(self, band: pa.Table) -> list[np.ndarray]:
        """For each grouping, every row's slice."""
        named = [band[name].to_numpy() for name in band.column_names if name.startswith("slice")]
        return [np.zeros(len(band), np.uint8), *named]

    def _rank(self, band: pa.Table) -> pa.Table:
        order, keys = stable_sort(band["key"].to_numpy())
        positive = arranged(band["positive"].to_numpy(), order)
        weights = arranged(band["weight"].to_numpy(), order) if self._weighted else None
        ranks = {}
        for grouping, slices in enumerate(self._groupings(band)):
            groups = Groups(arranged(slices, order) if grouping else slices)
            grouped = None if weights is None else groups.arrange(weights)
            found = self._rank_sorted(groups.arrange(keys), groups.arrange(positive), grouped, groups)
            ranks[f"rank {grouping}"] = restored(
                found, groups.order if order is None else groups.arrange(order)
            )
        return pa.table(ranks)

    def _rank_sorted(
        self, keys: np.ndarray, positive: np.ndarray, weights: np.ndarray | None, groups: Groups
    ) -> np.ndarray:
        """The ranks of a band's rows, which are sorted by slice and then by score."""
        new = changes(keys)
        new[groups.starts] = True
        new[0] = False
        cells = new.astype(np.intp)
        cells.cumsum(out=cells)  # each row's step: its place among the distinct scores
        steps, firsts = int(cells[-1]) + 1, cells[groups.starts]
        cells += positive * np.intp(steps)
        if weights is not None:
            weights = weights * np.where(positive, *(groups.spread(units) for units in self._units[::-1]))
        held = np.bincount(cells, weights, 2 * steps).reshape(2, steps)

        before = self._below[:, groups.slices]
        after = self._below[:, groups.slices] = before + np.add.reduceat(held, firsts, axis=1)
        before[:, 1:] -= after[:, :-1]  # so that one running sum starts each slice from its own total
        ranks = held[::-1] * 2
        ranks[:, firsts] += 2 * before[::-1]
        ranks.cumsum(axis=1, out=ranks)
        ranks -= held[::-1]
        self._area[groups.slices] += np.add.reduceat(held[1] * ranks[1], firsts)
        return ranks.astype(self._rank_type, copy=False).take(cells)

    def _rank_ties(self, pieces: list[Kept]) -> Iterator[pa.Table]:
        """The ranks of each piece of a band with one score, which may have any number of rows."""

        def cells(piece: pa.Table) -> list[np.ndarray]:
            classes = piece["positive"].to_numpy() * np.intp(len(self.count))
            return [classes + slices for slices in self._groupings(piece)]

        held = np.zeros_like(self._below)
        for piece in pieces:
            table = piece()
            weights = table["weight"].to_numpy() if self._weighted else None
            for grouping in cells(table):
                held += np.bincount(grouping, weights, held.size).reshape(held.shape)
        held = held * self._units if self._weighted else held
        ranks = (2 * self._below + held)[::-1].astype(self._rank_type, order="C")
        self._area += held[1] * ranks[1]
        self._below += held
        for piece in pieces:
            yield pa.table({f"rank {at}": ranks.take(grouping) for at, grouping in enumerate(cells(piece()))})


def _positive(rows: pa.Table) -> np.ndarray:
    return rows["label"].to_numpy() > 0
