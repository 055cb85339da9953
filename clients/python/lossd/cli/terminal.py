"""What the commands show to a person."""

import csv
import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from lossd.report.text import printable


class CommandError(Exception):
    """A failure that the user can mend. It is shown as one line, with no traceback."""


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"note: {printable(note)}", file=sys.stderr)


def split(value: str) -> list[str]:
    """A list with commas. Quotes keep a comma inside an item."""
    return [
        piece.strip() for piece in next(csv.reader([value.replace("\n", " ")], skipinitialspace=True), [])
    ]


def listed(names: Sequence[str], most: int = 12) -> str:
    if len(names) <= most:
        return ", ".join(names)
    return f"{', '.join(names[: most - 2])}, ..., {names[-1]} ({len(names):,} in all)"


def counted(count: int, noun: str = "row") -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def for_json(value: Any) -> Any:
    """The value with its infinities as strings, as in the service's replies."""
    if isinstance(value, dict):
        return {key: for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [for_json(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
