"""A row table: one row for each example that a model was tested on.

    id                   int64    0 for an id that is text, and the bits of one from 2**63
    id_text, id_unsigned          the text, or true, for those two kinds
    by_NAME              text     null is the null slice
    sum_NAME, count_NAME float64  of a loss's terms; a null count is 1
    target               uint64   the target's fingerprint; null or 0 matches any
    probability or logit float64  for `auc` and `calibration_error`, as are
    label, weight                 uint8 (float32 if soft), and float64; a null weight is 1

A column that is left out is null, so the tables of one run may differ in their columns.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain, groupby
from typing import Any

import numpy as np
import pyarrow as pa

from lossd.errors import InvalidArgument, ResourceExhausted
from lossd.report.labels import Column, id_columns, text_column

MAX_COLUMNS = 64
MAX_NAME = 256  # bytes
IDS = ("id", "id_text", "id_unsigned")
SCORES = ("probability", "logit")
PREDICTIONS = (*SCORES, "label", "weight")
BY, SUM, COUNT = "by_", "sum_", "count_"

Batch = dict[str, Column]


def check_rows(
    id: Any,
    losses: Mapping[str, tuple[np.ndarray, np.ndarray | None]] | None = None,
    by: Mapping[str, Any] | None = None,
    targets: np.ndarray | None = None,
    predictions: Mapping[str, np.ndarray] | None = None,
) -> Batch:
    """One request's rows, checked and ready for `row_table`. `losses` has each loss's sums and counts."""
    batch = id_columns(id)
    rows = len(batch["id"])
    for name, (sums, counts) in (losses or {}).items():
        batch[SUM + name] = np.asarray(sums, np.float64)
        if counts is not None and (counts != 1).any():
            batch[COUNT + name] = np.asarray(counts, np.float64)
    batch.update(predictions or {})
    if targets is not None:
        batch["target"] = targets
    for column in batch.values():
        if len(column) != rows:
            raise InvalidArgument(f"id has {rows:,} values, but the inputs have {len(column):,} rows", "id")
    if by and len(by) > MAX_COLUMNS:
        raise ResourceExhausted(f"by has {len(by):,} columns, but the limit is {MAX_COLUMNS}", "by")
    for name, values in (by or {}).items():
        _check_name(name)
        column = batch[BY + name] = text_column(values, f"by.{name}")
        if len(column) != rows:
            raise InvalidArgument(f"by.{name} has {len(column):,} values, but id has {rows:,}", f"by.{name}")
    return batch


def row_table(batches: Sequence[Batch]) -> pa.Table:
    """The rows of the batches in order, as one table."""
    tables = [_table(list(alike)) for _, alike in groupby(batches, _layout)]
    return tables[0] if len(tables) == 1 else combine(tables)


def combine(tables: Sequence[pa.Table]) -> pa.Table:
    """The rows of the tables in order, with all their columns, in one chunk."""
    return chained(tables).combine_chunks()


def chained(tables: Sequence[pa.Table]) -> pa.Table:
    """As `combine`, but without copying."""
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowTypeError:  # a column of text is coded in some of them only
        return pa.concat_tables([decoded(table) for table in tables], promote_options="permissive")


def decoded(rows: pa.Table, beyond: int = -1) -> pa.Table:
    """With plain text in place of each dictionary that has more than `beyond` values."""
    for at, field in enumerate(rows.schema):
        if pa.types.is_dictionary(field.type) and (
            beyond < 0
            or sum(len(chunk.dictionary) for chunk in rows[at].chunks) > beyond * rows[at].num_chunks
        ):
            rows = rows.set_column(at, field.name, rows[at].cast(pa.string()))
    return rows


def selected(rows: pa.Table, names: Collection[str]) -> pa.Table:
    """Those of the columns that the table has."""
    return rows.select([name for name in rows.column_names if name in names])


def taken(rows: pa.Table, picks: np.ndarray) -> pa.Table:
    """`rows.take(picks)`, which NumPy does in half the time for plain numbers."""
    columns = [
        pa.array(column.to_numpy().take(picks, mode="wrap"))
        if (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)) and not column.null_count
        else column.take(picks)
        for column in rows.columns
    ]
    return pa.table(columns, rows.column_names)


def numbers(rows: pa.Table, name: str, missing: float) -> np.ndarray | None:
    """A column with `missing` for its nulls, or None if the table lacks it."""
    if name not in rows.schema.names:
        return None
    column = rows[name]
    return (column.fill_null(missing) if column.null_count else column).to_numpy()


def _check_name(name: Any) -> None:
    if not isinstance(name, str) or not 0 < len(name.encode(errors="replace")) <= MAX_NAME:
        raise InvalidArgument(f"the name of a column in by must be text of 1 to {MAX_NAME} bytes", "by")
    if any(character < " " or "\ud800" <= character <= "\udfff" for character in name):
        raise InvalidArgument(f"the name {name!a} in by has a control character or is not Unicode", "by")


def _layout(batch: Batch) -> list[tuple[str, type]]:
    return [(name, type(column)) for name, column in batch.items()]


def _table(batches: list[Batch]) -> pa.Table:
    columns = {}
    for name, first in batches[0].items():
        pieces = [batch[name] for batch in batches]
        if isinstance(first, list):
            texts = pa.array(list(chain.from_iterable(pieces)), pa.string())
            columns[name] = texts.dictionary_encode() if name.startswith(BY) else texts
        elif len(pieces) == 1:
            columns[name] = first
        else:
            columns[name] = (np.concatenate if isinstance(first, np.ndarray) else pa.concat_arrays)(pieces)
    return pa.table(columns)
