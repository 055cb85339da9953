"""Between NumPy and torch on the host, with no copy where none is needed."""

import functools
import warnings

import numpy as np
import torch
from torch import Tensor

from lossd.tensors import BFLOAT16

# Requests and stored tensors are read-only, and no kernel writes to an input.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def as_tensor(array: np.ndarray) -> Tensor:
    if array.dtype.kind == "V":  # bfloat16
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_array(tensor: Tensor) -> np.ndarray:
    return (
        tensor.view(torch.int16).numpy().view(BFLOAT16) if tensor.dtype is torch.bfloat16 else tensor.numpy()
    )


@functools.cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def plain(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Contiguous, aligned and of that type, copied only if need be."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype == dtype:
        return array
    result = np.empty(array.shape, dtype)
    copy(result, array)
    return result


def copy(target: np.ndarray, source: np.ndarray) -> None:
    """NumPy is the quicker, but for half floats and for rows of a few numbers."""
    if source.size > 4096 and source.dtype.kind in "fV" and source.flags.aligned:
        short = min(zip(target.squeeze().strides, target.squeeze().shape, strict=True))[1] < 8
        if short or (2 in (source.itemsize, target.itemsize) and source.dtype != target.dtype):
            as_tensor(target).copy_(as_tensor(source))
            return
    np.copyto(target, source, casting="unsafe")
