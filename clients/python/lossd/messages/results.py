"""Results and errors to and from `LossResponse`, `GradientResponse`, `BatchResponse` and `StreamResponse`.

The first two are an `Outcome` that is a result, and a batch's reply is a `StreamResponse` without an id.
"""

import struct
from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np

from lossd.errors import LossdError, from_code
from lossd.messages import wire
from lossd.messages.calls import MAX_CALLS
from lossd.messages.tensor import Raw, head, read_map, read_tensor
from lossd.messages.wire import Span
from lossd.result import Result
from lossd.tensors import Buffer, coalesced, to_bytes
from lossd.v1 import lossd_pb2 as pb

_RESULTS, _RESULT = pb.StreamResponse.RESULTS_FIELD_NUMBER, pb.Outcome.RESULT_FIELD_NUMBER
_TERMS = pb.Result.TERMS_FIELD_NUMBER
_GRADIENTS, _HESSIANS = pb.Result.GRADIENTS_FIELD_NUMBER, pb.Result.HESSIANS_FIELD_NUMBER

# A result begins with value, sum, count and perhaps penalty: each a one-byte tag and a double.
_TAGS = b"\x09\x11\x19\x21"
_pack_numbers, _pack_penalty = struct.Struct("<BdBdBd").pack, struct.Struct("<Bd").pack
_unpack_numbers, _unpack_penalty = struct.Struct("<xdxdxd").unpack_from, struct.Struct("<28xd").unpack_from


def _tensor(field: int, name: str | None, array: np.ndarray, listed: bool) -> tuple[bytes, Buffer]:
    elements = to_bytes(array.astype(np.float64) if listed else array)
    return head(field, name, array.dtype, array.shape, listed), elements


def encode_result(result: Result, listed: bool = False) -> list[Buffer]:
    """The pieces of a reply, with its arrays as raw bytes or `listed`. Large pieces are views of them."""
    pieces: list[Buffer] = [b"", _pack_numbers(0x09, result.value, 0x11, result.sum, 0x19, result.count)]
    if result.penalty is not None:
        pieces.append(_pack_penalty(0x21, result.penalty))
    if result.terms is not None:
        pieces += _tensor(_TERMS, None, result.terms, listed)
    for name, array in result.gradients.items():
        pieces += _tensor(_GRADIENTS, name, array, listed)
    if result.hessians:
        for name, array in result.hessians.items():
            pieces += _tensor(_HESSIANS, name, array, listed)
    pieces[0] = wire.prefix(_RESULT, sum(map(len, pieces)))
    return pieces


def _encode_error(error: LossdError) -> list[Buffer]:
    described = pb.Error(code=error.code, message=error.message, field=error.field)
    return [pb.Outcome(error=described).SerializeToString()]


def encode_outcomes(
    outcomes: Sequence[Result | LossdError], listed: Sequence[bool] | None = None, id: int = 0
) -> list[Buffer]:
    """The pieces of a batch's reply; with an id, of a `StreamResponse`."""
    pieces: list[Buffer] = []
    for outcome, as_list in zip(outcomes, listed or repeat(False), strict=False):
        encoded = encode_result(outcome, as_list) if isinstance(outcome, Result) else _encode_error(outcome)
        pieces.append(wire.prefix(_RESULTS, sum(map(len, encoded))))
        pieces += encoded
    if id:
        pieces.append(pb.StreamResponse(id=id).SerializeToString())
    return coalesced(pieces)


class _Layout(NamedTuple):
    numbers: int  # the offset of the first tag
    has_penalty: bool
    arrays: list[tuple[int, str, np.dtype, tuple[int, ...], int]]


def _read_layout(data: Buffer, span: Span) -> tuple[_Layout | pb.Error, list[Span] | None]:
    found, rest = wire.split(data, span, _RESULT, 1, "results in one outcome")
    if not found:
        return wire.parse(pb.Outcome, rest).error, None
    start, end = result = found[0]
    tags = bytes(data[start : min(start + 36, end) : 9])
    if not tags.startswith(_TAGS[:3]):
        raise wire.malformed("a result must begin with its value, sum and count")
    has_penalty = tags == _TAGS
    holes = [(start + 9 * i + 1, start + 9 * i + 9) for i in range(3 + has_penalty)]

    terms, _ = wire.split(data, result, _TERMS, 1, "terms in one result")
    groups = {field: read_map(data, result, field)[0] for field in (_GRADIENTS, _HESSIANS)}
    groups[_TERMS] = {"terms": read_tensor(data, terms[0], "terms")} if terms else {}
    arrays = []
    for field, tensors in groups.items():
        for name, tensor in tensors.items():
            if not isinstance(tensor, Raw):
                raise wire.malformed(f"{name} was expected as raw bytes")
            arrays.append((field, name, tensor.dtype, tensor.shape, tensor.span[0] - span[0]))
            holes.append(tensor.span)
    return _Layout(start - span[0], has_penalty, arrays), sorted(holes)


_find_layout = wire.Layouts(_read_layout).find


def decode_outcome(data: Buffer, start: int = 0, end: int | None = None) -> Result | LossdError:
    """The reply to a call of raw tensors. Its arrays are copies, so they are aligned and writable."""
    layout = _find_layout(data, start, len(data) if end is None else end)
    if isinstance(layout, pb.Error):
        return from_code(layout.code, layout.message, layout.field or None)
    numbers, has_penalty, arrays = layout
    value, total, count = _unpack_numbers(data, start + numbers)
    result = Result(value, total, count, {}, {})
    if has_penalty:
        (result.penalty,) = _unpack_penalty(data, start + numbers)
    for field, name, dtype, shape, offset in arrays:
        array = np.ndarray(shape, dtype, data, start + offset).copy()
        if field == _GRADIENTS:
            result.gradients[name] = array
        elif field == _HESSIANS:
            result.hessians[name] = array
        else:
            result.terms = array
    return result


def decode_outcomes(data: Buffer) -> tuple[list[Result | LossdError], int]:
    """The outcomes in a batch's reply, and its id."""
    spans, rest = wire.split(data, (0, len(data)), _RESULTS, MAX_CALLS, "results in a batch")
    outcomes = [decode_outcome(data, start, end) for start, end in spans]
    return outcomes, wire.parse(pb.StreamResponse, rest).id if rest else 0
