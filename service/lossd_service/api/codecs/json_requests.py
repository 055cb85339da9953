"""JSON bodies to calls.

simdjson turns lists of plain numbers into arrays without making a Python object for each. Whatever that
quick way does not take (booleans, null, infinities, any fault) is read again the thorough way, which words
the errors.
"""

import json
from collections.abc import Callable
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import simdjson

from lossd.errors import InvalidArgument, LossdError, ResourceExhausted, place
from lossd.messages import MAX_CALLS, WireCall
from lossd.tensors import MAX_AXES, SPELLED_OUT, Buffer, Ref

T = TypeVar("T")
Fields = tuple[dict[str, Any], dict[str, Any]]  # tensors and options

_FLOAT64 = np.dtype(np.float64)
_NUMBER_TYPES = {int, float, bool, type(None)}
LIST_OPTIONS = ("wrt", "keep_axes")  # the lists that are no tensors
_Array, _Object = simdjson.Array, simdjson.Object
# A parser keeps its memory, up to 17 times the largest body. It raises if another thread is using it.
_SMALL, _small_parser = 64 << 10, simdjson.Parser()


def decode_fields(body: Buffer) -> Fields:
    """The tensors and the options of a flat JSON object."""
    return _decode(bytes(body), _quick_fields, _thorough_fields)


def decode_batch(body: Buffer) -> list[WireCall | LossdError]:
    return [_call_of(fields) for fields in _decode(bytes(body), _quick_batch, _thorough_batch)]


def _decode(text: bytes, quick: Callable[[Any], tuple[T, int]], thorough: Callable[[Any], T]) -> T:
    try:
        decoded, lists = quick((_small_parser if len(text) <= _SMALL else simdjson.Parser()).parse(text))
        # Row lengths alone miss a list that stands in a number's place. Counting brackets finds it.
        if lists == len(text) - len(text.replace(b"[", b"")):
            return decoded
    except (ValueError, TypeError, RuntimeError, LookupError, InvalidArgument):
        pass
    return thorough(_parse(text))


def _quick_fields(document: Any) -> tuple[Fields, int]:
    """Also counts the lists that it accounts for."""
    if type(document) is not _Object or (fields := len(document)) > 64:
        raise TypeError
    tensors: dict[str, Any] = {}
    options: dict[str, Any] = {}
    lists = 0
    for name in document:
        value: Any = document[name]
        if type(value) is _Array:
            lists += 1
            if name in LIST_OPTIONS:
                options[name] = _list_option(name, value.as_list())
                continue
            shape = [len(value)]
            rows: Any = value
            first: Any = value
            while shape[-1] and type(first := first[0]) is _Array:
                if len(shape) > 1:
                    rows = list(chain.from_iterable(rows))
                if len(set(map(len, rows))) > 1 or len(shape) == MAX_AXES:
                    raise ValueError
                lists += len(rows)
                shape.append(len(first))
            tensors[name] = np.ndarray(shape, _FLOAT64, value.as_buffer(of_type="d"))
        elif type(value) is _Object:
            if len(value) != 1 or type(value["ref"]) is not str:
                raise TypeError
            tensors[name] = Ref(value["ref"])
        elif value in SPELLED_OUT:
            options[name] = SPELLED_OUT[value]
        else:
            options[name] = value
    if len(tensors) + len(options) != fields:
        raise ValueError
    return (tensors, options), lists


def _quick_batch(document: Any) -> tuple[list[Fields | LossdError], int]:
    if type(document) is not _Object or len(document) != 1 or type(calls := document["calls"]) is not _Array:
        raise TypeError
    _check_length(calls)
    decoded = [_quick_fields(call) for call in calls]
    return [fields for fields, _ in decoded], 1 + sum(lists for _, lists in decoded)


def _parse(text: bytes) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_Pairs)
    except RecursionError:
        raise InvalidArgument(
            f"the body is nested too deeply; a tensor has at most {MAX_AXES} axes"
        ) from None
    except ValueError as error:
        if not text.strip():
            raise InvalidArgument("the body is empty, but must be a JSON object") from None
        hint = "; for safetensors, send Content-Type: application/x-safetensors" if b"\0" in text[:8] else ""
        raise InvalidArgument(f"the body is not valid JSON ({error}){hint}") from None


class _Pairs(tuple[tuple[str, Any], ...]):
    """A JSON object as it was written, since a dict would hide a name that is given twice."""


