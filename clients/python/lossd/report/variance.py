"""Adds up the rows' influences by cluster, and their squares by slice."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lossd.report.slices import Part
from lossd.report.sorting import Groups
from lossd.report.workspace import Workspace


class Tally(NamedTuple):
    """What to find for each slice: of the clusters' influences the "sum" or the "squares", or the number
    of clusters with a row that is "marked". `of` tells tallies of one kind apart."""

    kind: str
    of: Hashable


Series = Iterator[tuple[Tally, np.ndarray | None]]  # a value for each arranged row; None marks every row
Influences = Callable[[Part], Iterator[tuple[Groups, pa.Table, Series]]]  # by grouping, with the part's codes

_WITHIN_CLUSTER = {"sum": "sum({})", "squares": "sum({})", "marked": "bool_or({})"}
_WITHIN_SLICE = {"sum": "sum({})", "squares": "sum({0} * {0})", "marked": "count_if({})::DOUBLE"}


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

    def tabulate(part: Part) -> list[tuple[list[Tally], pa.Table]]:
        tables = []
        for groups, codes, series in influences(part):
            clusters = codes["cluster"] if groups.order is None else codes["cluster"].take(groups.order)
            found = {key: np.ones(len(codes), bool) if values is None else values for key, values in series}
            columns = {f"c{at}": values for at, values in enumerate(found.values())}
            table = pa.table({"slice": groups.slices.repeat(groups.sizes), "cluster": clusters, **columns})
            tables.append((list(found), table))
        return tables

    tabulated = chain.from_iterable(work.map(tabulate, parts))
    keys, first = next(tabulated)
    inner = "".join(f", {_WITHIN_CLUSTER[key.kind].format(f'c{at}')} AS c{at}" for at, key in enumerate(keys))
    outer = "".join(f", {_WITHIN_SLICE[key.kind].format(f'c{at}')}" for at, key in enumerate(keys))
    sql = f"SELECT slice{outer} FROM (SELECT slice{inner} FROM rows GROUP BY slice, cluster) GROUP BY slice"
    totals = {key: np.zeros(slices) for key in keys}
    for batch in work.query(sql, chain([first], (table for _, table in tabulated))):
        present, *columns = (column.to_numpy() for column in batch.columns)
        for key, column in zip(keys, columns, strict=True):
            totals[key][present] = column
    return totals
