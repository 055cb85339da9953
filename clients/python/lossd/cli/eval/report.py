"""The result, for a person or for a script."""

import json
import math
import re
from collections.abc import Iterable
from typing import Any

from lossd.cli.eval.mapping import is_pattern
from lossd.cli.eval.readers.table import fold
from lossd.cli.eval.request import listed
from lossd.cli.eval.rows import Rows
from lossd.cli.eval.summary import Summary, Total
from lossd.cli.terminal import printable, table

_WIDEST_CELL = 48


def as_json(summary: Summary, rows: Rows) -> str:
    def figures(total: Total) -> dict[str, Any]:
        return {
            "value": json_number(summary.value(total)),
            "sum": json_number(total.sum),
            "count": total.count,
        }

    report = {"loss": summary.request.loss["name"], **figures(summary.total)}
    if summary.penalty is not None:
        report["penalty"] = json_number(summary.penalty * summary.request.scale)
    report |= {"rows": rows.used, "skipped": rows.skipped, "inputs": summary.mapping.inputs}
    if summary.request.classes:
        report["classes"] = summary.request.classes
    if summary.first_infinite:
        report["infinite"] = {"rows": summary.infinite, "first_row": summary.first_infinite[0]}
    if summary.mapping.by:
        report["groups"] = [{"group": label, **figures(total)} for label, total in summary.sorted_groups()]
    if summary.keep_worst:
        report["worst"] = [{**row._asdict(), "loss": json_number(row.loss)} for row in summary.worst]
    return json.dumps(report)


def as_text(summary: Summary, rows: Rows) -> str:
    sections = [f"{headline(summary)}\n{_mapping(summary, rows)}"]
    if summary.mapping.by:
        sections.append(_groups(summary, summary.mapping.by))
    if summary.worst:
        sections.append(_worst(summary))
    return "\n\n".join(sections)


def headline(summary: Summary) -> str:
    return f"{summary.request.loss['name']} = {_number(summary.value(summary.total))}"


def notes(summary: Summary, rows: Rows) -> list[str]:
    """What a person should know before trusting the result."""
    said = list(rows.notes)
    for name, columns in summary.mapping.inputs.items():
        numbers = [int(found[0]) for column in columns if (found := re.search(r"\d+$", column))]
        by_pattern = is_pattern(summary.request.inputs.get(name, ""))
        if by_pattern and len(numbers) == len(columns) and numbers != sorted(numbers):
            said.append(f"check the order: {name} takes its columns as the file has them, {listed(columns)}")
    if alike := _alike(summary.groups):
        said.append(f"{alike[0]!r} and {alike[1]!r} are spelled differently, so they are two groups")
    if rows.skipped:
        said.append(
            f"skipped {_rows(rows.skipped)} with a missing or bad cell; the first is {rows.first_skipped}"
        )
    if summary.first_infinite:
        said.append(
            f"{_rows(summary.infinite)} {'has' if summary.infinite == 1 else 'have'} an infinite loss; "
            f"the first is {summary.first_infinite[1]}. {_about_epsilon(summary)}"
        )
    elif math.isinf(summary.total.sum):
        said.append("each row's loss is finite, but their sum is too large for a float64")
    return [printable(note) for note in said]


def json_number(value: float | None) -> float | str | None:
    """Infinities are strings, as in the service's replies."""
    return value if value is None or math.isfinite(value) else json.dumps(value)


def _alike(labels: Iterable[str | None]) -> tuple[str, str] | None:
    seen: dict[str, str] = {}
    for label in filter(None, labels):
        if (other := seen.setdefault(fold(label).rstrip("."), label)) != label:
            return other, label
    return None


def _about_epsilon(summary: Summary) -> str:
    takes_epsilon = any(option["name"] == "epsilon" for option in summary.request.loss["options"])
    if not takes_epsilon:
        return "An input there is infinite or too large, and this loss has no epsilon to clamp it."
    return (
        "The model gave probability 0 to what happened. epsilon=1e-15 puts that floor under each "
        "probability, so such a row costs 34.5; the result then depends on the floor you choose."
    )


def _mapping(summary: Summary, rows: Rows) -> str:
    lines = [[name, listed(columns)] for name, columns in summary.mapping.inputs.items()]
    if classes := summary.request.classes:
        outputs = next(iter(summary.mapping.inputs.values()))
        places = outputs if len(outputs) == len(classes) else range(len(classes))
        lines.append(
            ["classes", listed([f"{it} = {place}" for it, place in zip(classes, places, strict=True)])]
        )
    if settings := {**summary.request.shared, **summary.request.options}:
        lines.append(
            ["options", " ".join(f"{name}={value[:_WIDEST_CELL]}" for name, value in settings.items())]
        )
    remarks = [f"{rows.skipped:,} skipped"] * bool(rows.skipped) + ["decimal commas"] * (
        rows.numbers.mark == ","
    )
    lines.append(["rows", f"{rows.used:,}" + (f" ({', '.join(remarks)})" if remarks else "")])
    if summary.total.count != rows.used:
        lines.append(["count", _count(summary.total.count)])
    return table(lines, indent="  ")


def _groups(summary: Summary, by: str) -> str:
    lines = [[by, summary.request.loss["name"], "count"]]
    for label, total in summary.sorted_groups():
        lines.append([_cell(label), _number(summary.value(total)), _count(total.count)])
    return table(lines, right=(1, 2))


def _worst(summary: Summary) -> str:
    first = summary.worst[0]
    places = ["row"] if first.line is None else ["row", "line"]
    lines = [[*places, "loss", *first.cells]]
    for row in summary.worst:
        place = [str(it) for it in (row.row, row.line) if it is not None]
        lines.append([*place, _number(row.loss), *(_cell(row.cells.get(name)) for name in first.cells)])
    return f"The {_rows(len(summary.worst))} with the highest loss:\n" + table(
        lines, right=range(len(places) + 1)
    )


def _cell(text: str | None) -> str:
    if text is None:
        return "(missing)"
    return text if len(text) <= _WIDEST_CELL else text[: _WIDEST_CELL - 3] + "..."


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.10g}" if math.isfinite(value) else json.dumps(value)


def _count(count: float) -> str:
    return f"{count:,.12g}"


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
