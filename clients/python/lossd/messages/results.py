"""Results and errors to and from `LossResponse`, `GradientResponse`, `BatchResponse` and `StreamResponse`.

The first two are an `Outcome` that is a result, and a batch's reply is a `StreamResponse` without an id.
"""

import struct
from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np

from lossd.errors import LossdError
from lossd.messages import wire
from lossd.messages.calls import MAX_CALLS
from lossd.messages.errors import describe_error, read_error
from lossd.messages.tensor import Raw, head, read_map, read_tensor
from lossd.messages.wire import Span
from lossd.result import Result
from lossd.tensors import Buffer, coalesced, to_bytes
from lossd.v1 import lossd_pb2 as pb

_RESULTS, _RESULT = pb.StreamResponse.RESULTS_FIELD_NUMBER, pb.Outcome.RESULT_FIELD_NUMBER
# Each kind of output is the field of its name: a tensor, or a map of them by input.
_ARRAYS = {field.name: field for field in pb.Result.DESCRIPTOR.fields if field.message_type}
_NUMBERS = {name: field.number for name, field in _ARRAYS.items()}

# A result begins with value, sum, count and perhaps penalty: each a one-byte tag and a double.
_TAGS = b"\x09\x11\x19\x21"
_pack_numbers, _pack_penalty = struct.Struct("<BdBdBd").pack, struct.Struct("<Bd").pack
_unpack_numbers, _unpack_penalty = struct.Struct("<xdxdxd").unpack_from, struct.Struct("<28xd").unpack_from


def encode_result(result: Result, listed: bool = False) -> list[Buffer]:
    """The pieces of a reply, with its arrays as raw bytes or `listed`. Large pieces are views of them."""
    pieces: list[Buffer] = [b"", _pack_numbers(0x09, result.value, 0x11, result.sum, 0x19, result.count)]
    if result.penalty is not None:
        pieces.append(_pack_penalty(0x21, result.penalty))
    for output, array in result.outputs.items():
        kind, _, name = output.partition(".")
        elements = to_bytes(array.astype(np.float64) if listed else array)
        pieces += head(_NUMBERS[kind], name or None, array.dtype, array.shape, listed), elements
    pieces[0] = wire.prefix(_RESULT, sum(map(len, pieces)))
    return pieces


def _encode_error(error: LossdError) -> list[Buffer]:
    return [pb.Outcome(error=describe_error(error)).SerializeToString()]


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
    arrays: list[tuple[str, np.dtype, tuple[int, ...], int]]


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

    tensors = {}
    for kind, field in _ARRAYS.items():
        if field.message_type is pb.Tensor.DESCRIPTOR:
            spans, _ = wire.split(data, result, field.number, 1, f"{kind} in one result")
            if spans:
                tensors[kind] = read_tensor(data, spans[0], kind)
        else:
            tensors |= {f"{kind}.{name}": it for name, it in read_map(data, result, field.number)[0].items()}
    arrays = []
    for name, tensor in tensors.items():
        if not isinstance(tensor, Raw):
            raise wire.malformed(f"{name} was expected as raw bytes")
        arrays.append((name, tensor.dtype, tensor.shape, tensor.span[0] - span[0]))
        holes.append(tensor.span)
    return _Layout(start - span[0], has_penalty, arrays), sorted(holes)


_find_layout = wire.Layouts(_read_layout).find


def decode_outcome(data: Buffer, start: int = 0, end: int | None = None) -> Result | LossdError:
    """The reply to a call of raw tensors. Its arrays are copies, so they are aligned and writable."""
    layout = _find_layout(data, start, len(data) if end is None else end)
    if isinstance(layout, pb.Error):
        return read_error(layout)
    numbers, has_penalty, arrays = layout
    value, total, count = _unpack_numbers(data, start + numbers)
    result = Result(value, total, count)
    if has_penalty:
        (result.penalty,) = _unpack_penalty(data, start + numbers)
    for name, dtype, shape, offset in arrays:
        result.put(name, np.ndarray(shape, dtype, data, start + offset).copy())
    return result


def decode_outcomes(data: Buffer) -> tuple[list[Result | LossdError], int]:
    """The outcomes in a batch's reply, and its id."""
    spans, rest = wire.split(data, (0, len(data)), _RESULTS, MAX_CALLS, "results in a batch")
    outcomes = [decode_outcome(data, start, end) for start, end in spans]
    return outcomes, wire.parse(pb.StreamResponse, rest).id if rest else 0
