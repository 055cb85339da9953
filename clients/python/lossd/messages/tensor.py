"""The `Tensor` message, alone and as an entry of a map."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lossd.errors import InvalidArgument
from lossd.messages import wire
from lossd.messages.wire import Span
from lossd.tensors import (
    DTYPE_NAMES,
    Buffer,
    Ref,
    byte_size,
    check_size,
    checked_shape,
    converted,
    dtype_named,
)
from lossd.v1.lossd_pb2 import Tensor

_KEY, _VALUE = 1, 2  # the fields of a map's entry
_MAX_NAME_SIZE = 256
_MAX_TENSORS = 64


class Raw(NamedTuple):
    """A tensor whose bytes lie in a message."""

    dtype: np.dtype
    shape: tuple[int, ...]
    span: Span


def read_tensor(data: Buffer, span: Span, name: str) -> Raw | Ref | np.ndarray:
    found, rest = wire.split(data, span, Tensor.DATA_FIELD_NUMBER, 1, f"data fields in {name}")
    tensor = wire.parse(Tensor, rest)
    start, end = found[0] if found else (span[1], span[1])
    if (end > start) + bool(tensor.values) + bool(tensor.ref) > 1:
        raise InvalidArgument(f"{name} must have only one of data, values and ref", name)
    if tensor.ref:
        return Ref(tensor.ref)
    if tensor.values or not (tensor.dtype or end > start):
        return from_values(tensor, name)
    dtype, shape = dtype_named(tensor.dtype, name), checked_shape(tensor.shape, name)
    check_size(dtype, shape, end - start, name)
    return Raw(dtype, shape, (start, end))


def read_map(data: Buffer, span: Span, field: int) -> tuple[dict[str, Raw | Ref | np.ndarray], bytes]:
    """The tensors of a `map<string, Tensor>` field, and the message without it."""
    entries, rest = wire.split(data, span, field, _MAX_TENSORS, "tensors in a call")
    tensors = {}
    for entry in entries:
        values, key = wire.split(data, entry, _VALUE, 1, "values for one name")
        name = _read_name(key)
        if name in tensors:
            raise InvalidArgument(f"{name} is given twice", name)
        tensors[name] = read_tensor(data, values[0] if values else (entry[1], entry[1]), name)
    return tensors, rest


def _read_name(entry: bytes) -> str:
    keys, _ = wire.split(entry, (0, len(entry)), _KEY, 1, "names for one tensor")
    start, end = keys[0] if keys else (0, 0)
    if not 0 < end - start <= _MAX_NAME_SIZE:
        raise InvalidArgument(f"a tensor needs a name of 1 to {_MAX_NAME_SIZE} bytes")
    try:
        return entry[start:end].decode()
    except UnicodeDecodeError:
        raise wire.malformed("a tensor's name is not UTF-8") from None


def from_values(tensor: Tensor, name: str) -> np.ndarray:
    """The array of a tensor that is written as a list of numbers."""
    # Packed doubles are already an array. With the other fields left out, they end the message.
    packed = Tensor()
    packed.CopyFrom(tensor)
    for field in ("dtype", "shape", "data", "ref"):
        packed.ClearField(field)
    packed.DiscardUnknownFields()
    encoded, count = packed.SerializeToString(), len(tensor.values)
    values = np.frombuffer(encoded, np.float64, count, len(encoded) - 8 * count)

    shape = checked_shape(tensor.shape or [count], name)
    if math.prod(shape) != count:
        raise InvalidArgument(
            f"{name} has {count} values, but the shape {shape} takes {math.prod(shape)}", name
        )
    return converted(values.reshape(shape), dtype_named(tensor.dtype or "float64", name), name)


@lru_cache(maxsize=4096)
def head(
    field: int, name: str | None, dtype: np.dtype, shape: tuple[int, ...], listed: bool = False
) -> bytes:
    """All that precedes the elements of a tensor in `field`, which is a map if the tensor has a name."""
    size = 8 * math.prod(shape) if listed else byte_size(dtype, shape)
    encoded = Tensor(dtype=DTYPE_NAMES[dtype], shape=shape).SerializeToString()
    encoded += wire.prefix(Tensor.VALUES_FIELD_NUMBER if listed else Tensor.DATA_FIELD_NUMBER, size)
    return _wrap(field, name, encoded, size)


@lru_cache(maxsize=1024)
def ref_entry(field: int, name: str, ref: str) -> bytes:
    return _wrap(field, name, Tensor(ref=ref).SerializeToString(), 0)


def _wrap(field: int, name: str | None, tensor: bytes, to_follow: int) -> bytes:
    if name is not None:
        key = name.encode()
        tensor = wire.prefix(_KEY, len(key)) + key + wire.prefix(_VALUE, len(tensor) + to_follow) + tensor
    return wire.prefix(field, len(tensor) + to_follow) + tensor
