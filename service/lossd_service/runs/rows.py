"""From a request's rows to one call for each loss, and from the results to the table that is stored."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lossd.errors import InvalidArgument, LossdError
from lossd.messages import WireCall
from lossd.report.columns import Batch, check_rows, row_table
from lossd.report.labels import Coded
from lossd.report.predictions import prediction_columns
from lossd.report.targets import counted_targets, fingerprints
from lossd.result import Outcome
from lossd_service.engine.planning import fields
from lossd_service.engine.planning.fields import LINEAR_INPUTS, WEIGHT, listed, quoted
from lossd_service.losses.registry import MODEL_OUTPUTS
from lossd_service.runs.definition import DEFAULT_IGNORE_INDEX, Definition

Labels = list[Any] | np.ndarray | Coded  # the ids, or one column of `by`
Arrays = dict[str, np.ndarray]

_TARGET_INPUTS = ("target", WEIGHT, "target_lengths")
_SMALL_ROWS, _SMALL_SIZE = 4096, 256 << 10


class SentRows(NamedTuple):
    """A request as it was decoded."""

    id: list[Any] | np.ndarray | None
    by: dict[str, Labels]
    fields: dict[str, Any]  # arrays, refs and single numbers
    run: str = ""
    uid: str = ""


class NewRows:
    """A request whose names and lengths are checked. Run its `calls`, `take` their outcomes, and store it."""

    is_wanted = True  # until its caller leaves or its deadline passes

    def __init__(self, definition: Definition, sent: SentRows, stored: Callable[[str], np.ndarray]) -> None:
        if sent.id is None:
            raise InvalidArgument("rows need an `id`: a whole number or a text that names each example", "id")
        self.definition, self.id, self.by, self.count = definition, sent.id, sent.by, len(sent.id)
        given = {name: value for name, value in sent.fields.items() if value is not None}
        arrays = {name: self._checked(name, value, stored) for name, value in given.items()}
        for name, column in sent.by.items():
            if "," in name:
                message = (
                    f"the column {quoted(name)} cannot have a comma in its name, which in `by` joins columns"
                )
                raise InvalidArgument(message, "by")
            if (length := len(column.codes if isinstance(column, Coded) else column)) != self.count:
                raise self._misfit(f"by.{name[:80]}", f"has {length:,} values")
        tensors = {name: value if isinstance(value, str) else arrays[name] for name, value in given.items()}
        self.calls = [
            WireCall(loss.loss, False, _only(tensors, loss.inputs), loss.call_options, False)
            for loss in definition.summed
        ]
        self.arrays = _only(arrays, definition.measure_inputs or _TARGET_INPUTS)
        ranks = {array.ndim for name, array in arrays.items() if name == "target" or name in MODEL_OUTPUTS}
        self.axis = (
            definition.axis if len(ranks) == 1 else None
        )  # of the target's classes, unless it has labels
        self.sums: list[np.ndarray] = []  # and counts, in turn
        elements = sum(array.size for name, array in self.arrays.items() if name not in LINEAR_INPUTS)
        if "coefficients" in self.arrays:
            elements += self.count * math.prod(self.arrays["coefficients"].shape[:-1])
        self.memory = 24 * elements + self.count * (128 + 32 * len(definition.losses) + 16 * len(sent.by))
        self.is_small = self.count <= _SMALL_ROWS and elements * 8 <= _SMALL_SIZE

    def take(self, outcomes: Sequence[Outcome]) -> None:
        for loss, outcome in zip(self.definition.summed, outcomes, strict=True):
            if isinstance(outcome, LossdError):
                raise outcome
            if outcome.outputs["sums"].shape != (self.count,):
                raise self._misfit(
                    "id", f"does not fit the {len(outcome.outputs['sums'])} rows of {loss.name}"
                )
            self.sums += outcome.outputs["sums"], outcome.outputs["counts"]

    def _checked(self, name: str, value: Any, stored: Callable[[str], np.ndarray]) -> np.ndarray:
        if (is_shared := self.definition.inputs.get(name)) is None:
            raise _unknown(self.definition, name)
        if isinstance(value, str) and value.startswith("sha256:"):
            try:
                value = stored(value)
            except LossdError as error:
                raise error.reworded(f"{name}: {error.message}", name) from None
        array = fields.input_value(name, value)
        if not (is_shared or array.shape[:1] == (self.count,) or (name == WEIGHT and not array.ndim)):
            raise self._misfit(name, f"has shape {array.shape}" if array.ndim else "is a single number")
        return np.full(self.count, array) if name == WEIGHT and not array.ndim else array

    def _misfit(self, field: str, problem: str) -> InvalidArgument:
        message = f"{field} {problem}, but there are {self.count:,} ids, and a row is one index of axis 0"
        return InvalidArgument(message, field)


def table_of(requests: Sequence[NewRows]) -> pa.Table:
    """The rows of one run's requests. Those of a like make are joined first, since a table costs far more."""
    alike: defaultdict[Hashable, list[tuple[NewRows, Arrays]]] = defaultdict(list)
    for rows in requests:
        arrays = _with_logits(rows.arrays)
        columns = [("id", rows.id), *arrays.items(), *(((name,), it) for name, it in rows.by.items())]
        alike[rows.axis, *[(name, _make_of(column)) for name, column in columns]].append((rows, arrays))
    return row_table([_batch(*zip(*group, strict=True)) for group in alike.values()])


