"""Adds up the rows' influences by cluster, and their squares by slice."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain, count
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lossd.report.slices import Part
from lossd.report.sorting import Groups, arranged
from lossd.report.workspace import Workspace


class Tally(NamedTuple):
    """What to find for each slice: of the clusters' influences the "sum" or the "squares", or the number
    of clusters with a row that is "marked". `of` tells tallies of one kind apart."""

    kind: str
    of: Hashable


Series = Iterator[tuple[Tally, np.ndarray | None]]  # a value for each arranged row; None marks every row
Influences = Callable[[Part], Iterator[tuple[Groups, pa.Table, Series]]]  # by grouping, with the part's codes

_MARKS = 32  # in one column


def by_row(
    work: Workspace, parts: Sequence[Part], influences: Influences, slices: int
) -> dict[Tally, np.ndarray]:
    """Each row is a cluster."""

    def tally(part: Part) -> list[tuple[Tally, np.ndarray, np.ndarray]]:
        found = []
        for groups, _, series in influences(part):
            for key, values in series:
                squared = values * values if values is not None and key.kind == "squares" else values
                found.append((key, groups.slices, groups.sizes if squared is None else groups.sum(squared)))
        return found

    totals: dict[Tally, np.ndarray] = {}
    for key, present, sums in chain.from_iterable(work.map(tally, parts)):
        if key not in totals:
            totals[key] = np.zeros(slices)
        totals[key][present] += sums
    return totals


def by_cluster(
    work: Workspace, parts: Sequence[Part], influences: Influences, slices: int
) -> dict[Tally, np.ndarray]:
    """A cluster's rows lie in any parts, and there may be more clusters than fit the memory."""

    def tabulate(part: Part) -> list[tuple[dict[Tally, str], pa.Table]]:
        return [_tabulated(groups, codes["cluster"], series) for groups, codes, series in influences(part)]

    tabulated = chain.from_iterable(work.map(tabulate, parts))
    tallies, first = next(tabulated)
    inner = [
        f"{'bit_or' if name.startswith('marks') else 'sum'}({name}) AS {name}"
        for name in first.column_names[2:]
    ]
    clusters = f"SELECT slice, {', '.join(inner)} FROM rows GROUP BY slice, cluster"
    sql = f"SELECT slice, {', '.join(tallies.values())} FROM ({clusters}) GROUP BY slice"
    totals = {key: np.zeros(slices) for key in tallies}
    for batch in work.query(sql, chain([first], (table for _, table in tabulated))):
        present, *columns = (column.to_numpy() for column in batch.columns)
        for key, column in zip(tallies, columns, strict=True):
            totals[key][present] = column
    return totals


def _tabulated(
    groups: Groups, clusters: pa.ChunkedArray, series: Series
) -> tuple[dict[Tally, str], pa.Table]:
    """Each tally in SQL, and the table for it. Adjacent rows of one cluster are added up already."""
    clusters = (clusters if groups.order is None else clusters.take(groups.order)).combine_chunks()
    new = np.ones(len(clusters), bool)
    new[1:] = pc.not_equal(clusters[1:], clusters[:-1]).to_numpy(zero_copy_only=False)
    new[groups.starts] = True
    starts = np.flatnonzero(new) if np.count_nonzero(new) * 2 < len(new) else None

    def shortened(combine: np.ufunc, values: np.ndarray) -> np.ndarray:
        return values if starts is None else combine.reduceat(values, starts)

    tallies: dict[Tally, str] = {}
    amounts: dict[Hashable, tuple[str, np.ndarray]] = {}
    marks: dict[str, np.ndarray] = {}
    bits = (divmod(at, _MARKS) for at in count())
    for key, values in series:
        if key.kind == "marked":
            word, bit = next(bits)
            column = marks.setdefault(f"marks{word}", np.zeros(len(new), np.uint32))
            column |= np.uint32(1 << bit) if values is None else values.astype(np.uint32) << np.uint32(bit)
            tallies[key] = f"count_if(marks{word} & {1 << bit} > 0)::DOUBLE"
        elif values is not None:
            if key.of not in amounts:
                amounts[key.of] = f"amount{len(amounts)}", shortened(np.add, values)
            name = amounts[key.of][0]
            tallies[key] = f"sum({name} * {name})" if key.kind == "squares" else f"sum({name})"
    columns = {
        "slice": arranged(groups.slices.repeat(groups.sizes), starts),
        "cluster": clusters if starts is None else clusters.take(starts),
        **dict(amounts.values()),
        **{name: shortened(np.bitwise_or, column) for name, column in marks.items()},
    }
    return tallies, pa.table(columns)
