"""Finds the last copy of each id, and pairs a run's rows with its baseline's."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import pyarrow as pa

from lossd.errors import InvalidArgument
from lossd.report.buckets import Bucket, deal
from lossd.report.columns import chained, numbers, selected, taken
from lossd.report.labels import id_texts, id_values
from lossd.report.rows import Rows
from lossd.report.shelf import Kept
from lossd.report.sorting import arranged, changes, stable_sort
from lossd.report.workspace import Workspace

Made = TypeVar("Made")

HISTORY = ("target", "replaced", "conflict")  # what a row remembers of the copies that it replaced

_NO_ROWS = pa.table({"id": pa.array([], pa.int64())})
_REMEDY = "If the labels were corrected, lift this check with same_targets=false (--no-same-targets)"


@dataclass
class Latest:
    """The last copy of each id among some rows, in the order of their `keys`."""

    rows: pa.Table
    picks: np.ndarray | None  # where the last copies lie in `rows`; None for all of them, as they lie
    keys: np.ndarray
    targets: np.ndarray | None
    replaced: np.ndarray | None
    conflicts: np.ndarray | None

    def narrow(self, chosen: np.ndarray | None) -> None:
        """Keeps the chosen ids, in that order."""
        if chosen is not None:
            self.picks = chosen if self.picks is None else self.picks.take(chosen)
            for name in ("keys", "targets", "replaced", "conflicts"):
                if (values := getattr(self, name)) is not None:
                    setattr(self, name, values.take(chosen))

    def table(self, names: Collection[str], order: np.ndarray | None = None) -> pa.Table:
        """The last copies with those of the columns that they have, in another `order` if one is given."""
        rows = selected(self.rows, names)
        picks = order if self.picks is None else arranged(self.picks, order)
        return rows.combine_chunks() if picks is None else taken(rows, picks)

    def with_history(self) -> pa.Table:
        """Rows that can stand for all their copies."""
        rows = self.table(set(self.rows.column_names) - set(HISTORY))
        for name, values in zip(HISTORY, (self.targets, self.replaced, self.conflicts), strict=True):
            rows = rows if values is None else rows.append_column(name, pa.array(values))
        return rows

    def first_id(self, marked: np.ndarray) -> str:
        at = int(marked.argmax())
        return repr(id_values(self.rows.slice(at if self.picks is None else self.picks[at], 1))[0])


@dataclass
class Matching:
    """The rows of a run, or those that it shares with its baseline, a part at a time."""

    work: Workspace
    runs: Sequence[Rows]
    same_targets: bool = True
    rows: int = 0
    replaced: int = 0
    unmatched: list[int] = field(default_factory=lambda: [0, 0])
    part_rows: int = 0

    def map(
        self, wanted: Sequence[Collection[str]], function: Callable[[list[Latest]], Made]
    ) -> Iterator[Made]:
        """Calls the function on each part that has rows, with each run's `wanted` columns, row beside row."""
        checks = ["target"] if self.same_targets else []
        buckets, self.part_rows = deal(self.work, self.runs, [{*names, *checks} for names in wanted])

        def match(bucket: Bucket) -> tuple[int, list[int], int, list[Made]]:
            tables = [_gathered(pieces, self.part_rows) for pieces in bucket]
            bucket.clear()
            sides = [_latest(*both) for both in zip(tables, _keys(tables), strict=True)]
            for run, side in zip(self.runs, sides, strict=True):
                _check_copies(run, side)
            replaced = 0 if sides[0].replaced is None else int(sides[0].replaced.sum())
            distinct = [len(side.keys) for side in sides]
            if len(sides) == 2:
                self._pair(*sides)
            rows = len(sides[0].keys)
            return rows, distinct, replaced, [function(sides)] if rows else []

        for rows, distinct, replaced, made in self.work.map(match, buckets):
            self.rows += rows
            self.replaced += replaced
            for side, count in enumerate(distinct):
                self.unmatched[side] += count - rows
            yield from made
        if len(self.runs) == 2 and not self.rows:
            sizes = " and ".join(
                f"{run.name!r} has {n:,}" for run, n in zip(self.runs, self.unmatched, strict=True)
            )
            raise InvalidArgument(f"the run and its baseline share no id: {sizes}", "baseline")

    def _pair(self, ours: Latest, theirs: Latest) -> None:
        if not np.array_equal(ours.keys, theirs.keys):
            order, keys = stable_sort(np.concatenate([ours.keys, theirs.keys]))
            order = np.arange(len(keys)) if order is None else order
            seconds = np.flatnonzero(~changes(keys))
            theirs.narrow(order.take(seconds) - len(ours.keys))
            ours.narrow(order.take(seconds - 1))
        if ours.targets is None or theirs.targets is None:
            return
        differ = (ours.targets != theirs.targets) & (ours.targets != 0) & (theirs.targets != 0)
        if differ.any():
            run, baseline = (run.name for run in self.runs)
            raise InvalidArgument(
                f"id {ours.first_id(differ)} has different targets in {run!r} and its baseline "
                f"{baseline!r}, so their ids do not name the same examples. Give each example one id in "
                f"both. {_REMEDY}",
                "id",
            )


