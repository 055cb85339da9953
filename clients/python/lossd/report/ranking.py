"""Ranks every row among the other class of its slice, in bounded memory.

A row's rank is the weight of the other class below its score, plus that at or below it: twice DeLong's
placement, before it is divided by the class's weight. Each part is sorted by score and cut at shared edges.
The pieces between two edges make a band, which fits the memory. One sweep over the bands, from the lowest
scores up, gives the ranks, and they go back to their parts in the same pieces.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lossd.report.shelf import Kept, KeptBytes, joined
from lossd.report.sorting import Groups, arranged, changes, restored, stable_sort
from lossd.report.workspace import Workspace


class Sorted(NamedTuple):
    """A part's rows by score."""

    records: KeptBytes
    cuts: np.ndarray  # where each band starts, and where the last ends
    order: Kept | None


class Ranking:
    """`edges` are keys. `units` scale the weights, by class and slice, and are None where all weigh 1."""

    def __init__(
        self,
        work: Workspace,
        edges: np.ndarray,
        groupings: int,
        classes: np.ndarray,
        units: np.ndarray | None,
    ) -> None:
        self._work, self._edges, self._units = work, edges, units
        self._below: np.ndarray = np.zeros(classes.shape, np.int64 if units is None else np.float64)
        self.area = np.zeros(classes.shape[1])  # for each slice, the positives' weights times their ranks
        self._slice_fields = [f"slice {at}" for at in range(1, groupings)]
        slices = [(name, np.min_scalar_type(len(self.area))) for name in self._slice_fields]
        weight = [] if units is None else [("weight", np.float64)]
        self._record = np.dtype([("key", np.int64), *weight, ("positive", np.uint8), *slices])
        rank = np.uint32 if units is None and classes.max() < 2**31 else np.float64
        self._ranks = np.dtype([(str(at), rank) for at in range(groupings)])
        self._orders: list[Kept | None] = []
        self._blocks: list[KeptBytes] = []
        self._offsets = np.zeros((0, 0), np.int64)  # where each part's ranks start in each block

    def sort(
        self, keys: np.ndarray, positive: np.ndarray, weights: np.ndarray | None, slices: Sequence[np.ndarray]
    ) -> Sorted:
        """One part's rows. `slices` has their slices in each grouping but the whole."""
        order, keys = stable_sort(keys)
        records = np.empty(len(keys), self._record)
        records["key"], records["positive"] = keys, arranged(positive, order)
        if self._units is not None:
            records["weight"] = 1 if weights is None else arranged(weights, order)
        for name, column in zip(self._slice_fields, slices, strict=True):
            records[name] = arranged(column, order)
        cuts = np.concatenate([[0], keys.searchsorted(self._edges), [len(keys)]])
        kept = None if order is None else self._work.shelf.keep(pa.table({"order": order.astype(np.int32)}))
        return Sorted(self._work.shelf.keep_bytes(records), cuts, kept)

    def sweep(self, parts: Sequence[Sorted], band_rows: int) -> None:
        self._orders = [part.order for part in parts]
        records, cuts = [part.records for part in parts], np.stack([part.cuts for part in parts], 1)
        of_one_score = np.isin(
            np.arange(len(cuts)), np.flatnonzero(self._edges[1:] - 1 == self._edges[:-1]) + 1
        )
        offsets = []

        def read(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
            self._work.check()
            return joined(records, starts, starts + sizes, self._record)

        for starts, sizes, tied in zip(cuts, np.diff(cuts, axis=0), of_one_score, strict=False):
            turns = sizes.cumsum() // band_rows * tied  # a common score's rows come a few parts at a time
            shares = [sizes * (turns == turn) for turn in np.unique(turns[sizes > 0])]
            of_ties = self._pass_ties(read(starts, share) for share in shares) if tied else None
            for share in shares:
                band = read(starts, share)
                ranks = np.empty(len(band), self._ranks)
                found = self._rank(band) if of_ties is None else map(of_ties.take, self._cells(band))
                for at, column in enumerate(found):
                    ranks[str(at)] = column
                self._blocks.append(self._work.shelf.keep_bytes(ranks))
                offsets.append(np.cumsum([0, *share.tolist()]))
        self._offsets = np.stack(offsets, 1)

    def ranks(self, part: int) -> list[np.ndarray]:
        """For each grouping, in the order in which the part's rows were given."""
        records = joined(self._blocks, self._offsets[part], self._offsets[part + 1], self._ranks)
        if kept := self._orders[part]:
            opaque = records.view(f"V{records.itemsize}")  # which NumPy moves whole, not field by field
            records = restored(opaque, kept()["order"].to_numpy()).view(self._ranks)
        return [records[name] for name in self._ranks.names or ()]

    def _rank(self, band: np.ndarray) -> Iterator[np.ndarray]:
        order, keys = stable_sort(np.ascontiguousarray(band["key"]))
        positive = arranged(band["positive"], order)
        weights = None if self._units is None else arranged(band["weight"], order)
        for slices in [
            np.zeros(len(band), np.uint8),
            *(arranged(band[n], order) for n in self._slice_fields),
        ]:
            groups = Groups(slices)
            grouped = None if weights is None else groups.arrange(weights)
            ranks = self._rank_sorted(groups.arrange(keys), groups.arrange(positive), grouped, groups)
            yield restored(ranks, groups.order if order is None else groups.arrange(order))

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
        if weights is not None and self._units is not None:
            weights = weights * np.where(positive, *(groups.spread(units) for units in self._units[::-1]))
        held: np.ndarray = np.bincount(cells, weights, 2 * steps).reshape(2, steps)

        before: np.ndarray = self._below[:, groups.slices]
        after = self._below[:, groups.slices] = before + np.add.reduceat(held, firsts, axis=1)
        before[:, 1:] -= after[:, :-1]  # so that one running sum starts each slice from its own total
        ranks = held[::-1] * 2
        ranks[:, firsts] += 2 * before[::-1]
        ranks.cumsum(axis=1, out=ranks)
        ranks -= held[::-1]
        self.area[groups.slices] += np.add.reduceat(held[1] * ranks[1], firsts)
        return ranks.take(cells, mode="wrap").astype(self._ranks[0], copy=False)

    def _cells(self, band: np.ndarray) -> list[np.ndarray]:
        """For each grouping, every row's place in a table by class and slice."""
        classes = band["positive"].astype(np.intp) * len(self.area)
        return [classes, *(classes + band[name] for name in self._slice_fields)]

    def _pass_ties(self, band: Iterable[np.ndarray]) -> np.ndarray:
        """The rank, by class and slice, of rows that all have the next score."""
        held = np.zeros_like(self._below)
        for rows in band:
            for cells in self._cells(rows):
                weights = None if self._units is None else rows["weight"] * self._units.take(cells)
                held += np.bincount(cells, weights, held.size).reshape(held.shape)
        ranks = (2 * self._below + held)[::-1].copy()
        self.area += held[1] * ranks[1]
        self._below += held
        return ranks
