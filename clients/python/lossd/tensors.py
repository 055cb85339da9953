"""Tensors as they travel: their types, their shapes and their raw little-endian bytes."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from lossd.errors import InvalidArgument, place

Buffer = bytes | bytearray | memoryview

MAX_AXES = 8
MAX_AXIS_LENGTH = 2**32 - 1
_MAX_ELEMENTS = 2**48
_COPY_UP_TO = 32 << 10  # below this many bytes, a copy is quicker than a view

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
BOOL = np.dtype(bool)
DTYPES: dict[str, np.dtype] = {
    **{name: np.dtype(name) for name in ("float64", "float32", "float16")},
    "bfloat16": BFLOAT16,
    **{f"{kind}{bits}": np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (64, 32, 16, 8)},
    "bool": BOOL,
}
DTYPE_NAMES: dict[np.dtype, str] = {dtype: name for name, dtype in DTYPES.items()}
SPELLED_OUT = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}  # what JSON has no number for


class Ref(str):
    """The name of a stored tensor, `sha256:<hex>`. It stands wherever a tensor can."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """What the store says about one of its tensors."""

    ref: Ref
    dtype: str
    shape: tuple[int, ...]
    temporary: bool = False


def checked_ref(text: Any) -> Ref:
    if not (isinstance(text, str) and re.fullmatch(r"sha256:[0-9a-f]{64}", text)):
        raise InvalidArgument(f"{text!r:.80} is not a ref, which is sha256: and 64 lowercase hex digits")
    return Ref(text)


def dtype_named(name: str, field: str) -> np.dtype:
    if name not in DTYPES:
        problem = f"has the unknown dtype {name[:40]!r}" if name else "has no dtype"
        raise InvalidArgument(f"{field} {problem}; use one of {', '.join(DTYPES)}", field)
    return DTYPES[name]


def checked_shape(shape: Sequence[Any], field: str) -> tuple[int, ...]:
    if len(shape) > MAX_AXES:
        raise InvalidArgument(f"{field} has {len(shape)} axes, but at most {MAX_AXES} are allowed", field)
    if not all(type(length) is int and 0 <= length <= MAX_AXIS_LENGTH for length in shape):
        raise InvalidArgument(f"{field} needs a shape of whole numbers from 0 to {MAX_AXIS_LENGTH}", field)
    # An empty tensor has no bytes that would bound its other axes.
    if math.prod(length or 1 for length in shape) > _MAX_ELEMENTS:
        raise InvalidArgument(f"{field} has the shape {tuple(shape)}, which is too large", field)
    return tuple(shape)


def byte_size(dtype: np.dtype, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * dtype.itemsize


def check_size(dtype: np.dtype, shape: tuple[int, ...], size: int, field: str) -> None:
    needed = byte_size(dtype, shape)
    if size != needed:
        raise InvalidArgument(
            f"{field} has {size} bytes, but {DTYPE_NAMES[dtype]} of shape {shape} takes {needed}", field
        )


def from_bytes(dtype: np.dtype, shape: tuple[int, ...], buffer: Any, offset: int) -> np.ndarray:
    """The tensor at `offset`, viewed in place."""
    if dtype is BOOL:  # kernels count on a true byte being exactly 1
        return np.ndarray(shape, np.uint8, buffer, offset).astype(BOOL)
    return np.ndarray(shape, dtype, buffer, offset)


def converted(values: np.ndarray, dtype: np.dtype, field: str) -> np.ndarray:
    """Listed numbers in the type that they were declared to have, which must be able to hold them."""
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        array = values.astype(dtype)
    wrong = array != values if dtype.kind in "iub" else np.isinf(array) & np.isfinite(values)
    if np.count_nonzero(wrong):
        index = np.unravel_index(wrong.argmax(), values.shape)
        message = f"{place(field, index)} is {values[index]:g}, which {DTYPE_NAMES[dtype]} cannot hold"
        raise InvalidArgument(message, field, index)
    return array


def to_bytes(array: np.ndarray) -> Buffer:
    """The elements in row-major order. A large contiguous array is viewed, not copied."""
    if array.nbytes <= _COPY_UP_TO:
        return array.tobytes()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def coalesced(parts: Iterable[Buffer]) -> list[Buffer]:
    """Joins the small parts that lie between views, since each part may cost a system call to send."""
    joined: list[Buffer] = []
    for kind, run in itertools.groupby(parts, type):
        same = list(run)
        joined += [b"".join(same)] if kind is bytes else same
    return joined


def start_digest(dtype: np.dtype, shape: tuple[int, ...]) -> "hashlib._Hash":
    """A ref is the SHA-256 of a line such as `float32:2,3`, followed by the tensor's bytes."""
    return hashlib.sha256(f"{DTYPE_NAMES[dtype]}:{','.join(map(str, shape))}\n".encode())


def ref_of(array: np.ndarray) -> Ref:
    digest = start_digest(array.dtype, array.shape)
    for piece in pieces(array):
        digest.update(piece)
    return Ref(f"sha256:{digest.hexdigest()}")


def pieces(array: np.ndarray, size: int = 1 << 20) -> Iterator[Buffer]:
    """The array's bytes, `size` at a time at most. However it is laid out, it is never copied whole."""
    if array.flags.c_contiguous or array.nbytes <= size:
        whole = memoryview(to_bytes(array))
        yield from (whole[start : start + size] for start in range(0, len(whole), size))
    elif rows := size // (array.nbytes // len(array)):
        yield from (to_bytes(array[start : start + rows]) for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from pieces(row, size)
