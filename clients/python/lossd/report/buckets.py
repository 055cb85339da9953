"""Deals rows into buckets that fit the memory, so that all copies of an id, in every run, meet in one."""

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lossd.report.columns import BY, IDS, chained, decoded, selected, taken
from lossd.report.rows import Rows, Source
from lossd.report.shelf import Kept
from lossd.report.sorting import changes, narrowed, stable_sort
from lossd.report.targets import scrambled
from lossd.report.workspace import Workspace

Bucket = list[list[Kept]]  # for each run, its pieces from the earliest to the latest

_FEW_CHUNKS = 16
_PIECE_ROWS = 4096  # at which handling a piece costs less than its rows do
_SMALL_DICTIONARY = 1024  # every piece carries its column's whole dictionary
_TEXT_BYTES = 64  # expected of an id or a slice's value
_SCRATCH_BYTES = 96  # for a row, beside two copies of its columns


def deal(
    work: Workspace, runs: Sequence[Rows], wanted: Sequence[Collection[str]]
) -> tuple[list[Bucket], int]:
    """The buckets with each run's `wanted` columns and its ids, and the rows that a bucket should hold."""
    names = [
        [n for n in run.columns if n in IDS or n in asked] for run, asked in zip(runs, wanted, strict=True)
    ]
    width = sum(_TEXT_BYTES if n == "id_text" or n.startswith(BY) else 8 for side in names for n in side)
    rows = max(run.count for run in runs)
    size = work.part_rows(rows, _SCRATCH_BYTES + 2 * width)
    count = max(1, -(-rows // size))
    dealt = min(max(size, count * _PIECE_ROWS), size * 2 * len(runs))  # dealing takes less memory for a row

    def scatter(job: tuple[int, list[Source]]) -> list[tuple[int, int, Kept]]:
        side, sources = job
        pieces = []
        for table in _tables(sources, names[side], dealt):
            work.check()
            table = decoded(table, _SMALL_DICTIONARY)
            homes = _homes(work, table, count, size)
            starts = np.flatnonzero(changes(homes))
            if len(starts) > count:  # the ids are in no order
                order, homes = stable_sort(homes)
                table = table if order is None else taken(table, order)
                starts = np.flatnonzero(changes(homes))
            for start, stop in pairwise([*starts.tolist(), len(homes)]):
                pieces.append((int(homes[start]), side, work.shelf.keep(table.slice(start, stop - start))))
        return pieces

    buckets: list[Bucket] = [[[] for _ in runs] for _ in range(count)]
    jobs = [(side, stretch) for side, run in enumerate(runs) for stretch in _stretches(run.sources, dealt)]
    for pieces in work.map(scatter, jobs):
        for home, side, piece in pieces:
            buckets[home][side].append(piece)
    return buckets, size


def _stretches(sources: Sequence[Source], size: int) -> Iterator[list[Source]]:
    """Adjacent sources, enough of them to be worth a thread."""
    stretch, rows = [], 0
    for source in sources:
        stretch.append(source)
        rows += source.rows
        if rows >= size:
            yield stretch
            stretch, rows = [], 0
    if stretch:
        yield stretch


def _tables(sources: list[Source], names: list[str], size: int) -> Iterator[pa.Table]:
    """The sources' rows in order, in tables of about `size`."""
    held, rows = [], 0
    for source in sources:
        for read in source.read([name for name in names if name in source.columns]):
            table = pa.Table.from_batches([read]) if isinstance(read, pa.RecordBatch) else read
            table = selected(table, names)
            for start in range(0, table.num_rows, size):
                held.append(table.slice(start, size))
                rows += held[-1].num_rows
                if rows >= size:
                    yield _joined(held)
                    held, rows = [], 0
    if held:
        yield _joined(held)


def _joined(tables: list[pa.Table]) -> pa.Table:
    """Every chunk has a cost at every step, so many small ones are worth a copy."""
    table = chained(tables)
    return table.combine_chunks() if table["id"].num_chunks > _FEW_CHUNKS else table


def _homes(work: Workspace, table: pa.Table, count: int, size: int) -> np.ndarray:
    """Each row's bucket.

    Integers go by ranges of `size` to one bucket after another, so ids that ascend are cut and never moved.
    Each lap over the buckets starts at a random one, which spreads ids that come in strides or clumps.
    """
    if count == 1:
        return np.zeros(table.num_rows, np.uint8)
    cells = table["id"].to_numpy().view(np.uint64) // np.uint64(size)
    if "id_text" in table.column_names and table["id_text"].null_count < table.num_rows:
        texts = table["id_text"]
        with work.engine() as engine:
            hashes = engine.from_arrow(pa.table({"text": texts})).project("hash(text)").to_arrow_table()[0]
        cells = pc.if_else(texts.is_valid(), hashes, cells).to_numpy()
    lap = np.uint64(count)
    if cells.max() >= lap:
        cells = cells + scrambled(cells // lap)
        cells -= cells // lap * lap
    return narrowed(cells, count)
