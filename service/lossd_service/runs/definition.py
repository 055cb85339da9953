"""What a run is declared to hold: its name, its losses and its `meta`."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import orjson

from lossd.errors import AlreadyExists, InvalidArgument, LossdError, NotFound, ResourceExhausted
from lossd.messages.runs import ROUTE_ENDINGS
from lossd.report.predictions import MEASURES
from lossd_service.engine import catalogue
from lossd_service.engine.planning import fields
from lossd_service.engine.planning.fields import quoted

MAX_NAME_SIZE = 256
MAX_LOSS_NAME_SIZE = 128
MAX_LOSSES = 256
MAX_META_SIZE = 64 << 10
DEFAULT_IGNORE_INDEX = -100
WIDTH = "n_features"  # the one option that comes with the rows, since it describes their sparse features

_MEASURE_INPUTS = ("probabilities", "logits", "target", "sample_weight")
_REFUSED_OPTIONS = {"scale", "reduction", "l1", "l2", "keep_axes", "finish", "wrt", "hessian"}


def check_name(name: str, field: str = "run") -> str:
    _check_text(name, "a run's name", MAX_NAME_SIZE, field)
    if name in (".", "..") or name.endswith(ROUTE_ENDINGS):
        raise InvalidArgument(
            f"a run cannot be named {quoted(name)}: its URL would mean another thing", field
        )
    return name


@dataclass(frozen=True)
class RunLoss:
    """A loss with its options, or a measure, under the name that reports give it."""

    name: str
    loss: str
    options: dict[str, Any]

    @property
    def is_measure(self) -> bool:
        return self.loss in MEASURES

    @cached_property
    def inputs(self) -> dict[str, bool]:
        """The inputs that it declares, and whether each is a whole that has no entry for each row."""
        declared = catalogue.describe("binary_cross_entropy" if self.is_measure else self.loss)["inputs"]
        inputs = {each["name"]: each["kind"] == "shared" for each in declared}
        if self.is_measure:
            inputs = {name: inputs[name] for name in (*_MEASURE_INPUTS, *fields.MODEL_INPUTS)}
        entries = (*fields.SPARSE_INPUTS[1:], WIDTH)
        return inputs | dict.fromkeys(entries if entries[0] in inputs else (), True)

    @cached_property
    def meaning(self) -> dict[str, Any]:
        """Equal for two entries that compute the same, however their defaults are spelled."""
        options = () if self.is_measure else catalogue.describe(self.loss)["options"]
        defaults = {it["name"]: it["default"] for it in options if it["name"] not in _REFUSED_OPTIONS}
        return {"loss": self.loss} | defaults | self.options

    @cached_property
    def call_options(self) -> dict[str, Any]:
        unfinished = {"finish": False} if catalogue.describe(self.loss)["finish"] else {}
        return self.options | {"keep_axes": "0"} | unfinished

    @classmethod
    def parse(cls, entry: Any) -> Self:
        given = dict(entry) if isinstance(entry, Mapping) else {"loss": entry}
        given = {key: value for key, value in given.items() if value is not None}
        loss = given.pop("loss", None)
        if not isinstance(loss, str):
            raise InvalidArgument('it must be a name, or like {"loss": "huber", "delta": 2}', "losses")
        name = given.pop("name", loss)
        options = _checked_options(loss, given)
        _check_text(name, "a loss's name", MAX_LOSS_NAME_SIZE, "name")
        return cls(name, loss, options)


@dataclass(frozen=True)
class Definition:
    losses: tuple[RunLoss, ...]
    meta: dict[str, Any]

    @classmethod
    def parse(cls, losses: Any, meta: Any) -> Self:
        if not isinstance(losses, list) or not losses:
            raise InvalidArgument('a run needs a list of `losses`, such as ["brier", "auc"]', "losses")
        if len(losses) > MAX_LOSSES:
            raise ResourceExhausted(f"too many losses in a run: the limit is {MAX_LOSSES}", "losses")
        parsed: dict[str, RunLoss] = {}
        for index, entry in enumerate(losses):
            try:
                loss = RunLoss.parse(entry)
                if parsed.setdefault(loss.name, loss) is not loss:
                    raise InvalidArgument(f"{quoted(loss.name)} is taken; give each its own `name`", "losses")
            except LossdError as error:
                raise error.reworded(f"losses[{index}]: {error.message}") from None
        return cls(tuple(parsed.values()), _checked_meta(meta))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Unchecked, so that a run can be listed and deleted on a server that lacks its plug-in."""
        entries = map(dict, stored["losses"])
        return cls(
            tuple(RunLoss(each.pop("name"), each.pop("loss"), each) for each in entries), stored["meta"]
        )

    def to_dict(self) -> dict[str, Any]:
        losses = [{"name": each.name, "loss": each.loss, **each.options} for each in self.losses]
        return {"losses": losses, "meta": self.meta}

    @cached_property
    def inputs(self) -> dict[str, bool]:
        return {name: is_shared for loss in self.losses for name, is_shared in loss.inputs.items()}

    @cached_property
    def summed(self) -> list[RunLoss]:
        return [loss for loss in self.losses if not loss.is_measure]

    @cached_property
    def measures(self) -> list[str]:
        return [loss.loss for loss in self.losses if loss.is_measure]

    @cached_property
    def call_names(self) -> list[str]:
        return [loss.loss for loss in self.summed]

    @property
    def kept_inputs(self) -> tuple[str, ...]:
        """Those of which something is stored."""
        return _MEASURE_INPUTS if self.measures else ("target",)

    @cached_property
    def has_rows_first(self) -> bool:
        """Whether axis 0 cannot turn out to be a class axis."""
        return all(loss.meaning.get("axis", -1) == -1 or loss.meaning["axis"] > 0 for loss in self.summed)

    @cached_property
    def ignore_index(self) -> int | None:
        """The target that is padding, unless the losses disagree on that."""
        values = {loss.meaning.get("ignore_index") for loss in self.summed if "target" in loss.inputs}
        return values.pop() if len(values) == 1 else None if values else DEFAULT_IGNORE_INDEX

    @cached_property
    def axis(self) -> int | None:
        return next((loss.meaning["axis"] for loss in self.summed if "axis" in loss.meaning), None)

    def check_same(self, other: "Definition", run: str) -> None:
        """Whether a job that declares `other` may use this run."""
        ours, theirs = ({loss.name: loss.meaning for loss in it.losses} for it in (self, other))
        remedy = "declare the same, choose another name, or delete the run"
        if ours != theirs:
            losses = orjson.dumps(self.to_dict()["losses"]).decode()
            raise AlreadyExists(
                f"the run {run!r} exists with other losses, {losses:.500}: {remedy}", "losses"
            )
        if other.meta and other.meta != self.meta:
            meta = orjson.dumps(self.meta).decode()
            raise AlreadyExists(f"the run {run!r} exists with another meta, {meta:.500}: {remedy}", "meta")


