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
    if result.penalty is not None:
        reply["penalty"] = result.penalty
    if not math.isfinite(sum(reply.values())):
        reply = {name: _spell(number) for name, number in reply.items()}
    if result.terms is not None:
        reply["terms"] = orjson.Fragment(encode_array(result.terms))
    if result.gradients:
        reply["gradients"] = {name: orjson.Fragment(encode_array(a)) for name, a in result.gradients.items()}
    if result.hessians:
        reply["hessians"] = {name: orjson.Fragment(encode_array(a)) for name, a in result.hessians.items()}
    return orjson.dumps(reply, option=_NUMPY)


def encode_error(error: LossdError) -> bytes:
    described = {"code": error.code, "message": error.message}
    if error.field is not None:
        described["field"] = error.field
    return orjson.dumps({"error": described})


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
    if b"n" not in text:  # orjson writes null for what is not finite
        return text
    words = (orjson.dumps(_spell(number)) for number in array[~np.isfinite(array)].tolist())
    return text.replace(b"null", b"%b") % tuple(words)


def _spell(number: float) -> float | str:
    return {math.inf: "Infinity", -math.inf: "-Infinity"}.get(number, number)
