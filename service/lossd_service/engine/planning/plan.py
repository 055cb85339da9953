"""Everything about a call that follows from its names, types, shapes and options."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lossd.errors import InvalidArgument
from lossd.tensors import BFLOAT16, MAX_AXES
from lossd_service.losses import Axes, Form, Loss
from lossd_service.losses.inputs import SHARED

from ..kernels.formula import Formula
from . import fields
from .fields import LINEAR_INPUTS, WEIGHT, listed, quoted
from .layout import Layout, Shape, alike, lay_out

FLOAT64, FLOAT32 = np.dtype(np.float64), np.dtype(np.float32)
NARROW_FLOATS = (FLOAT32, np.dtype(np.float16), BFLOAT16)

Signature = tuple[tuple[str, np.dtype, Shape], ...]


class Derivative(NamedTuple):
    kind: str  # gradients or hessians
    input: str
    shape: Shape
    dtype: np.dtype


@dataclass(slots=True, eq=False)
class Plan:
    loss: Loss
    form: Form
    formula: Formula
    options: dict[str, Any]
    numbers: dict[str, float]  # the options that the kernel takes at run time
    layout: Layout
    shapes: dict[str, Shape]  # with a linear model, also that of its output
    dtypes: dict[str, np.dtype]
    compute: np.dtype
    derivatives: dict[str, Derivative]  # by the name of the kernel's argument, such as gradients.logits
    linear: bool
    penalised: bool
    shared: tuple[str, ...]
    labels: str | None
    ignored: str | None  # the input that is compared with `ignore_index`
    fixed_count: float | None  # the mean's denominator, where no value can change it

    @property
    def elements(self) -> int:
        return self.layout.rows * self.layout.inner * self.layout.width

    @property
    def scratch(self) -> int:
        """The numbers that the loss says it holds meanwhile."""
        return self.loss.traits.scratch(self.shapes) if self.loss.traits.scratch else 0

    @property
    def reply_size(self) -> int:
        terms = math.prod(self.layout.terms) * self.compute.itemsize * (self.options["reduction"] == "none")
        return terms + sum(math.prod(it.shape) * it.dtype.itemsize for it in self.derivatives.values())

    def shared_shape(self, name: str) -> Shape:
        """A shared input's shape in the kernel."""
        return (self.layout.classes,) * (2 if self.form.inputs[name].axes is Axes.CLASS_PAIRS else 1)

    def factor(self, count: float) -> float:
        """What the weighted sum is multiplied by."""
        if self.options["reduction"] != "mean":
            return self.options["scale"]
        return self.options["scale"] / count if count else 0.0


def make_plan(name: str, gradient: bool, signature: Signature, given: tuple[tuple[str, Any], ...]) -> Plan:
    loss = fields.find_loss(name)
    shapes = {name: shape for name, _, shape in signature}
    dtypes = {name: dtype for name, dtype, _ in signature}
    for stray in (shapes.keys() - fields.input_names(loss)) | (dict(given).keys() - fields.options_of(loss)):
        raise InvalidArgument(f"{loss.name} does not take {quoted(stray)} in this place", stray)
    chosen = {name: value for name, value in given if value is not None}
    if gradient and loss.traits.no_gradient:
        raise InvalidArgument(f"{loss.name} has no gradient: {loss.traits.no_gradient}", "loss")
    forms = fields.candidate_forms(loss, shapes)
    linear = forms[0].first not in shapes
    options = fields.check_options(loss, chosen, {*shapes, forms[0].first})
    for name, shape in shapes.items():
        if len(shape) > MAX_AXES:
            raise InvalidArgument(f"{name} has {len(shape)} axes, but at most {MAX_AXES} are allowed", name)

    axis = _axis(options, chosen, shapes[forms[0].first] if not linear else None)
    if linear:
        shapes[forms[0].first] = _output_shape(shapes)
    form, layout = _choose_form(forms, shapes, axis, linear)
    deciders = ["features"] if linear else form.outputs or [form.first]
    narrow = all(dtypes[name] in NARROW_FLOATS for name in deciders)
    compute = np.dtype(options["dtype"] or (FLOAT32 if narrow else FLOAT64))

    derivatives = {}
    for name in _wanted(loss, form, options, shapes, linear) if gradient else ():
        own = narrow and not options["dtype"] and dtypes[name] in NARROW_FLOATS
        for kind in ("gradients", "hessians")[: 1 + options["hessian"]]:
            derivatives[f"{kind}.{name}"] = Derivative(
                kind, name, shapes[name], dtypes[name] if own else compute
            )

    used = {name: loss.options[name] for name in form.parameters if name in loss.options}
    active = {
        name: options[name] for name, it in used.items() if not (it.neutral and options[name] == it.default)
    }
    numbers = {
        name: value for name, value in active.items() if used[name].type is float and value is not None
    }
    constants = tuple((name, value) for name, value in active.items() if name not in numbers)
    labels = next((name for name, it in form.inputs.items() if it.axes is Axes.LABEL), None)
    ignored = labels or _ignored(loss, form, options)
    for name, it in used.items():
        if it.is_class and layout.rows and options[name] >= layout.classes:
            raise InvalidArgument(f"{name} is {options[name]}, but {describe_classes(layout.classes)}", name)
    terms = float(layout.rows * layout.inner)
    counts = {"full": terms, "batch_size": float(layout.examples if terms else 0)}
    return Plan(
        loss,
        form,
        Formula(loss.name, loss.forms.index(form), constants, compute.name, layout.transposed),
        options,
        numbers,
        layout,
        shapes,
        dtypes,
        compute,
        derivatives,
        linear,
        penalised=linear and ("l1" in chosen or "l2" in chosen),
        shared=tuple(name for name, it in form.inputs.items() if it.axes in SHARED and name in shapes),
        labels=labels,
        ignored=ignored,
        fixed_count=counts.get(
            options.get("normalization", ""), None if ignored or WEIGHT in shapes else terms
        ),
    )


