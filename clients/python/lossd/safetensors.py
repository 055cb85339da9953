"""The safetensors format, read in place and written without copying.

The `safetensors` package copies every tensor, has no bfloat16 for NumPy, and cannot read a stream.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import orjson

from lossd.errors import InvalidArgument
from lossd.result import Result
from lossd.tensors import DTYPES, Buffer, check_size, checked_shape, coalesced, from_bytes, to_bytes

CONTENT_TYPE = "application/x-safetensors"
PREFIX_SIZE = 8  # the header's length, as a little-endian integer
MAX_HEADER_SIZE = 1 << 20
_CACHED_HEADER_SIZE = 1024
_ALIGNMENT = 64

_DTYPES = {
    **{"F64": DTYPES["float64"], "F32": DTYPES["float32"], "F16": DTYPES["float16"]},
    "BF16": DTYPES["bfloat16"],
    **{f"{kind[0].upper()}{n}": DTYPES[f"{kind}{n}"] for kind in ("int", "uint") for n in (64, 32, 16, 8)},
    "BOOL": DTYPES["bool"],
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class Entry(NamedTuple):
    """One tensor of a file. Its offsets count from the end of the header."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    start: int
    end: int


class Header(NamedTuple):
    entries: tuple[Entry, ...]  # in the order of their data, which has no gaps
    metadata: dict[str, Any]
    data_size: int


def malformed(problem: str) -> InvalidArgument:
    return InvalidArgument(f"not a valid safetensors file: {problem}")


def data_offset(buffer: Buffer) -> int:
    """Where the header ends, from a file's first bytes."""
    if len(buffer) < PREFIX_SIZE:
        raise malformed(f"it has only {len(buffer)} bytes")
    size = int.from_bytes(buffer[:PREFIX_SIZE], "little")
    if size > MAX_HEADER_SIZE:
        raise malformed(f"its first 8 bytes announce a header of {size} bytes; the most is {MAX_HEADER_SIZE}")
    return PREFIX_SIZE + size


def parse_header(text: bytes) -> Header:
    try:
        described = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise malformed(f"its header is not JSON ({error})") from None
    if not isinstance(described, dict):
        raise malformed("its header is not a JSON object")
    metadata = described.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict):
        raise malformed("its __metadata__ is not a JSON object")
    entries = sorted((_entry(*item) for item in described.items()), key=lambda e: (e.start, e.end))
    position = 0
    for entry in entries:
        if entry.start != position:
            raise malformed(f"the data of {entry.name} starts at byte {entry.start}, not at {position}")
        position = entry.end
    return Header(tuple(entries), metadata, position)


def _entry(name: str, described: Any) -> Entry:
    match described:
        case {"dtype": str(code), "shape": list(lengths), "data_offsets": [int(start), int(end)]}:
            if code not in _DTYPES:
                message = f"{name} has the dtype {code[:40]!r}; use one of {', '.join(_DTYPES)}"
                raise InvalidArgument(message, name)
            shape = checked_shape(lengths, name)
            check_size(_DTYPES[code], shape, end - start, name)
            return Entry(name, _DTYPES[code], shape, int(start), int(end))
    raise malformed(f"{name} needs a dtype, a shape and two data_offsets")


_parse_small_header = lru_cache(maxsize=1024)(parse_header)


def read_header(buffer: Buffer) -> tuple[Header, int]:
    """The header of a whole file, and the offset of its data."""
    offset = data_offset(buffer)
    if offset > len(buffer):
        raise malformed(f"it ends after {len(buffer)} bytes, inside its header")
    parse = _parse_small_header if offset <= _CACHED_HEADER_SIZE else parse_header
    header = parse(bytes(buffer[PREFIX_SIZE:offset]))
    if len(buffer) - offset != header.data_size:
        raise malformed(f"it has {len(buffer) - offset} bytes of data, but describes {header.data_size}")
    return header, offset


def decode(buffer: Buffer) -> dict[str, np.ndarray]:
    """The file's tensors, as views of `buffer`."""
    header, offset = read_header(buffer)
    return {e.name: from_bytes(e.dtype, e.shape, buffer, offset + e.start) for e in header.entries}


def encode_header(
    tensors: Mapping[str, tuple[np.dtype, tuple[int, ...], int]], metadata: Mapping[str, str] | None = None
) -> bytes:
    """All that precedes the data of tensors with these types, shapes and sizes in bytes."""
    described: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    position = 0
    for name, (dtype, shape, size) in tensors.items():
        described[name] = {
            "dtype": _CODES[dtype],
            "shape": shape,
            "data_offsets": (position, position + size),
        }
        position += size
    text = orjson.dumps(described)
    text += b" " * (-(PREFIX_SIZE + len(text)) % _ALIGNMENT)
    return len(text).to_bytes(PREFIX_SIZE, "little") + text


def encode(tensors: Mapping[str, np.ndarray]) -> list[Buffer]:
    """The file as pieces to send in order. Large pieces are views of the arrays."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)  # widest first aligns them all
    header = encode_header({name: (array.dtype, array.shape, array.nbytes) for name, array in ordered})
    return coalesced([header, *(to_bytes(array) for _, array in ordered)])


def from_result(result: Result) -> dict[str, np.ndarray]:
    """A reply's tensors: `value`, `sum`, `count`, `terms`, `gradients.logits` and so on."""
    tensors = {"value": np.array(result.value), "sum": np.array(result.sum), "count": np.array(result.count)}
    if result.penalty is not None:
        tensors["penalty"] = np.array(result.penalty)
    return {**tensors, **result.outputs}


def to_result(tensors: Mapping[str, np.ndarray]) -> Result:
    outputs = dict(tensors)
    value, total, count = (float(outputs.pop(name)) for name in ("value", "sum", "count"))
    result = Result(value, total, count)
    for name, array in outputs.items():
        result.put(name, float(array) if name == "penalty" else array)
    return result
