"""A kernel that AOTInductor built, called through its C interface.

torch's own loader holds the GIL while a kernel runs. ctypes lets go of it, so large calls
run on several threads while the event loop serves small ones.
"""

import ctypes
from pathlib import Path

import torch
from torch._C import _aoti

from .formula import Arguments

_BRIEF = 1 << 16  # elements that are done before the GIL could usefully change hands
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Library:
    def __init__(self, directory: Path, device: str, threads: int) -> None:
        (path,) = directory.rglob("*.so")
        self._code = ctypes.CDLL(str(path))
        self._container = ctypes.c_void_p()
        self._device = torch.device(device)
        create = self._code.AOTInductorModelContainerCreateWithDevice
        if create(
            ctypes.byref(self._container), ctypes.c_size_t(threads), device.encode(), bytes(path.parent)
        ):
            raise RuntimeError(f"{path} does not load")
        self._run = self._code.AOTInductorModelContainerRun
        pointer, size = ctypes.c_void_p, ctypes.c_size_t
        # The container, the inputs, the outputs, the stream, and an executor that we never need.
        self._run.argtypes = [pointer, pointer, size, pointer, size, pointer, pointer]
        self._no_results = (ctypes.c_void_p * 1)()
        self._brief = _aoti.AOTIModelContainerRunnerCpu(str(path), 1).run if device == "cpu" else None

    def __call__(self, arguments: Arguments) -> None:
        """The arguments must be contiguous, and in the order of the kernel's variant."""
        tensors = list(arguments.values())
        if self._brief and tensors[0].numel() <= _BRIEF:
            self._brief(tensors)
            return
        handles = _aoti.unsafe_alloc_void_ptrs_from_tensors(tensors)  # the kernel frees them
        pointers = (ctypes.c_void_p * len(handles))(*[_pointer_in(handle, None) for handle in handles])
        stream = torch.cuda.current_stream(self._device).cuda_stream if self._device.type == "cuda" else None
        if self._run(self._container, pointers, len(handles), self._no_results, 0, stream, None):
            raise RuntimeError("a compiled kernel failed")
