"""Cells as text: labels, slices and ids. None of them passes through a float."""

import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from lossd.cli.formats import compute as pc
from lossd.cli.formats.table import Cells, fold
from lossd.cli.scoring.cells import PADDING, as_arrow, as_mask, is_single
from lossd.cli.terminal import CommandError

_FEW = 1000
_BYTES = ("binary", "large_binary", "fixed_size_binary", "extension<arrow.uuid")  # hashes and UUIDs
_UNTIDY = r"^$|^[^!-~]|[^!-~]$|[^\x00-\x7f]"


@lru_cache(_FEW)
def tidy_label(text: str | None) -> str | None:
    """Without padding, with composed accents, and None if nothing is left."""
    if text and text.startswith(' "') and text.endswith('"'):  # a space after the delimiter hid its quotes
        text = text[2:-1]
    return unicodedata.normalize("NFC", (text or "").strip(PADDING)) or None


def as_labels(name: str, cells: Cells) -> tuple[list[str | None], np.ndarray]:
    """The texts among the cells, with None for a missing one, and each cell's index. A text may repeat."""
    coded = _encoded(name, cells)
    distinct, indices = coded.dictionary, coded.indices
    if not pa.types.is_string(distinct.type):
        distinct = _spelled(name, distinct).dictionary_decode()
    labels = [tidy_label(text) for text in distinct.to_pylist()]
    if indices.null_count:
        labels, indices = [*labels, None], indices.cast(pa.int32()).fill_null(len(labels))
    return labels, np.from_dlpack(indices)


def as_coded(name: str, cells: Cells) -> pa.DictionaryArray:
    """As `as_labels`, for a row table. It stays quick where most cells differ."""
    coded = _spelled(name, _encoded(name, cells))
    return pa.DictionaryArray.from_arrays(coded.indices, _tidy(coded.dictionary), safe=False)


def as_text(name: str, cells: Cells) -> pa.Array:
    """To be shown."""
    values = _single_values(name, cells)
    return _tidy(pc.if_else(values.is_null(nan_is_null=True), None, values.cast(pa.string())))


def as_ids(name: str, cells: Cells, untyped: bool) -> pa.Array:
    """In an `untyped` file, spaces are no part of an id, and 7.0 is how pandas writes 7."""
    ids = _single_values(name, cells)
    if not untyped:
        return as_coded(name, ids) if pa.types.is_temporal(ids.type) else ids
    if pc.any(pc.ends_with(ids := _tidy(ids), ".0")).as_py():
        return pc.replace_substring_regex(ids, r"^(0|-?[1-9]\d{0,14})\.0$", r"\1")
    return ids


def is_empty(name: str, cells: Cells) -> np.ndarray:
    values = _single_values(name, cells)
    if pa.types.is_string(values.type):
        return ~as_mask(pc.not_equal(pc.utf8_trim(values, PADDING), ""))
    return as_mask(values.is_null(nan_is_null=True))


def _tidy(texts: pa.Array) -> pa.Array:
    if not pc.any(pc.match_substring_regex(texts, _UNTIDY)).as_py():
        return texts
    return pa.array(map(tidy_label, texts.to_pylist()), pa.string())


def _encoded(name: str, cells: Cells) -> pa.DictionaryArray:
    if isinstance(cells, pa.DictionaryArray) and len(cells.dictionary) <= max(len(cells), _FEW):
        return cells
    values = _single_values(name, cells)
    return (values.cast(pa.float32()) if pa.types.is_float16(values.type) else values).dictionary_encode()


def _spelled(name: str, values: pa.Array) -> pa.DictionaryArray:
    """As a run spells them."""
    from lossd.report.labels import text_column

    texts = text_column(values, name)
    return pa.array(texts, pa.string()).dictionary_encode() if isinstance(texts, list) else texts


def _single_values(name: str, cells: Cells) -> pa.Array:
    if not isinstance(cells, np.ndarray) and str(cells.type).startswith(_BYTES):
        texts = [
            it.decode(errors="backslashreplace") if isinstance(it, bytes) else it for it in cells.to_pylist()
        ]
        return pa.array([it and str(it) for it in texts], pa.string())
    if not is_single(cells):
        raise CommandError(f"the column {name} holds several values in each row, so it can't label them")
    values = as_arrow(cells)
    if pa.types.is_timestamp(values.type) and pc.any(pc.not_equal(pc.nanosecond(values), 0)).as_py():
        return values.cast(pa.string())  # Python's times are too coarse for them
    return values.cast(pa.string()) if pa.types.is_null(values.type) else values


def alike(slices: Sequence[Mapping[str, Any]]) -> list[str]:
    """A note on the first two values of a column that a person may have meant as one."""
    seen: dict[tuple[str, str], str] = {}
    for one in slices:
        for column, label in one["by"].items():
            if label and (other := seen.setdefault((column, fold(label).rstrip(".")), label)) != label:
                return [f"{other!r} and {label!r} are spelled differently, so they are two groups"]
    return []
