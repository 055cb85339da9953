"""Results and errors as JSON."""

import math
from typing import Any

import numpy as np
import orjson

from lossd.errors import LossdError, ResourceExhausted
from lossd.result import Result

_NUMPY = orjson.OPT_SERIALIZE_NUMPY
_PIECE = 1 << 14  # numbers written in one go, during which no other thread runs
_MOST_EMPTY_LISTS = 1 << 22


def encode_result(result: Result) -> bytes:
    reply: dict[str, Any] = {"value": result.value, "sum": result.sum, "count": result.count}
    is_plain = math.isfinite(result.value + result.sum)
    if result.penalty is not None:
        reply["penalty"] = result.penalty
    for output, array in result.outputs.items():
        kind, _, name = output.partition(".")
        if name:
            reply.setdefault(kind, {})[name] = array
        else:
            reply[kind] = array
        is_plain = is_plain and 1 < array.size <= _PIECE and array.itemsize >= 4
    if is_plain:
        text = orjson.dumps(reply, option=_NUMPY)
        if text.find(b"u", text.find(b"[")) < 0:  # no null, which orjson writes for what is not finite
            return text
    return orjson.dumps(_written_out(reply), option=_NUMPY)


def _written_out(part: Any) -> Any:
    if type(part) is dict:
        return {name: _written_out(it) for name, it in part.items()}
    return orjson.Fragment(encode_array(part)) if type(part) is np.ndarray else _spell(part)


def encode_error(error: LossdError) -> bytes:
    return orjson.dumps({"error": error.describe()})


def encode_array(array: np.ndarray) -> bytes:
    """Nested lists, with each infinity as a string."""
    if not array.ndim:
        return orjson.dumps(_spell(float(array)))
    if not array.size:
        if math.prod(array.shape[: array.shape.index(0)]) > _MOST_EMPTY_LISTS:
            raise ResourceExhausted(f"an empty array of shape {array.shape} is too long to write as JSON")
        return orjson.dumps(array.tolist())
    if array.size > _PIECE:
        rows = _PIECE // array[0].size
        if not rows:
            return b"[%b]" % b",".join(map(encode_array, array))
        return b"[%b]" % b",".join(
            encode_array(array[i : i + rows])[1:-1] for i in range(0, len(array), rows)
        )
    if array.itemsize < 4:
        array = array.astype(np.float32)
    text = orjson.dumps(array, option=_NUMPY)
    if b"n" not in text:
        return text
    words = (orjson.dumps(_spell(number)) for number in array[~np.isfinite(array)].tolist())
    return text.replace(b"null", b"%b") % tuple(words)


def _spell(number: float) -> float | str:
    return {math.inf: "Infinity", -math.inf: "-Infinity"}.get(number, number)
