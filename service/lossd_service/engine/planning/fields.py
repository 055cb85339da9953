"""A call's names and options: which loss, which inputs, and the options checked by pydantic."""

import difflib
import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from lossd.errors import InvalidArgument, NotFound
from lossd_service.losses import LOSSES, Form, Loss
from lossd_service.losses.aliases import FIELD_ALIASES, LOSS_ALIASES, plain
from lossd_service.losses.options import Option, flag, number
from lossd_service.losses.registry import MODEL_OUTPUTS

WEIGHT = "sample_weight"
LINEAR_INPUTS = ("features", "coefficients", "intercept")

_Names = Annotated[
    list[str], pydantic.BeforeValidator(lambda names: names.split(",") if isinstance(names, str) else names)
]
_COMMON = {
    "scale": number(1.0, "Multiplies the value, the terms, the penalty and the derivatives."),
    "dtype": Option(Literal["float64", "float32"], None, "The type to compute in and to return arrays in."),
}
_GRADIENT = {"wrt": Option(_Names, None, "Which gradients to return; by default the model's outputs.")}
_HESSIAN = flag("Also return the diagonal of the second derivative.")
_PENALTIES = {
    "l1": number(0.0, "Adds l1·Σ|w| over `coefficients`.", needs="features", ge=0),
    "l2": number(0.0, "Adds l2·½Σw² over `coefficients`.", needs="features", ge=0),
}


def quoted(text: object) -> str:
    """A caller's text, short and with no control characters."""
    return repr(str(text)[:60])


def listed(names: Iterable[str], last: str = "and") -> str:
    *rest, final = (f"`{name}`" for name in names)
    return f"{', '.join(rest)} {last} {final}" if rest else final


def find_loss(name: str) -> Loss:
    if found := LOSSES.get(name):
        return found
    aliases = {plain(ours): f"`{ours}`" for ours in LOSSES} | LOSS_ALIASES
    if alias := aliases.get(plain(name[:100])):
        advice = f"here it is {alias}"
    elif near := difflib.get_close_matches(name[:100].lower(), LOSSES, cutoff=0.5):
        advice = f"did you mean {listed(near, 'or')}?"
    else:
        advice = "GET /v1/losses or `lossd losses` lists them"
    raise NotFound(f"there is no loss named {quoted(name)}; {advice}", "loss")


@functools.cache
def input_names(loss: Loss) -> tuple[str, ...]:
    own = dict.fromkeys(name for form in loss.forms for name in form.inputs)
    return (*own, WEIGHT, *(LINEAR_INPUTS if loss.linear_forms() else ()))


@functools.cache
def options_of(loss: Loss) -> dict[str, Option]:
    found = loss.options | _COMMON | _GRADIENT | {"hessian": _HESSIAN}
    return found | _PENALTIES if loss.linear_forms() else found


@functools.cache
def options_model(loss: Loss) -> type[pydantic.BaseModel]:
    fields: dict[str, Any] = {}
    for name, option in options_of(loss).items():
        bounds: dict[str, Any] = {
            **option.bounds,
            **({"allow_inf_nan": False} if option.type is float else {}),
        }
        kind: Any = Annotated[option.type, pydantic.Field(**bounds)] if bounds else option.type
        fields[name] = (
            kind | None if option.default is None else kind,
            pydantic.Field(option.default, description=option.description),
        )
    title = loss.name.title().replace("_", "")
    return pydantic.create_model(f"{title}Options", __config__=pydantic.ConfigDict(extra="forbid"), **fields)


def check_names(loss: Loss, names: Iterable[str]) -> None:
    known = [*input_names(loss), *options_of(loss)]
    for name in names:
        if name in known:
            continue
        if name in loss.traits.hints:
            advice = loss.traits.hints[name]
        elif name in (*LINEAR_INPUTS, *_PENALTIES):
            advice = "it has no linear form"
        elif name in MODEL_OUTPUTS:
            advice = f"it takes {listed(dict.fromkeys(form.first for form in loss.forms), 'or')}"
        elif ours := [alias for alias in FIELD_ALIASES.get(name, ()) if alias in known]:
            advice = f"use {listed(ours, 'or')}"
        elif near := difflib.get_close_matches(name[:100].lower(), known, 1):
            advice = f"did you mean `{near[0]}`?"
        else:
            advice = f"it takes {listed(known)}"
        raise InvalidArgument(f"{loss.name} has no field {quoted(name)}; {advice}", name[:100])


def check_options(loss: Loss, given: Mapping[str, Any], inputs: Collection[str]) -> dict[str, Any]:
    """Every option's value, with the defaults filled in."""
    try:
        values = dict(options_model(loss).model_validate(given))
    except pydantic.ValidationError as invalid:
        first = invalid.errors()[0]
        name = str(first["loc"][0])
        if first["type"] == "missing":
            message = f"{loss.name} needs `{name}`{_choices(options_of(loss)[name])}"
        else:
            message = f"{name} is {quoted(first['input'])}, but {first['msg'].replace('Input', 'it', 1)}"
        raise InvalidArgument(message, name) from None
    for name in given:
        option = options_of(loss)[name]
        if option.needs and option.needs not in inputs and values[name] != option.default:
            raise InvalidArgument(f"`{name}` applies only to a call with `{option.needs}`", name)
        if option.gap and option.gap[0] < values[name] < option.gap[1]:
            low, high = option.gap
            raise InvalidArgument(
                f"{name} is {values[name]}, but must not lie between {low} and {high}", name
            )
    return values


def _choices(option: Option) -> str:
    choices = getattr(option.type, "__args__", ())
    return f": {listed(choices, 'or')}. {option.description}" if choices else f". {option.description}"


def candidate_forms(loss: Loss, names: Collection[str]) -> list[Form]:
    """The forms that take these inputs. Shapes decide between them."""
    firsts = list(dict.fromkeys(form.first for form in loss.forms))
    linear = [name for name in LINEAR_INPUTS if name in names] if loss.linear_forms() else []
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


def input_value(name: str, value: Any) -> np.ndarray:
    """An input that may have come as a single number, or as its text."""
    if isinstance(value, np.ndarray):
        return value
    try:
        return np.array(float({"true": 1, "false": 0}.get(value, value)))
    except (TypeError, ValueError, OverflowError):
        raise InvalidArgument(f"{name} is {quoted(value)}, but needs numbers or a ref", name) from None


def option_value(name: str, value: Any) -> Any:
    """An option as something hashable, since plans are looked up by it."""
    if isinstance(value, np.ndarray) and value.size == 1 and not value.ndim:
        return value.item()
    if name == "wrt" and isinstance(value, list | tuple) and all(isinstance(it, str) for it in value):
        return tuple(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise InvalidArgument(f"{name} takes {'a list of names' if name == 'wrt' else 'a single value'}", name)
