"""Callers' ids and `by` columns in a form that travels: numbers, or text."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np

from lossd.client.arrays import is_torch, snapshot, to_array
from lossd.errors import InvalidArgument
from lossd.messages.rows import Column
from lossd.report.spelling import each, id_of, text_of
from lossd.tensors import BFLOAT16

_FEW_VALUES = 256  # more are not worth sending with every piece


def id_column(ids: Any) -> Column:
    if ids is None:
        raise InvalidArgument("rows need an `id`: a whole number or a text that names each example", "id")
    values = _values(ids, "id")
    if isinstance(values, list) and set(map(type, values)) != {str}:
        values = list(map(str, each(id_of, values, "id")))
    return Column(values)


def by_columns(by: Any) -> dict[str, Column]:
    if by is None:
        return {}
    if getattr(by, "ndim", None) == 1 and getattr(by, "name", None) is not None:  # a named series
        by = {by.name: by}
    if not hasattr(by, "items") or getattr(by, "ndim", 2) != 2:
        raise InvalidArgument('by is a data frame or a dict of columns, such as {"region": regions}', "by")
    return {str(name): _coded(values, f"by.{name}") for name, values in by.items() if values is not None}


def size(column: Column) -> int:
    """Roughly, in bytes."""
    values, codes = column
    own = values.nbytes if isinstance(values, np.ndarray) else sum(map(len, values)) + 16 * len(values)
    return own + (0 if codes is None else codes.nbytes)


def cut(column: Column, start: int, stop: int) -> Column:
    values, codes = column
    if codes is None:
        return Column(values[start:stop])
    if len(values) <= _FEW_VALUES:
        return Column(values, codes[start:stop])
    used, places = np.unique(codes[start:stop], return_inverse=True)
    has_null = bool(used[0] < 0)
    return Column([values[code] for code in used[has_null:].tolist()], places.astype(codes.dtype) - has_null)


def copied(column: Column) -> Column:
    return Column(snapshot(column.values)) if isinstance(column.values, np.ndarray) else column


def has_repeats(ids: Column) -> bool:
    keys = ids.values
    if isinstance(keys, list):
        keys = np.fromiter(map(hash, keys), np.int64, len(keys))
    if (keys[1:] > keys[:-1]).all():
        return False
    keys = np.sort(keys)
    return bool((keys[1:] == keys[:-1]).any())


def _coded(column: Any, field: str) -> Column:
    """Text goes as its distinct values, and a small integer for each row."""
    if hasattr(column, "factorize") and not _holds_numbers(column) and column.dtype != object:
        codes, distinct = column.factorize()
        numbers = np.asarray(distinct)  # keeps float32, whose 0.1 would read otherwise as a Python float
        return _with_codes(list(numbers if numbers.dtype.kind == "f" else distinct), codes, field)
    values = _values(column, field)
    if isinstance(values, np.ndarray):
        return Column(values)
    if not set(map(type, values)) <= {str, type(None)}:
        values = each(_text_of, values, field)
    places: defaultdict[Any, int] = defaultdict(count().__next__, {None: -1})
    codes = np.fromiter(map(places.__getitem__, values), np.int32, len(values))
    return _with_codes(list(places)[1:], codes, field)


def _with_codes(distinct: list[Any], codes: np.ndarray, field: str) -> Column:
    try:
        texts = each(_text_of, distinct, field)
    except InvalidArgument as error:
        assert error.index
        raise error.at((int(np.argmax(codes == error.index[0])),)) from None
    return Column(texts, codes.astype(np.min_scalar_type(-1 - len(texts))))


def _values(column: Any, field: str) -> np.ndarray | list[Any]:
    """An array of numbers where that loses nothing, and otherwise a list of the caller's own."""
    if isinstance(column, str | bytes | Mapping | set) or not hasattr(column, "__iter__"):
        raise InvalidArgument(
            f"{field} must hold one value for each row, not be one {type(column).__name__}", field
        )
    if is_torch(column) or (isinstance(column, list | tuple) and column and is_torch(column[0])):
        column = to_array(column, field)
    elif isinstance(column, range):
        column = np.arange(column.start, column.stop, column.step)
    elif getattr(column, "null_count", 0) or np.ma.is_masked(column):  # NumPy would make floats of integers
        column = _as_list(column)
    elif (
        hasattr(column, "isna")
        and getattr(column, "nlevels", column.ndim) == 1
        and not _holds_numbers(column)
    ):
        column = column.to_numpy(object, na_value=None)
    if hasattr(column, "__array__"):
        array = np.asarray(column)
        if array.ndim != 1 and array.shape[1:] != (1,):
            raise InvalidArgument(f"{field} must hold one value for each row, not shape {array.shape}", field)
        array = array.reshape(-1)
        if array.dtype.kind in "biuf" or array.dtype == BFLOAT16:
            return to_array(array, field)
        values = list(array) if array.dtype.kind == "M" else array.tolist()
    else:
        values = list(column)
    if set(map(type, values)) <= {int, np.int64}:
        with suppress(OverflowError):
            return np.array(values, np.int64)
    return values


def _text_of(value: Any) -> str | None:
    """Bins from `pandas.cut` and periods are natural slices too."""
    return text_of(str(value) if type(value).__name__ in ("Interval", "Period") else value)


def _as_list(column: Any) -> list[Any]:
    """Arrow, Polars and NumPy each have their own name for this."""
    convert: Callable[[], list[Any]] = getattr(column, "to_list", None) or column.tolist
    return convert()


def _holds_numbers(column: Any) -> bool:
    return isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf"
