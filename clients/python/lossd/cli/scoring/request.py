"""What the losses' names and the NAME=VALUE arguments ask for."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lossd.cli.terminal import CommandError, split
from lossd.report.predictions import MEASURES

MEASURE_INPUTS = ("probabilities", "logits", "target", "sample_weight")
# The report computes the measures, so the catalogue does not describe them.
_MEASURE = {
    "family": "measure",
    "term": "example",
    "finish": None,
    "forms": [["probabilities", "target"], ["logits", "target"]],
    "inputs": [{"name": it, "kind": "term"} for it in MEASURE_INPUTS],
    "options": [],
}
_OF_THE_WHOLE = ("scale", "reduction", "l1", "l2")


@dataclass
class Loss:
    """A loss with its options, under the name that the result gives it."""

    name: str
    description: Mapping[str, Any]
    options: dict[str, str] = field(default_factory=dict)

    @property
    def is_measure(self) -> bool:
        return self.description["name"] in MEASURES

    @property
    def rows_interact(self) -> bool:
        return bool(self.description["term"] == "call")

    @property
    def kinds(self) -> dict[str, str]:
        return {it["name"]: it["kind"] for it in self.description["inputs"]}

    @property
    def defaults(self) -> dict[str, Any]:
        return {it["name"]: it["default"] for it in self.description["options"]}

    @property
    def definition(self) -> dict[str, Any]:
        """As a run has it."""
        return {"loss": self.description["name"]} | {name: _typed(it) for name, it in self.options.items()}

    def option(self, name: str) -> Any:
        return (self.defaults | self.definition).get(name)

    def require_rows(self, user: str) -> None:
        """A report holds each row's sum and count, so a loss must be made of nothing else."""
        if self.rows_interact:
            raise CommandError(f"{user} needs each row's own loss, but in {self.name} the rows interact")
        if self.description["family"] == "penalties":
            raise CommandError(f"{user} needs a loss of predictions, but {self.name} is a penalty")
        for name in self.options:
            if name in _OF_THE_WHOLE:
                raise CommandError(f"{user} goes with the plain mean of the rows; leave out {name}")


@dataclass
class Request:
    """One model's arguments, sorted by the losses' descriptions. Each loss takes those that it declares."""

    losses: list[Loss]
    inputs: dict[str, str] = field(default_factory=dict)
    classes: list[str] | None = None

    def wanted(self) -> list[str]:
        """Every name that the file's header might hold."""
        named = [piece for value in self.inputs.values() for piece in {value, *split(value)}]
        forms = [form for loss in self.losses for form in loss.description["forms"]]
        return named + [name for form in forms for name in form if name not in self.inputs]


def parse_pairs(words: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not (name and equals and value.strip()):
            raise CommandError(f"{word!r} is not NAME=VALUE, such as target=price")
        if name in pairs:
            raise CommandError(f"{name} is given twice; for several columns, write {name}=a,b")
        pairs[name] = value
    return pairs


def parse_request(client: Any, losses: Sequence[str], pairs: Mapping[str, str]) -> Request:
    request = Request([_parse_loss(client, text) for text in losses])
    names = [loss.name for loss in request.losses]
    if twice := [name for name in names if names.count(name) > 1]:
        raise CommandError(
            f"two losses are named {twice[0]}; rename one, as in --loss '{twice[0]} name=other'"
        )
    for name, value in pairs.items():
        if name == "classes":
            request.classes = split(value)
        elif any(name in loss.kinds for loss in request.losses):
            request.inputs[name] = value
        elif not (takers := [loss for loss in request.losses if name in loss.defaults]):
            raise _unknown(client, request.losses, name)
        elif others := [loss for loss in takers if name not in loss.options]:
            for loss in others:
                loss.options[name] = value
        else:
            raise CommandError(f"{name}={value} would do nothing, since each loss has its own {name}")
    for loss in request.losses:
        if loss.options.get("reduction") == "none" or loss.options.keys() & {"keep_axes", "finish"}:
            raise CommandError(
                "a file's rows are always reduced; `lossd eval --terms FILE` writes each one's loss"
            )
    return request


def _parse_loss(client: Any, text: str) -> Loss:
    """A name, and perhaps options for this loss alone: `huber delta=2 name=huber_2`."""
    name, *words = text.split() or [text]
    options = parse_pairs(words)
    if name not in MEASURES and "auc" in name.lower().split("_"):
        raise CommandError(f"there is no loss named {name!r}; the area under the ROC curve is auc")
    description = {"name": name, **_MEASURE} if name in MEASURES else client.describe(name)
    loss = Loss(options.pop("name", name), description, options)
    for option in options:
        if option in loss.kinds:
            raise CommandError(f"{option} is an input, so it stands outside {text!r}")
        if option not in loss.defaults:
            raise _unknown(client, [loss], option)
    return loss


def _unknown(client: Any, losses: Sequence[Loss], name: str) -> CommandError:
    if name in ("class", "labels", "label_names", "class_names"):
        return CommandError(
            f"{name} is not a name here; write target=COLUMN, and classes=cat,dog for text labels"
        )
    for loss in losses:
        if not loss.is_measure:  # the server's refusal knows the nearest names, and other libraries' names
            client.loss(loss.description["name"], **{**loss.description["example"], name: 0})
    return CommandError(f"{name!r} is no input or option of {' or '.join(loss.name for loss in losses)}")


def _typed(text: str) -> Any:
    try:
        return float(text) if set(text) & set(".eE") else int(text)
    except ValueError:
        return json.loads(text.lower()) if text.lower() in ("true", "false") else text
