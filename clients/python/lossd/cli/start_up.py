"""What a process that only reads a file can do without. It would take longer than millions of rows do."""

import atexit
import ctypes
import gc
import os
import sys
from importlib import import_module

_BLAS_THREADS = "OPENBLAS_NUM_THREADS"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class _WithoutPandas:
    """PyArrow imports pandas wherever it is installed, just to recognise its types."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


def trim() -> None:
    sys.meta_path.insert(0, _WithoutPandas())
    gc.set_threshold(100_000)  # few searches for cycles among the imports,
    atexit.register(gc.freeze)  # and none at the end
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        # Else each block's arrays would be fresh pages, which cost more than the arithmetic on them.
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
    if _BLAS_THREADS not in os.environ:  # NumPy's idle threads would spin
        os.environ[_BLAS_THREADS] = "1"
        import_module("numpy")
        del os.environ[_BLAS_THREADS]  # a private server has work for its own
