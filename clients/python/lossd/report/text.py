"""A report's numbers, slices and tables as a person reads them."""

import contextlib
import math
import unicodedata
from collections.abc import Collection, Mapping, Sequence

_REORDERING = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069\u2028\u2029"
_ESCAPES = {
    code: ascii(chr(code))[1:-1] for code in (*range(0x20), *range(0x7F, 0xA0), *map(ord, _REORDERING))
}


def number(value: float | str | None, digits: int = 4, sign: str = "") -> str:
    """To so many significant digits. `sign="+"` marks what is above 0."""
    if value is None:
        return "-"
    value = float(value)
    if value == 0:
        return "0"
    return f"{value:{sign},.0f}" if 10**digits <= abs(value) + 0.5 < 1e15 else f"{value:{sign}.{digits}g}"


def digits_for(value: float | None, error: float | None) -> int:
    """Enough significant digits to show two of the error's."""
    if not value or not error:
        return 4
    return min(15, max(4, math.floor(math.log10(abs(value))) - math.floor(math.log10(error)) + 2))


def slice_name(by: Mapping[str, str | None]) -> str:
    return ", ".join(f"{name}={'(null)' if value is None else value}" for name, value in by.items()) or "all"


def natural_order(value: str | None) -> tuple[int, float, str, str]:
    """A key that sorts slices' values: numbers by size, then words without regard to case, then null."""
    if value is None:
        return 2, 0, "", ""
    with contextlib.suppress(ValueError):
        if math.isfinite(size := float(value)):
            return 0, size, "", value
    return 1, 0, value.casefold(), value


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that it cannot drive the terminal."""
    return text.translate(_ESCAPES)


def table(rows: Sequence[Sequence[str]], right: Collection[int] = (), indent: str = "") -> str:
    """Rows as aligned columns. The columns numbered in `right` are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = [gaps[i] + cell if i in right else cell + gaps[i] for i, cell in enumerate(row)]
        lines.append((indent + "  ".join(padded)).rstrip())
    return "\n".join(lines)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))
