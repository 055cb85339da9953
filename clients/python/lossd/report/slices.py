"""Which slices there are, and which each row is in."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lossd.errors import InvalidArgument, ResourceExhausted
from lossd.report.columns import BY, MAX_COLUMNS
from lossd.report.rows import Loss, Rows
from lossd.report.shelf import Kept
from lossd.report.sorting import Groups, narrowed
from lossd.report.text import natural_order

MAX_SLICES = 100_000
MAX_ENTRIES = 500_000  # slices times losses: the report itself must fit the memory
_CALIBRATION_ENTRIES = 10  # for its bins

Values = tuple[str | None, ...]


@dataclass
class Part:
    """Some matched rows. A grouping is the whole run, or one entry of `by`."""

    index: int
    sides: list[Kept]  # the run's columns and the baseline's, row beside row
    scores: dict[int, Kept]  # by side, until `auc` has taken them
    codes: Kept  # for each grouping a column of codes, and last the cluster if there is one
    slices: list[np.ndarray]  # for each grouping, the slice that each code stands for

    def groups(self, codes: pa.Table) -> list[Groups]:
        return [Groups(codes[at].to_numpy(), slices) for at, slices in enumerate(self.slices)]


class Slices:
    """Numbers the slices as they turn up. Slice 0 is the whole run."""

    def __init__(
        self, run: Rows, losses: Sequence[Loss], by: Sequence[str | Sequence[str]], cluster: str | None
    ) -> None:
        asked = [(one,) if isinstance(one, str) else tuple(dict.fromkeys(one)) for one in by]
        if len(asked) > MAX_COLUMNS:
            raise ResourceExhausted(f"by has {len(asked):,} entries, but the limit is {MAX_COLUMNS}", "by")
        distinct: dict[frozenset[str], tuple[str, ...]] = {}
        for names in [(), *asked]:
            distinct.setdefault(
                frozenset(names), names
            )  # a slice that came twice would count twice in Holm's
        self.groupings = list(distinct.values())
        self.columns = {BY + name for names in self.groupings for name in names}
        known = [name.removeprefix(BY) for name in run.columns if name.startswith(BY)]
        for field, name in [*(("by", name) for names in asked for name in names), ("cluster", cluster)]:
            if name is not None and name not in known:
                others = f"Its columns are {', '.join(map(repr, known))}" if known else "It has no columns"
                raise InvalidArgument(f"no row of {run.name!r} has the column {name!r}. {others}", field)
        entries = sum(_CALIBRATION_ENTRIES if loss.measure == "calibration_error" else 1 for loss in losses)
        self._most = min(MAX_SLICES, MAX_ENTRIES // max(entries, 1))
        self._numbers: dict[tuple[int, Values], int] = {(0, ()): 0}
        self._lock = threading.Lock()

    def code(self, rows: pa.Table, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each grouping, the code of each of `count` rows and the slice of each code."""
        columns = {name: _coded(rows, name, count) for name in self.columns}
        coded = []
        for grouping, names in enumerate(self.groupings):
            codes, values = np.zeros(count, np.uint8), list[Values]([()])
            for name in names:
                codes, values = _crossed(codes, values, *columns[BY + name], self._most)
            numbers = self._numbers
            with self._lock:
                slices = [numbers.setdefault((grouping, one), len(numbers)) for one in values]
            _check_count(len(numbers) - 1, self._most)
            coded.append((codes, np.array(slices, np.int32)))
        return coded

    def in_order(self) -> tuple[np.ndarray, list[dict[str, str | None]]]:
        """The slices' numbers in the report's order, and the `by` of each."""
        found = sorted(self._numbers, key=lambda key: (key[0], [natural_order(value) for value in key[1]]))
        names = [dict(zip(self.groupings[grouping], values, strict=True)) for grouping, values in found]
        return np.array([self._numbers[key] for key in found]), names


def _check_count(slices: int, most: int) -> None:
    if slices > most:
        advice = "A column with a value for each user or item belongs in `cluster`"
        raise ResourceExhausted(
            f"by makes more than {most:,} slices, the limit for these losses. {advice}", "by"
        )


def _coded(rows: pa.Table, name: str, count: int) -> tuple[np.ndarray, pa.Array]:
    """A column's codes and their values, of which the last is null."""
    if name not in rows.column_names:
        return np.zeros(count, np.uint8), pa.nulls(1, pa.string())
    column = rows[name].combine_chunks().dictionary_encode()
    codes = column.indices.fill_null(len(column.dictionary)) if column.null_count else column.indices
    return codes.to_numpy(), pa.concat_arrays([column.dictionary, pa.nulls(1, column.dictionary.type)])


def _crossed(
    codes: np.ndarray, values: list[Values], more_codes: np.ndarray, more_values: pa.Array, most: int
) -> tuple[np.ndarray, list[Values]]:
    """The combinations that occur, of the slices so far with one more column."""
    width = len(more_values)
    pairs = more_codes.astype(np.intp)
    if len(values) > 1:
        pairs += codes * np.intp(width)
    if len(values) * width <= len(pairs):
        seen = np.bincount(pairs) > 0
        present = np.flatnonzero(seen)
        codes = (
            narrowed(pairs, len(seen))
            if seen.all()
            else narrowed(seen.cumsum() - 1, len(present)).take(pairs)
        )
    else:
        present, codes = np.unique(pairs, return_inverse=True)
    _check_count(len(present), most)
    added = zip((present // width).tolist(), more_values.take(present % width).to_pylist(), strict=True)
    return narrowed(codes, len(present)), [(*values[code], value) for code, value in added]