def _batch(requests: Sequence[NewRows], arrays_of_each: Sequence[Arrays]) -> Batch:
    definition = requests[0].definition
    arrays = {name: _joined([each[name] for each in arrays_of_each]) for name in arrays_of_each[0]}
    sums = [_joined(each) for each in zip(*(rows.sums for rows in requests), strict=True)]
    predictions = None
    if definition.measures:
        ignored = DEFAULT_IGNORE_INDEX if definition.ignore_index is None else definition.ignore_index
        predictions = prediction_columns(
            definition.measures,
            arrays.get("target"),
            arrays.get("probabilities"),
            arrays.get("logits"),
            arrays.get(WEIGHT),
            ignored,
        )
    targets = None
    if (target := arrays.get("target")) is not None:
        lengths, ignored_label = arrays.get("target_lengths"), definition.ignore_index
        counted = counted_targets(target, arrays.get(WEIGHT), ignored_label, lengths, requests[0].axis)
        targets = fingerprints(target, counted)
    return check_rows(
        _joined([rows.id for rows in requests]),
        losses={loss.name: (sums[2 * at], sums[2 * at + 1]) for at, loss in enumerate(definition.summed)},
        by={name: _joined([rows.by[name] for rows in requests]) for name in requests[0].by},
        targets=targets,
        predictions=predictions,
    )


def _make_of(column: Labels) -> Hashable:
    """Equal for columns that can be joined without changing a value."""
    if isinstance(column, np.ndarray):
        return column.dtype, column.shape[1:]
    return list if isinstance(column, list) else id(column)


def _joined(columns: Sequence[Any]) -> Any:
    if len(columns) == 1:
        return columns[0]
    return (
        np.concatenate(columns) if isinstance(columns[0], np.ndarray) else list(chain.from_iterable(columns))
    )


def _with_logits(arrays: Arrays) -> Arrays:
    """A measure needs a linear model's output itself, which the engine never makes whole."""
    linear = [name for name in LINEAR_INPUTS if name in arrays]
    if not linear:
        return arrays
    for name in arrays.keys() & {"logits", "probabilities"}:
        raise InvalidArgument(f"`{name}` and `{linear[0]}` exclude each other: give one of them", linear[0])
    for name in LINEAR_INPUTS[:2]:
        if name not in arrays:
            raise InvalidArgument(f"a linear model needs `{name}`", name)
    features, coefficients, intercept = (arrays.get(name, np.zeros(())) for name in LINEAR_INPUTS)
    if features.ndim != 2 or coefficients.ndim not in (1, 2) or features.shape[1] != coefficients.shape[-1]:
        raise InvalidArgument(
            f"features has shape {features.shape} and coefficients {coefficients.shape}, "
            "but a measure needs (N, D), and (D,) or (C, D)",
            "coefficients",
        )
    if intercept.shape not in ((), (1,), coefficients.shape[:-1]):
        wanted = f"{coefficients.shape[:-1]} or a single number"
        raise InvalidArgument(f"intercept has shape {intercept.shape}, but needs {wanted}", "intercept")
    dtype = np.float32 if features.dtype.kind != "i" and features.dtype.itemsize <= 4 else np.float64
    with np.errstate(all="ignore"):
        logits = features.astype(dtype, copy=False) @ coefficients.astype(dtype, copy=False).T + intercept
    return {name: array for name, array in arrays.items() if name not in linear} | {"logits": logits}


def _only(values: dict[str, Any], names: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names}


def _unknown(definition: Definition, name: str) -> InvalidArgument:
    if any(name in loss.meaning for loss in definition.losses):
        advice = "an option belongs in the run's `losses`"
    else:
        advice = f"they take {listed(['id', 'by', *definition.inputs])}"
    return InvalidArgument(f"the rows of this run have no field {quoted(name)}; {advice}", name[:100])