def _check_text(text: Any, what: str, limit: int, field: str) -> None:
    if not isinstance(text, str) or not 0 < len(text.encode(errors="replace")) <= limit:
        raise InvalidArgument(f"{what} must be text of 1 to {limit} bytes", field)
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise InvalidArgument(f"{what} cannot hold control characters, as {quoted(text)} does", field)


def _checked_options(name: str, given: dict[str, Any]) -> dict[str, Any]:
    for option in sorted(given.keys() & _REFUSED_OPTIONS):
        raise InvalidArgument(
            f"a run keeps each row's plain sum and count, so it takes no `{option}`", option
        )
    if name in MEASURES:
        for option in given:
            raise InvalidArgument(f"{name} takes no options, but got {quoted(option)}", option[:100])
        return {}
    try:
        loss, description = fields.find_loss(name), catalogue.describe(name)
    except NotFound as error:
        raise error.reworded(f"{error.message} (a run may also have {fields.listed(MEASURES)})") from None
    if description["term"] == "call":
        raise InvalidArgument(f"the rows of {name} interact, so no row has a loss of its own", "losses")
    if description["forms"][0][0] == "coefficients":
        raise InvalidArgument(f"{name} is a penalty on a model, not a loss of its examples", "losses")
    fields.check_names(loss, given)
    for key in sorted(given.keys() & {*fields.input_names(loss), WIDTH}):
        raise InvalidArgument(f"`{key}` is an input, so send it with the rows", key)
    values = fields.check_options(loss, False, given, fields.input_names(loss))
    return {key: values[key] for key in given}


def _checked_meta(meta: Any) -> dict[str, Any]:
    if not isinstance(meta, dict | None):
        raise InvalidArgument('meta must be an object, such as {"commit": "4f1c"}', "meta")
    try:
        # Deep inside, since replies hold it so and must not nest too far.
        text = orjson.dumps([[[[meta or {}]]]])[4:-4]
    except TypeError as error:
        raise InvalidArgument(f"meta cannot be kept as JSON: {error}", "meta") from None
    if len(text) > MAX_META_SIZE:
        raise ResourceExhausted(f"meta is over the limit of {MAX_META_SIZE:,} bytes", "meta")
    return orjson.loads(text)