def describe_classes(classes: int) -> str:
    return f"there are {classes} classes (0 to {classes - 1})"


def _ignored(loss: Loss, form: Form, options: Mapping[str, Any]) -> str | None:
    """For a form without labels, the input that is compared with `ignore_index`."""
    if "ignore_index" not in options:
        return None
    changed = options["ignore_index"] != loss.options["ignore_index"].default
    if form.axes is Axes.TERM and "target" in form.inputs and (changed or len(loss.forms) == 1):
        return "target"
    if changed:
        raise InvalidArgument(
            f"`ignore_index` applies to labels, but target is shaped like {form.first}; use `sample_weight`",
            "ignore_index",
        )
    return None


def _axis(options: Mapping[str, Any], chosen: Mapping[str, Any], shape: Shape | None) -> int | None:
    axis = options.get("axis")
    if "axis" in chosen:
        return axis
    if shape is None or len(shape) == 1:  # a linear model's output, or a single row
        return -1
    return None if axis == -1 else axis


def _output_shape(shapes: Mapping[str, Shape]) -> Shape:
    features, coefficients, intercept = (
        shapes["features"],
        shapes["coefficients"],
        shapes.get("intercept", ()),
    )
    if len(coefficients) not in (1, 2) or not math.prod(coefficients):
        raise InvalidArgument(
            f"coefficients has shape {coefficients}, but needs (D,) or (C, D)", "coefficients"
        )
    if features != (0,) and features[-1:] != coefficients[-1:]:
        raise InvalidArgument(
            f"coefficients has shape {coefficients}, but needs (D,) or (C, D), "
            f"where features of shape {features} is (…, D)",
            "coefficients",
        )
    if not (alike(intercept, ()) or alike(intercept, coefficients[:-1])):
        raise InvalidArgument(
            f"intercept has shape {intercept}, but needs {coefficients[:-1]} or a single number", "intercept"
        )
    return (*(features if features == (0,) else features[:-1]), *coefficients[:-1])


def _choose_form(
    forms: list[Form], shapes: dict[str, Shape], axis: int | None, linear: bool
) -> tuple[Form, Layout]:
    """The first form that the shapes fit; failing that, the error of the one they come closest to."""
    errors = []
    for form in forms:
        own = {name: shapes[name] for name in (*form.inputs, WEIGHT) if name in shapes}
        try:
            layout = lay_out(form, own, axis, math.prod(shapes["features"][:-1]) if linear else None)
            if linear:
                _check_linear(form, layout, shapes, axis)
            return form, layout
        except InvalidArgument as error:
            errors.append(error)
    closest = next(
        (error for error in errors if error.field == WEIGHT or "axis=" in error.message), errors[0]
    )
    if linear and closest.field in (forms[0].first, "target"):
        origin = f" ({forms[0].first} is features · coefficientsᵀ)"
        raise InvalidArgument(
            closest.message + origin, "target" if closest.field == "target" else "coefficients"
        )
    raise closest


def _check_linear(form: Form, layout: Layout, shapes: Mapping[str, Shape], axis: int | None) -> None:
    if form.axes in (Axes.CLASSES, Axes.VECTOR) and len(shapes["coefficients"]) == 1:
        raise InvalidArgument("coefficients needs the shape (C, D), a row for each class", "coefficients")
    if form.axes is Axes.CLASSES and axis not in (-1, len(shapes[form.first]) - 1):
        raise InvalidArgument(f"axis is {axis}, but with `features` the classes are the last axis", "axis")
    if layout.rows and math.prod(shapes["features"][:-1]) % layout.rows:
        raise InvalidArgument("features needs a batch axis", "features")


def _wanted(
    loss: Loss, form: Form, options: Mapping[str, Any], shapes: Mapping[str, Shape], linear: bool
) -> list[str]:
    """The inputs whose derivatives are asked for."""
    usual = offered = list(form.outputs)
    if linear:
        usual = [name for name in LINEAR_INPUTS[1:] if name in shapes]
        offered = [*usual, "features", *form.outputs[1:]]
    if options["hessian"] and (linear or not loss.has_hessian(form)):
        what = "a call with `features`" if linear else loss.name
        raise InvalidArgument(f"`hessian` is not offered for {what}", "hessian")
    wanted = usual if options["wrt"] is None else list(dict.fromkeys(name.strip() for name in options["wrt"]))
    for name in wanted:
        if name and name not in offered:
            raise InvalidArgument(
                f"wrt names {quoted(name)}, but there are gradients for {listed(offered)}", "wrt"
            )
    return [name for name in wanted if name]
