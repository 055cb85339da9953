"""Which of a file's columns the arguments mean."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np

from lossd.cli.eval.readers.table import Table, fold, matching
from lossd.cli.eval.request import Request, listed, split
from lossd.cli.terminal import CommandError


@dataclass
class Mapping:
    """The file's columns for each input, and the values that are the same for every row."""

    inputs: dict[str, list[str]]
    constants: dict[str, Any]
    by: str | None
    shown: list[str]

    @property
    def columns(self) -> list[str]:
        named = [column for columns in self.inputs.values() for column in columns]
        return list(dict.fromkeys([*self.shown, *([self.by] if self.by else []), *named]))


def map_columns(request: Request, table: Table, by: str | None, show: str | None) -> Mapping:
    inputs, shared = dict(request.inputs), dict(request.shared)
    for name in _left_out(request, table):
        (shared if request.kind(name) == "shared" else inputs)[name] = name
    group = None
    if by is not None:
        group, *others = _find(f"--by {by}", by, table)
        if others:
            raise CommandError(f"--by takes one column, but {by!r} means {listed([group, *others])}")
    # A pattern such as p* does not take a column that is named for another purpose.
    taken = {group, *(c for v in inputs.values() if not is_pattern(v) for c in _lookup(v, table.names))}
    order = [name for form in request.loss["forms"] for name in form] + list(inputs)
    columns = {
        name: _find(f"{name}={inputs[name]}", inputs[name], table, taken)
        for name in sorted(inputs, key=lambda name: (name in ("target", "sample_weight"), order.index(name)))
    }
    ids = matching("id", table.names)
    shown = _find(f"--show {show}", show, table) if show else ids if len(ids) == 1 else []
    return Mapping(
        columns, {name: _constant(name, text, table) for name, text in shared.items()}, group, shown
    )


def _left_out(request: Request, table: Table) -> list[str]:
    """The required inputs that were not named, if the file has columns of their names."""
    given = {*request.inputs, *request.shared}
    forms = list(request.loss["forms"])
    if "features" in given:
        forms = [["features", "coefficients", *form[1:]] for form in forms]
    most = max(len(given.intersection(form)) for form in forms)
    lacking = [[name for name in form if name not in given] for form in forms if len(given & {*form}) == most]
    for names in lacking:
        if all(matching(name, table.names) for name in names):
            return names
    ways = dict.fromkeys(" ".join(f"{name}=COLUMN" for name in names) for names in lacking)
    raise CommandError(f"{request.loss['name']} needs {', or '.join(ways)}; {_available(table)}")


def is_pattern(value: str) -> bool:
    return any(character in value for character in "*?[")


def _lookup(value: str, names: Sequence[str]) -> list[str]:
    return [column for piece in _pieces(value, names) for column in matching(piece, names)]


def _pieces(value: str, names: Sequence[str]) -> list[str]:
    return [value] if any(fold(name) == fold(value) for name in names) else split(value)


def _find(argument: str, value: str, table: Table, taken: Collection[str | None] = ()) -> list[str]:
    columns = []
    for piece in _pieces(value, table.names):
        found = matching(piece, table.names)
        if is_pattern(piece) and not any(fold(name) == fold(piece) for name in found):
            found = [name for name in found if name not in taken]
        elif len(found) > 1:
            raise CommandError(f"{argument}: the file has {len(found)} such columns ({listed(found)})")
        if len(set(found)) < len(found):
            raise CommandError(f"{argument}: the file has two columns of one name among {listed(found)}")
        if not found:
            spellings = {fold(name): name for name in table.names}
            near = "".join(
                f" (did you mean {spellings[n]}?)" for n in get_close_matches(fold(piece), spellings, 1)
            )
            raise CommandError(f"{argument}: no column matches {piece!r}{near}; {_available(table)}")
        columns += found
    if not columns:
        raise CommandError(f"{argument} names no column; {_available(table)}")
    return columns


def _available(table: Table) -> str:
    names = [name[:40] for name in table.names if name]
    numbers = table.delimiter and any(re.fullmatch(r"-?\d*[.,]\d+", name) for name in names)
    return f"the file's columns are {listed(names, 30)}" + (" (is its header missing?)" if numbers else "")


def _constant(name: str, text: str, table: Table) -> Any:
    """Numbers, a stored tensor's ref, or an array of the file."""
    if text.startswith("sha256:"):
        return text
    for column in matching(text, table.names)[:1] if not re.match(r"[-+.\d\[]", text) else ():
        if (array := table.whole(column)) is not None:
            return array
    try:
        if text.lstrip().startswith("["):
            return np.array(json.loads(text), np.float64)
        numbers = np.array([float(piece) for piece in text.split(",")])
    except (ValueError, TypeError):
        raise CommandError(
            f"{name} is the same for all rows, so it takes numbers ({name}=1,2.5), nested lists, "
            f"a stored tensor's ref or an array of an .npz or safetensors file, not {text!r}"
        ) from None
    return numbers if len(numbers) > 1 or name == "coefficients" else numbers[0].item()
