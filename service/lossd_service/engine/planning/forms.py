"""Which form of its loss a call takes: by the names of its inputs, then by their shapes and its options."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from lossd.errors import InvalidArgument
from lossd_service.losses import Axes, Form, Loss
from lossd_service.losses.options import ELEMENTWISE

from .fields import LINEAR_INPUTS, MODEL_INPUTS, SPARSE_INPUTS, WEIGHT, listed
from .layout import Layout, NearMiss, Shape, alike, lay_out


def candidate_forms(loss: Loss, names: Collection[str]) -> list[Form]:
    """The forms that take these inputs."""
    firsts = list(dict.fromkeys(form.first for form in loss.forms))
    declared = {name for form in loss.forms for name in form.inputs}
    linear = [name for name in MODEL_INPUTS if name in names and name not in declared]
    if linear == ["offset"]:
        raise InvalidArgument("`offset` applies only to a call with `features`", "offset")
    given = [name for name in firsts if name in names] + linear[:1]
    if len(given) > 1:
        raise InvalidArgument(f"{listed(given)} exclude each other: give one of them", given[1])
    if not given:
        raise InvalidArgument(f"{loss.name} needs {listed(firsts, 'or')}", firsts[0])
    forms = loss.linear_forms() if linear else [form for form in loss.forms if form.first == given[0]]
    for form in forms:
        needed = [*(LINEAR_INPUTS[:2] if linear else ()), *form.required[1:]]
        if missing := [name for name in needed if name not in names]:
            raise InvalidArgument(f"{loss.name} needs {listed(missing)}", missing[0])
    own = set(names) - {WEIGHT, *linear}
    if fitting := [form for form in forms if own <= form.inputs.keys()]:
        return fitting
    extra = min(own - forms[0].inputs.keys())
    raise InvalidArgument(f"`{extra}` does not go with `{given[0]}`", extra)


def sparse_shape(shapes: Mapping[str, Shape]) -> Shape:
    """That of the features that a CSR matrix stands for. They are as wide as the coefficients."""
    indptr, indices, values = SPARSE_INPUTS
    if "features" in shapes:
        raise InvalidArgument(f"`features` and `{indptr}` exclude each other: give one of them", "features")
    for name in SPARSE_INPUTS:
        if name not in shapes:
            raise InvalidArgument(
                f"sparse features need {listed(SPARSE_INPUTS)}, but `{name}` is missing", name
            )
        if len(shapes[name]) != 1 or (name == indptr and shapes[name] == (0,)):
            needs = "(N + 1,), an offset for each row and one for the end" if name == indptr else "one axis"
            raise InvalidArgument(f"{name} has shape {shapes[name]}, but needs {needs}", name)
    if shapes[indices] != shapes[values]:
        raise InvalidArgument(
            f"{indices} has shape {shapes[indices]}, but {values} has {shapes[values]}", indices
        )
    return shapes[indptr][0] - 1, *(shapes.get("coefficients") or (1,))[-1:]


def output_shape(shapes: Mapping[str, Shape], width: int | None, has_offset: bool) -> Shape:
    """That of a linear model."""
    features, coefficients, intercept = (
        shapes["features"],
        shapes["coefficients"],
        shapes.get("intercept", ()),
    )
    needs = f"coefficients has shape {coefficients}, but needs (D,) or (C, D)"
    if len(coefficients) not in (1, 2) or not math.prod(coefficients):
        raise InvalidArgument(needs, "coefficients")
    if features != (0,) and features[-1:] != coefficients[-1:]:
        raise InvalidArgument(f"{needs}, where features of shape {features} is (…, D)", "coefficients")
    if not (alike(intercept, ()) or alike(intercept, coefficients[:-1])):
        raise InvalidArgument(
            f"intercept has shape {intercept}, but needs {coefficients[:-1]} or a single number", "intercept"
        )
    if width not in (None, coefficients[-1]):
        raise InvalidArgument(f"{needs}, where D is the {width} columns of the features", "coefficients")
    output = (*(features if features == (0,) else features[:-1]), *coefficients[:-1])
    if has_offset and not alike(shapes["offset"], output) and not (0 in output and 0 in shapes["offset"]):
        raise InvalidArgument(
            f"offset has shape {shapes['offset']}, but needs the output's, {output}", "offset"
        )
    return output


def choose_form(
    loss: Loss,
    forms: list[Form],
    shapes: Mapping[str, Shape],
    options: Mapping[str, Any],
    given: Collection[str],
) -> tuple[Form, Layout]:
    """The first form that the shapes fit and in which every option given acts."""
    first, linear = forms[0].first, "features" in shapes
    axis = options.get("axis")
    if "axis" not in given:  # None makes the caller say, where that is in doubt
        axis = -1 if linear or len(shapes[first]) == 1 else None if axis == -1 else axis
    wanted = [
        it for it in given if it in loss.options and (it == "axis" or options[it] != loss.options[it].default)
    ]
    misfits, idle = [], None
    for form in forms:
        own = {name: shapes[name] for name in (*form.inputs, WEIGHT) if name in shapes}
        lacking = [name for name in wanted if name not in form.options]
        try:
            layout = lay_out(form, own, axis, math.prod(shapes["features"][:-1]) if linear else None)
            if linear:
                _check_linear(form, layout, shapes, axis)
        except InvalidArgument as error:
            misfits.append((not isinstance(error, NearMiss), bool(lacking), error))
            continue
        if not lacking:
            _check_elementwise(loss, form, shapes[first], wanted)
            return form, layout
        idle = idle or _idle(form, lacking[0], shapes)
    if idle and all(error.field != idle.field for *_, error in misfits):
        raise idle
    *_, closest = min(misfits, key=lambda it: it[:2])
    if linear and closest.field in (first, "target"):
        field = "target" if closest.field == "target" else "coefficients"
        raise closest.reworded(f"{closest.message} ({first} is features · coefficientsᵀ)", field)
    raise closest


def _idle(form: Form, option: str, shapes: Mapping[str, Shape]) -> InvalidArgument:
    inputs = " and ".join(f"{name} of shape {shapes[name]}" for name in form.required)
    if option == "ignore_index":
        return InvalidArgument(
            f"`ignore_index` applies to labels, not to {inputs}; use `sample_weight`", option
        )
    return InvalidArgument(f"`{option}` has no effect on {inputs}; leave it out", option)


def _check_elementwise(loss: Loss, form: Form, shape: Shape, wanted: Collection[str]) -> None:
    for name in form.options.difference(wanted):
        if loss.options.get(name) is ELEMENTWISE and math.prod(shape[1:]) > 1 and shape[0]:
            raise InvalidArgument(
                f"{form.first} and target both have shape {shape}: give `axis` if they hold rows of classes "
                f"(-1 for the last axis), or `{name}=true` if every element is an outcome of its own",
                "axis",
            )


def _check_linear(form: Form, layout: Layout, shapes: Mapping[str, Shape], axis: int | None) -> None:
    has_rows = form.axes is Axes.CLASSES or (form.axes is Axes.VECTOR and len(shapes["features"]) < 3)
    if has_rows and len(shapes["coefficients"]) == 1:
        raise InvalidArgument("coefficients needs the shape (C, D), a row for each class", "coefficients")
    if form.axes is Axes.CLASSES and axis not in (-1, len(shapes[form.first]) - 1):
        raise InvalidArgument(f"axis is {axis}, but with `features` the classes are the last axis", "axis")
    if layout.rows and math.prod(shapes["features"][:-1]) % layout.rows:
        raise InvalidArgument("features needs a batch axis", "features")