def _fields_of(document: Any, what: str) -> dict[str, Any]:
    if not isinstance(document, _Pairs):
        raise InvalidArgument(f"{what} must be a JSON object")
    fields = {}
    for name, value in document:
        name = _text(name)
        if name in fields:
            raise InvalidArgument(f"{name[:80]} is given twice", name[:80])
        fields[name] = value
    return fields


def _text(string: str) -> str:
    """JSON can spell half a surrogate pair, which no reply could quote."""
    return string.encode(errors="replace").decode()


def _list_option(name: str, items: list[Any]) -> list[Any]:
    kind, what = (str, "input names") if name == "wrt" else (int, "whole numbers")
    if not all(type(item) is kind for item in items):
        raise InvalidArgument(f"{name} must be a list of {what}", name)
    return [_text(item) for item in items] if kind is str else items


def _thorough_fields(document: Any) -> Fields:
    tensors: dict[str, Any] = {}
    options: dict[str, Any] = {}
    for name, value in _fields_of(document, "a call").items():
        match value:
            case _Pairs([("ref", str(ref))]):
                tensors[name] = Ref(_text(ref))
            case _Pairs():
                message = f'{name[:80]} is an object, but the only one allowed is {{"ref": "sha256:…"}}'
                raise InvalidArgument(message, name[:80])
            case list() if name in LIST_OPTIONS:
                options[name] = _list_option(name, value)
            case list():
                tensors[name] = array_of(value, name[:80])
            case str():
                options[name] = SPELLED_OUT.get(value, _text(value))
            case _:
                options[name] = value
    return tensors, options


def array_of(nested: list[Any], name: str) -> np.ndarray:
    shape, items = [len(nested)], nested

    def at(index: int) -> str:
        return place(name, np.unravel_index(index, shape))

    while items and type(items[0]) is list:
        if len(shape) == MAX_AXES:
            raise InvalidArgument(f"{name} has more than {MAX_AXES} axes, the most that are allowed", name)
        length = len(items[0])
        for index, row in enumerate(items):
            if type(row) is not list or len(row) != length:
                found = f"has length {len(row)}" if type(row) is list else "is not a list"
                raise InvalidArgument(f"{at(index)} {found}, but {at(0)} has length {length}", name)
        shape.append(length)
        items = list(chain.from_iterable(items))

    if not set(map(type, items)) <= _NUMBER_TYPES:
        items = [SPELLED_OUT.get(item, item) if type(item) is str else item for item in items]
        for index, item in enumerate(items):
            if type(item) not in _NUMBER_TYPES:
                kind = {"list": "a list", "str": "a string"}.get(type(item).__name__, "an object")
                raise InvalidArgument(f"{at(index)} is {kind}, but must be a number", name)
    try:
        return np.array(items, _FLOAT64).reshape(shape)
    except OverflowError:
        raise InvalidArgument(f"{name} holds a whole number that is too large for float64", name) from None


def _thorough_batch(document: Any) -> list[Fields | LossdError]:
    fields = _fields_of(document, "the body")
    calls = fields.pop("calls", None)
    if fields or not isinstance(calls, list):
        field = next(iter(fields), "calls")[:80]
        raise InvalidArgument(
            f'{field}: a batch is {{"calls": [{{"loss": "mse", …}}, …]}} and no more', field
        )
    _check_length(calls)
    decoded: list[Fields | LossdError] = []
    for call in calls:
        try:
            decoded.append(_thorough_fields(call))
        except LossdError as error:
            decoded.append(error.with_traceback(None))
    return decoded


def _check_length(calls: Any) -> None:
    if len(calls) > MAX_CALLS:
        raise ResourceExhausted(f"too many calls in a batch: the limit is {MAX_CALLS:,}", "calls")


def _call_of(fields: Fields | LossdError) -> WireCall | LossdError:
    if isinstance(fields, LossdError):
        return fields
    tensors, options = fields
    loss, gradient = options.pop("loss", None), options.pop("gradient", None)
    if type(loss) is not str:
        return InvalidArgument('each call of a batch needs the name of its loss, as in "loss": "mse"', "loss")
    if gradient is not None and gradient not in (True, False):
        return InvalidArgument("gradient must be true or false", "gradient")
    return WireCall(loss, bool(gradient), tensors, options, False)
