"""Calls to and from `LossRequest`, `GradientRequest`, `BatchRequest` and `StreamRequest`.

The first two are a `Call` without its last field, and a batch is a `StreamRequest` with only its first.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from lossd.errors import InvalidArgument, LossdError
from lossd.messages import wire
from lossd.messages.tensor import Raw, head, read_map, ref_entry
from lossd.messages.wire import Span
from lossd.tensors import Buffer, Ref, from_bytes, to_bytes
from lossd.v1.lossd_pb2 import Call, StreamRequest

MAX_CALLS = 10_000
_MAX_OPTIONS_SIZE = 64 << 10
_CALLS, _INPUTS = StreamRequest.CALLS_FIELD_NUMBER, Call.INPUTS_FIELD_NUMBER

Options = tuple[tuple[str, str], ...]


@dataclass(slots=True)
class WireCall:
    """A decoded call. Its raw tensors are views of the message."""

    loss: str
    gradient: bool
    tensors: dict[str, np.ndarray | Ref]
    options: dict[str, Any]
    listed: bool  # it came as lists of numbers, so its reply should too


class WireBatch(NamedTuple):
    calls: list[WireCall | LossdError]
    id: int
    timeout: float  # in seconds; 0 for none


class _Layout(NamedTuple):
    loss: str
    gradient: bool
    raw: list[tuple[str, np.dtype, tuple[int, ...], int]]
    others: dict[str, np.ndarray | Ref]
    options: dict[str, str]
    listed: bool


def _read_layout(data: Buffer, span: Span) -> tuple[_Layout, list[Span] | None]:
    tensors, rest = read_map(data, span, _INPUTS)
    if len(rest) > _MAX_OPTIONS_SIZE:
        raise InvalidArgument(f"a call's name and options may take at most {_MAX_OPTIONS_SIZE} bytes")
    call = wire.parse(Call, rest)
    raw = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Raw)}
    others = {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, Raw)}
    has_values = any(isinstance(tensor, np.ndarray) for tensor in others.values())
    places = [(name, tensor.dtype, tensor.shape, tensor.span[0] - span[0]) for name, tensor in raw.items()]
    layout = _Layout(call.loss, call.gradient, places, others, dict(call.options), has_values and not raw)
    return layout, None if has_values else [tensor.span for tensor in raw.values()]


_find_layout = wire.Layouts(_read_layout).find


def decode_call(data: Buffer, start: int = 0, end: int | None = None) -> WireCall:
    loss, gradient, raw, others, options, listed = _find_layout(
        data, start, len(data) if end is None else end
    )
    tensors = others.copy()
    for name, dtype, shape, offset in raw:
        tensors[name] = from_bytes(dtype, shape, data, start + offset)
    return WireCall(loss, gradient, tensors, options.copy(), listed)


def decode_batch(data: Buffer) -> WireBatch:
    """The calls of a batch. One that is malformed becomes an error in its place."""
    spans, rest = wire.split(data, (0, len(data)), _CALLS, MAX_CALLS, "calls in a batch")
    calls: list[WireCall | LossdError] = []
    for start, end in spans:
        try:
            calls.append(decode_call(data, start, end))
        except LossdError as error:
            calls.append(error.with_traceback(None))
    if not rest:
        return WireBatch(calls, 0, 0.0)
    request = wire.parse(StreamRequest, rest)
    if not request.timeout >= 0:
        raise InvalidArgument(f"timeout is {request.timeout}, but must be a number of seconds", "timeout")
    return WireBatch(calls, request.id, request.timeout)


@lru_cache(maxsize=1024)
def _call_head(loss: str, gradient: bool, options: Options) -> bytes:
    return Call(loss=loss, gradient=gradient, options=dict(options)).SerializeToString()


def encode_call(loss: str, gradient: bool, tensors: Mapping[str, Any], options: Options = ()) -> list[Buffer]:
    """The pieces of a `Call`. Large pieces are views of the arrays."""
    pieces: list[Buffer] = [_call_head(loss, gradient, options)]
    for name, tensor in tensors.items():
        if isinstance(tensor, str):
            pieces.append(ref_entry(_INPUTS, name, tensor))
        else:
            pieces += head(_INPUTS, name, tensor.dtype, tensor.shape), to_bytes(tensor)
    return pieces


def batch_pieces(calls: Iterable[list[Buffer]]) -> list[Buffer]:
    """The pieces of a `BatchRequest` of these encoded calls."""
    pieces: list[Buffer] = []
    for call in calls:
        pieces.append(wire.prefix(_CALLS, sum(map(len, call))))
        pieces += call
    return pieces


def encode_batch(calls: Iterable[list[Buffer]], id: int = 0, timeout: float = 0.0) -> bytes:
    """A batch of encoded calls; with an id or a timeout, a `StreamRequest`."""
    pieces = batch_pieces(calls)
    if id or timeout:
        pieces.append(StreamRequest(id=id, timeout=timeout).SerializeToString())
    return b"".join(pieces)
