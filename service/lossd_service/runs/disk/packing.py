"""Columns in the narrowest type that keeps every value, since writing bytes is most of what a row costs."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

_WIDE_SCHEMA = b"lossd.schema"
_SAMPLE, _FEW = 512, 64  # so few values in the first rows suggest that a dictionary will pay


def packed(table: pa.Table) -> pa.Table:
    columns = [_narrowed(_whole(column)) for column in table.columns]
    return pa.table(
        columns, table.column_names, metadata={_WIDE_SCHEMA: table.schema.serialize().to_pybytes()}
    )


def unpacked(table: pa.Table, names: Collection[str]) -> pa.Table:
    """These columns, as they were."""
    fields = [
        it for it in pa.ipc.read_schema(pa.py_buffer(table.schema.metadata[_WIDE_SCHEMA])) if it.name in names
    ]
    return pa.table(
        [table[field.name].cast(field.type, safe=False) for field in fields], schema=pa.schema(fields)
    )


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _narrowed(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        codes = pa.from_numpy_dtype(np.min_scalar_type(-1 - len(column.dictionary)))
        return pa.DictionaryArray.from_arrays(
            column.indices.cast(codes, safe=False), column.dictionary, safe=False
        )
    if column.null_count or column.type not in (pa.int64(), pa.uint64(), pa.float64()):
        return column
    values = column.to_numpy()
    if (
        len(np.unique(values[:_SAMPLE])) <= _FEW
        and len((coded := column.dictionary_encode()).dictionary) < 1 << 15
    ):
        return _narrowed(coded)
    narrow = np.float32 if values.dtype.kind == "f" else np.int32
    with np.errstate(over="ignore"):
        if (values[:_SAMPLE].astype(narrow) == values[:_SAMPLE]).all() and (
            (small := values.astype(narrow)) == values
        ).all():
            return pa.array(small)
    return column
