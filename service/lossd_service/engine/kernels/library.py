"""A built kernel's file, and calls into it.

The file is a shared library, and after it the Python that calls its loops, where that starts, and a checksum.
"""

import ctypes
import hashlib
import math
import os
import pickle
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .formula import Arguments
from .variant import Variant

_BRIEF = 1 << 16  # elements that are done before the GIL could usefully change hands
_END = struct.Struct("<Q32s")


class Caller(NamedTuple):
    source: str  # defines `call(tensors)`
    loops: dict[str, int]  # the library's functions, and how many arguments each takes
    constants: dict[str, Tensor]


def seal(path: Path, caller: Caller) -> None:
    """Completes a shared library as a kernel's file, and waits until that is on disk."""
    with path.open("r+b") as file:
        code, rest = file.read(), pickle.dumps(caller)
        file.write(rest + _END.pack(len(code), hashlib.sha256(code + rest).digest()))
        file.flush()
        os.fsync(file.fileno())


def read(path: Path) -> Caller | None:
    """None if the file is missing or damaged. Loading a damaged library would end the process."""
    try:
        content = path.read_bytes()
        start, digest = _END.unpack(content[-_END.size :])
        whole = hashlib.sha256(content[: -_END.size]).digest() == digest
        return pickle.loads(content[start : -_END.size]) if whole else None
    except (OSError, struct.error, EOFError, pickle.UnpicklingError):
        return None


class Library:
    """Lets go of the GIL for a large block, so that those run on several threads while the loop serves."""

    def __init__(self, path: Path, caller: Caller, variant: Variant) -> None:
        self._names, self._first = variant.names, variant.formula.form.first
        self._brief, self._long = (
            _bind(load(str(path.absolute())), caller) for load in (ctypes.PyDLL, ctypes.CDLL)
        )

    def __call__(self, arguments: Arguments) -> None:
        """The arguments must be contiguous."""
        call = self._brief if arguments[self._first].numel() <= _BRIEF else self._long
        call([arguments[name] for name in self._names])


def _bind(code: ctypes.CDLL, caller: Caller) -> Callable[[list[Tensor]], object]:
    internals: Any = torch._C._dynamo.guards
    scope: dict[str, Any] = {
        "torch": torch,
        "aten": torch.ops.aten,
        "extern_kernels": torch,
        "device": torch.device,
        "math": math,
        "inf": math.inf,
        "nan": math.nan,
        "empty_strided_cpu": internals._empty_strided_cpu,
        "reinterpret_tensor": internals._reinterpret_tensor,
        **{name: _loops(code[name], count) for name, count in caller.loops.items()},
        **caller.constants,
    }
    exec(caller.source, scope)
    return scope["call"]


def _loops(function: Callable[[bytes], int], count: int) -> Callable[..., None]:
    pack = struct.Struct(f"{count}q").pack

    def run(*arguments: Any) -> None:
        if function(pack(*[it if type(it) is int else it.data_ptr() for it in arguments])):
            raise RuntimeError("a compiled kernel failed")

    return run
