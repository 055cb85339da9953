"""What the NAME=VALUE arguments ask for."""

import csv
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from lossd.cli.losses import Description
from lossd.cli.terminal import CommandError


@dataclass
class Request:
    """One evaluation's inputs and options, sorted by the loss's description."""

    loss: Description
    inputs: dict[str, str] = field(default_factory=dict)  # those with a value for each row
    shared: dict[str, str] = field(default_factory=dict)  # those that hold for all rows, such as class_weight
    options: dict[str, str] = field(default_factory=dict)
    unknown: dict[str, str] = field(default_factory=dict)
    classes: list[str] | None = None
    scale: float = 1.0
    reduction: str = "mean"

    def kind(self, name: str) -> str:
        return next(str(it["kind"]) for it in self.loss["inputs"] if it["name"] == name)

    def wanted(self) -> list[str]:
        """Every name that the file's header might hold."""
        named = [piece for value in self.inputs.values() for piece in {value, *split(value)}]
        return named + [name for form in self.loss["forms"] for name in form if name not in self.inputs]


def parse_request(loss: Description, pairs: Sequence[str]) -> Request:
    given: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (name and equals and value.strip()):
            raise CommandError(f"{pair!r} is not NAME=VALUE, such as target=price")
        if name in given:
            raise CommandError(f"{name} is given twice; for several columns, write {name}=a,b")
        given[name] = value
    kinds = {it["name"]: it["kind"] for it in loss["inputs"]}
    options = {it["name"]: it for it in loss["options"]}
    request = Request(loss, reduction=given.pop("reduction", options["reduction"]["default"]))
    if request.reduction not in (allowed := [it for it in options["reduction"]["choices"] if it != "none"]):
        raise CommandError(f"reduction must be {' or '.join(allowed)}; --terms FILE writes each row's loss")
    if "scale" in given:
        request.scale = _finite("scale", given.pop("scale"))
    if "classes" in given:
        request.classes = split(given.pop("classes"))
    for name, value in given.items():
        if name in kinds:
            (request.shared if kinds[name] == "shared" else request.inputs)[name] = value
        else:
            (request.options if name in options else request.unknown)[name] = value
    return request


def split(value: str) -> list[str]:
    """A list with commas. Quotes keep a comma inside an item."""
    return [
        piece.strip() for piece in next(csv.reader([value.replace("\n", " ")], skipinitialspace=True), [])
    ]


def listed(names: Sequence[str], most: int = 12) -> str:
    if len(names) <= most:
        return ", ".join(names)
    return f"{', '.join(names[: most - 2])}, ..., {names[-1]} ({len(names):,} in all)"


def _finite(name: str, text: str) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise CommandError(f"{name} must be a finite number, not {text!r}")
