"""Whole columns of ids and slice values, spelled as `spelling` has it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lossd.errors import InvalidArgument
from lossd.report.spelling import INTEGER, MAX_TEXT, are_exact, each, id_of, text_of

_FEW = 64  # up to here a loop in Python is quicker than Arrow's calls

Column: TypeAlias = np.ndarray | list[Any] | pa.Array


class Coded(NamedTuple):
    """A column as its distinct values, and each row's index among them. A negative code is a null."""

    values: Sequence[Any]
    codes: np.ndarray


def text_column(values: Any, field: str) -> list[str | None] | pa.DictionaryArray:
    """A column of slice values as text."""
    column = _as_column(values, field)
    if not isinstance(column, pa.Array):
        if isinstance(column, list) or len(column) <= _FEW:
            return each(text_of, column, field)
        column = pa.array(column)
    if pa.types.is_nested(column.type):
        raise InvalidArgument(f"{field} must hold one value for each row, not {column.type}", field)
    if pa.types.is_float16(column.type):
        return each(text_of, column.to_numpy(zero_copy_only=False), field)
    coded = column.dictionary_encode()
    distinct = coded.dictionary
    if pa.types.is_integer(distinct.type) or _is_short_text(distinct):
        texts = distinct.cast(pa.string())
    else:
        try:
            texts = pa.array([text_of(value) for value in _scalars(distinct)], pa.string())
        except ValueError:
            return each(text_of, _scalars(coded.dictionary_decode()), field)  # to name the row
    codes = coded.indices.cast(pa.int32())
    recoded = texts.dictionary_encode()
    if len(recoded.dictionary) < len(texts):  # some are null, or spelled alike
        codes, texts = recoded.indices.take(codes), recoded.dictionary
    return pa.DictionaryArray.from_arrays(codes, texts, safe=False)


def id_columns(values: Any) -> dict[str, Column]:
    """The column `id`, with `id_text` and `id_unsigned` where some id needs them."""
    column = _as_column(values, "id")
    if isinstance(column, pa.Array):
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if not column.null_count and _is_short_text(column):
            return _text_ids(column.cast(pa.string()))
        numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        column = column.to_numpy() if numeric and not column.null_count else column.to_pylist()
    if isinstance(column, np.ndarray):
        if column.dtype == np.uint64:
            bits = column.view(np.int64)
            return {"id": bits, "id_unsigned": bits < 0} if (bits < 0).any() else {"id": bits}
        if column.dtype.kind in "iu" or (column.dtype.kind == "f" and are_exact(column).all()):
            return {"id": column.astype(np.int64, copy=False)}
    ids = each(id_of, column, "id")
    numbers = [0 if isinstance(one, str) else one - 2**64 * (one >= 2**63) for one in ids]
    columns: dict[str, Column] = {"id": np.array(numbers, np.int64)}
    if numbers != ids:
        texts = [one if isinstance(one, str) else None for one in ids]
        unsigned = [not isinstance(one, str) and one >= 2**63 for one in ids]
        if texts.count(None) < len(texts):
            columns["id_text"] = texts
        if any(unsigned):
            columns["id_unsigned"] = np.array(unsigned)
    return columns


def id_texts(rows: pa.Table) -> pa.ChunkedArray:
    """Every row's id as text."""
    texts = rows["id"].cast(pa.string())
    if "id_unsigned" in rows.column_names:
        digits = pa.array(rows["id"].to_numpy().view(np.uint64)).cast(pa.string())
        texts = pc.if_else(rows["id_unsigned"].fill_null(False), digits, texts)
    return pc.coalesce(rows["id_text"], texts) if "id_text" in rows.column_names else texts


def id_values(rows: pa.Table) -> list[int | str]:
    """Every row's id as a caller would write it."""
    return [id_of(text) for text in id_texts(rows).to_pylist()]


def _text_ids(texts: pa.Array) -> dict[str, Column]:
    spelled = pc.match_substring_regex(texts, INTEGER.pattern)
    ids = np.zeros(len(texts), np.int64)
    if spelled.true_count:
        try:
            ids[spelled.to_numpy(zero_copy_only=False)] = texts.filter(spelled).cast(pa.int64()).to_numpy()
        except pa.ArrowInvalid:  # some are beyond int64
            return id_columns(texts.to_pylist())
        texts = pc.if_else(spelled, None, texts)
    return {"id": ids, "id_text": texts} if spelled.false_count else {"id": ids}


def _is_short_text(column: pa.Array) -> bool:
    if column.type not in (pa.string(), pa.large_string()):
        return False
    return (pc.max(pc.binary_length(column)).as_py() or 0) <= MAX_TEXT


def _scalars(column: pa.Array) -> Any:
    """Floats keep their type, so that float32's 0.1 reads 0.1."""
    return column.to_numpy(zero_copy_only=False) if pa.types.is_floating(column.type) else column.to_pylist()


def _as_column(values: Any, field: str) -> Column:
    if isinstance(values, list):
        return values
    if isinstance(values, Coded):
        return _decoded(values, field)
    if isinstance(values, pa.ChunkedArray | pa.Array):
        column = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        return column.cast(pa.string()) if pa.types.is_string_view(column.type) else column
    if hasattr(values, "notna") and values.ndim == 1:  # pandas, whose nulls NumPy does not know
        try:
            return _as_column(pa.array(values), field)
        except (pa.ArrowException, OverflowError, UnicodeError):  # mixed types
            return values.to_numpy(object, na_value=None).tolist()
    if isinstance(values, tuple | range):
        return list(values)
    array = np.asarray(values)
    if array.ndim != 1 and array.shape[1:] != (1,):
        raise InvalidArgument(
            f"{field} must hold one value for each row, not shape {list(array.shape)}", field
        )
    array = array.reshape(-1)
    array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
    if array.dtype.kind == "M":
        return array.astype("datetime64[us]")
    return array if array.dtype.kind in "biuf" else array.tolist()


def _decoded(coded: Coded, field: str) -> Column:
    values, codes = coded
    if codes.dtype.kind not in "iu" or codes.ndim != 1:
        raise InvalidArgument(f"the codes of {field} must be one integer for each row", field)
    if len(codes) and codes.max() >= len(values):
        row = int(np.argmax(codes >= len(values)))
        raise InvalidArgument(f"{field}[{row}] has code {codes[row]}, which has no value", field, [row])
    if len(codes) > _FEW:
        try:
            texts = values if isinstance(values, pa.Array) else pa.array(values, pa.string())
            return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), texts, safe=False)
        except (pa.ArrowException, UnicodeError):  # not all are text
            pass
    values = values.to_pylist() if isinstance(values, pa.Array) else values
    return [None if code < 0 else values[code] for code in codes.tolist()]
