"""The arrays of a reply: each one's name, shape and type, and how blocks combine into it."""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lossd.errors import InvalidArgument
from lossd.result import DERIVATIVES, KEPT
from lossd.tensors import BFLOAT16
from lossd_service.losses import Form, Loss

from .fields import LINEAR_INPUTS, listed, quoted
from .layout import Layout, Shape

FLOAT64, FLOAT32 = np.dtype(np.float64), np.dtype(np.float32)
NARROW_FLOATS = (FLOAT32, np.dtype(np.float16), BFLOAT16)


class Combine(enum.Enum):
    PLACE = "each block's kernel writes its own part"
    KEEP = "blocks add their terms over the axes that are not kept"
    MODEL = "a linear model works it out from its output's gradient"


class Output(NamedTuple):
    shape: Shape
    dtype: np.dtype
    combine: Combine
    input: str = ""  # the input of which it is a derivative


def kept_axes(layout: Layout, options: Mapping[str, Any]) -> tuple[int, ...] | None:
    if (given := options["keep_axes"]) is None:
        return None
    rank = len(layout.terms)
    for axis in given:
        if not -rank <= axis < rank:
            raise InvalidArgument(
                f"keep_axes names {axis}, but the terms have shape {layout.terms}", "keep_axes"
            )
    if len(axes := {axis % rank for axis in given}) < len(given):
        raise InvalidArgument("keep_axes names an axis twice", "keep_axes")
    return tuple(sorted(axes))


def term_outputs(
    layout: Layout, options: Mapping[str, Any], kept: tuple[int, ...] | None, compute: np.dtype
) -> dict[str, Output]:
    outputs = {}
    if kept is not None:
        outputs = dict.fromkeys(KEPT, Output(tuple(layout.terms[it] for it in kept), FLOAT64, Combine.KEEP))
    if options["reduction"] == "none":
        outputs["terms"] = Output(layout.terms, compute, Combine.PLACE)
    return outputs


def derivatives(
    loss: Loss,
    form: Form,
    options: Mapping[str, Any],
    shapes: Mapping[str, Shape],
    dtypes: Mapping[str, np.dtype],
    compute: np.dtype,
) -> dict[str, Output]:
    """Those that a gradient call asks for. A narrow float's come back in its own type."""
    linear = "features" in shapes
    usual = offered = [name for name in form.outputs if name in shapes]
    if linear:
        usual = [name for name in LINEAR_INPUTS[1:] if name in shapes]
        offered = [*usual, *["features"] * ("features.values" not in shapes), *offered[1:]]
    if options["hessian"] and (linear or not loss.has_hessian(form)):
        what = "a call with `features`" if linear else loss.name
        raise InvalidArgument(f"`hessian` is not offered for {what}", "hessian")
    outputs = {}
    for name in usual if options["wrt"] is None else options["wrt"]:
        if name not in offered:
            message = f"wrt names {quoted(name)}, but there are gradients for {listed(offered)}"
            raise InvalidArgument(message, "wrt")
        stays_narrow = compute == FLOAT32 and not options["dtype"] and dtypes[name] in NARROW_FLOATS
        combine = Combine.PLACE if name in form.inputs else Combine.MODEL
        for kind in DERIVATIVES[: 1 + options["hessian"]]:
            outputs[f"{kind}.{name}"] = Output(
                shapes[name], dtypes[name] if stays_narrow else compute, combine, name
            )
    return outputs