def _check_copies(run: Rows, side: Latest) -> None:
    if run.unique and side.replaced is not None and side.replaced.any():
        repeated = side.first_id(side.replaced > 0)
        raise InvalidArgument(
            f"id {repeated} is repeated in {run.name}: each row needs an id of its own", "id"
        )
    if side.conflicts is not None and side.conflicts.any():
        raise InvalidArgument(
            f"id {side.first_id(side.conflicts)} was sent to {run.name!r} with different targets, so the "
            "ids are not unique, as when each shard counts from 0. Give each example an id of its own, such "
            f"as 'shard-index', in a new run. {_REMEDY}",
            "id",
        )


def _gathered(pieces: list[Kept], size: int) -> pa.Table:
    """One run's rows in a bucket. Only copies can overfill it, and they are then dropped on the way."""
    tables, rows, most = [], 0, 3 * size
    for piece in pieces:
        tables.append(piece())
        rows += tables[-1].num_rows
        if rows > most:
            table = chained(tables)
            tables = [_latest(table, _keys([table])[0]).with_history()]
            rows = tables[0].num_rows
            most = max(most, 2 * rows)
    return chained(tables) if tables else _NO_ROWS


def _keys(tables: list[pa.Table]) -> list[np.ndarray]:
    """An integer for each row, the same in all the tables just where the id is."""
    keys = [table["id"].to_numpy() for table in tables]
    exact = all("id_text" not in t.column_names or t["id_text"].null_count == len(t) for t in tables)
    unsigned = [numbers(table, "id_unsigned", False) for table in tables]
    if exact and any(marks is not None for marks in unsigned):
        marked = sum(np.count_nonzero(marks) for marks in unsigned if marks is not None)
        exact = marked in (0, sum(np.count_nonzero(ids < 0) for ids in keys))
    if exact:
        return keys
    texts = pa.chunked_array([chunk for table in tables for chunk in id_texts(table).chunks], pa.string())
    codes = np.concatenate([chunk.indices for chunk in texts.dictionary_encode().chunks], dtype=np.int64)
    return np.split(codes, [len(tables[0])])[: len(tables)]


def _latest(rows: pa.Table, keys: np.ndarray) -> Latest:
    order, keys = stable_sort(keys)
    history = [numbers(rows, name, missing) for name, missing in zip(HISTORY, (0, 0, False), strict=True)]
    targets, replaced, conflicts = (None if values is None else arranged(values, order) for values in history)
    last = changes(keys[::-1])[::-1]
    if last.all():
        return Latest(rows, order, keys, targets, replaced, conflicts)

    earlier = np.flatnonzero(~last)
    winners = earlier - np.arange(len(earlier))  # for each earlier copy, its id's place among the last ones
    latest = Latest(rows, order, keys, targets, replaced, conflicts)
    latest.narrow(np.flatnonzero(last))
    if latest.replaced is None:
        latest.replaced = np.zeros(len(latest.keys), np.int64)
    np.add.at(latest.replaced, winners, 1 if replaced is None else replaced[earlier] + 1)
    if targets is not None and latest.targets is not None:
        sent = targets[earlier]
        before = latest.targets[winners]
        np.maximum.at(latest.targets, winners, sent)
        known = latest.targets[winners]
        differ = ((sent != known) & (sent != 0)) | ((before != known) & (before != 0))
        if latest.conflicts is None:
            latest.conflicts = np.zeros(len(latest.keys), bool)
        latest.conflicts[winners[differ if conflicts is None else differ | conflicts[earlier]]] = True
    return latest
