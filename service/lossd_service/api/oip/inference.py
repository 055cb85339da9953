"""An inference request as a call, and a result as its outputs, on either transport."""

import math
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from lossd.errors import InvalidArgument
from lossd.messages import WireCall
from lossd.result import ARRAYS, KEPT, Result
from lossd.tensors import checked_shape
from lossd_service.api.calls import LIST_OPTIONS
from lossd_service.api.gateway import field_names
from lossd_service.api.oip.models import DATATYPES, TOTALS, find_model

MAX_TENSORS = 64  # inputs, or outputs
MAX_NAME_LENGTH = 256

# What other servers' clients send by themselves.
_NOT_OPTIONS = {"binary_data_output", "content_type", "headers", "priority"}
_NOT_OPTIONS |= {"sequence_id", "sequence_start", "sequence_end"}


class Inference(NamedTuple):
    """All of a request but its tensors."""

    loss: str
    gradient: bool
    options: dict[str, Any]
    outputs: tuple[str, ...]
    timeout: float  # in seconds; 0 for none

    def call(self, tensors: dict[str, Any]) -> WireCall:
        return WireCall(self.loss, self.gradient, tensors, self.options, False)

    def outputs_of(self, result: Result) -> dict[str, np.ndarray]:
        """Those that are named, or else all that the result has."""
        arrays = result.outputs
        names = self.outputs or (*TOTALS, *(() if result.penalty is None else ("penalty",)), *arrays)
        return {
            name: arrays[name] if name in arrays else np.array([getattr(result, name) or 0.0])
            for name in names
        }


def plan_inference(
    loss: str, version: str, parameters: Mapping[str, Any], outputs: Iterable[str]
) -> Inference:
    """The outputs that are named add to what the parameters ask for."""
    outputs = tuple(outputs)
    wrt, hessian = _derivatives(loss, version, outputs)
    options = {
        name: value
        for name, value in parameters.items()
        if name not in _NOT_OPTIONS and value is not None and not name.startswith("triton_")
    }
    for name, value in options.items():
        if name in LIST_OPTIONS:
            options[name] = ",".join(map(str, value)) if type(value) is list else str(value)
        elif not isinstance(value, str | int | float):
            raise InvalidArgument(f"the parameter {name} must be a string, a number or a boolean", name)
    timeout = _seconds(options.pop("timeout", 0))
    if wrt:
        options["wrt"] = f"{wrt},{options['wrt']}" if "wrt" in options else wrt
    if hessian:
        options["hessian"] = True
    if "terms" in outputs:
        if options.get("reduction", "none") not in ("none", "sum"):
            reduction = str(options["reduction"])[:40]
            message = f"reduction is {reduction!r}, but the output `terms` means the reduction 'none'"
            raise InvalidArgument(message, "reduction")
        options["reduction"] = "none"
    if "keep_axes" not in options and (kept := [name for name in outputs if name in KEPT]):
        raise InvalidArgument(f"the output `{kept[0]}` needs the parameter keep_axes", "keep_axes")
    gradient = "wrt" in options or str(options.get("hessian")).lower() in ("true", "1")
    return Inference(loss, gradient, options, outputs, timeout)


def check_input(name: str, earlier: Collection[str], parameters: Iterable[str]) -> None:
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise InvalidArgument(f"an input needs a name of 1 to {MAX_NAME_LENGTH} characters")
    if name in earlier:
        raise InvalidArgument(f"{name} is given twice", name)
    refuse_other_extensions(name, parameters)


@lru_cache(maxsize=1024)
def checked_type(name: str, datatype: str, shape: tuple[int, ...]) -> tuple[np.dtype, tuple[int, ...]]:
    if datatype not in DATATYPES:
        message = f"{name} has the datatype {datatype[:40]!r}; use one of {', '.join(DATATYPES)}"
        raise InvalidArgument(message, name)
    return DATATYPES[datatype], checked_shape(shape, name)


def refuse_other_extensions(name: str, parameters: Iterable[str]) -> None:
    """Ignoring one would give the caller other data than it expects."""
    for parameter in parameters:
        if parameter == "classification" or parameter.startswith("shared_memory_"):
            message = f"{name[:80]} has the parameter {parameter[:40]}, of an extension that lossd lacks"
            raise InvalidArgument(message, name[:80])
        if parameter in field_names():
            raise InvalidArgument(f"{parameter} belongs in the request's own parameters", parameter)


def check_count(count: int, shape: tuple[int, ...], name: str) -> None:
    if count != math.prod(shape):
        raise InvalidArgument(
            f"{name} has {count} values, but the shape {shape} takes {math.prod(shape)}", name
        )


@lru_cache(maxsize=1024)
def _derivatives(loss: str, version: str, outputs: tuple[str, ...]) -> tuple[str, bool]:
    """The options `wrt` and `hessian` that these outputs need."""
    model = find_model(loss, version)
    inputs = [entry["name"] for entry in model["inputs"] if entry["differentiable"]]
    kinds = ("gradients", "hessians") if model["hessian"] else ("gradients",)
    offered = [*TOTALS, "penalty", *ARRAYS, *(f"{kind}.{name}" for kind in kinds for name in inputs)]
    for index, name in enumerate(outputs):
        if name not in offered:
            message = f"{loss} has no output {name[:80]!r}; it has {', '.join(offered)}"
            raise InvalidArgument(message, "outputs")
        if name in outputs[:index]:
            raise InvalidArgument(f"the output {name} is asked for twice", "outputs")
    wrt = ",".join(name.partition(".")[2] for name in outputs if "." in name)
    return wrt, any(name.startswith("hessians.") for name in outputs)


def _seconds(timeout: str | float) -> float:
    try:
        if 0 <= (microseconds := float(timeout)) < math.inf:
            return microseconds / 1e6
    except (ValueError, OverflowError):
        pass
    raise InvalidArgument("the parameter timeout must be a number of microseconds, or 0 for none", "timeout")
