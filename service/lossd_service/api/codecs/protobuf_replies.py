"""A reply as one `bytes`, which is all that grpcio sends, with no copy of a large array that ends it.

The engine writes that array straight into a new `bytes`, behind some room. The rest of the reply goes into
that room, and what is left of it becomes a field that no message has, which every parser skips.
"""

import ctypes
import math

import numpy as np

from lossd.messages import wire
from lossd.tensors import Buffer

_ROOM = 1024
_FILLER_FIELD = 2047
_LEAST_FILLER, _FILLER_PREFIX_SIZE = 128, 4  # a shorter one would have a shorter prefix

_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


class _Draft:
    """A `bytes` that nobody has seen yet, and so may still be written."""

    def __init__(self, size: int) -> None:
        self.message: bytes = _new_bytes(None, size)
        writable = np.frombuffer(self.message, np.uint8).ctypes.data, False
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": writable}


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """As `np.empty`, for an array that may end a reply."""
    return np.asarray(_Draft(_ROOM + math.prod(shape) * dtype.itemsize))[_ROOM:].view(dtype).reshape(shape)


def as_message(pieces: list[Buffer]) -> bytes:
    owner = getattr(pieces[-1], "obj", None) if pieces else None
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, _Draft) and len(pieces[-1]) == len(owner.message) - _ROOM:
        filler = _ROOM - _FILLER_PREFIX_SIZE - sum(map(len, pieces[:-1]))
        if filler >= _LEAST_FILLER:
            start = b"".join([wire.prefix(_FILLER_FIELD, filler), bytes(filler), *pieces[:-1]])
            np.asarray(owner).data[:_ROOM] = start
            return owner.message
    return b"".join(pieces)
