"""The format of a stored tensor: a safetensors file with one tensor and a format version."""

import mmap
from pathlib import Path

import numpy as np

from lossd import safetensors
from lossd.errors import Internal, InvalidArgument, NotFound
from lossd.tensors import Ref, byte_size, checked_ref

VERSION = "1"
SUFFIX = ".safetensors"
PATTERN = "[0-9a-f]" * 64 + SUFFIX
_VERSION_KEY = "lossd_format"
_TENSOR = "tensor"


def name_of(ref: str) -> str:
    """The file's name. This is the only way from a caller's text to a path."""
    return checked_ref(ref).removeprefix("sha256:") + SUFFIX


def ref_of(name: str) -> Ref:
    return Ref(f"sha256:{name.removesuffix(SUFFIX)}")


def header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    return safetensors.encode_header(
        {_TENSOR: (dtype, shape, byte_size(dtype, shape))}, {_VERSION_KEY: VERSION}
    )


def size(dtype: np.dtype, shape: tuple[int, ...]) -> int:
    return len(header(dtype, shape)) + byte_size(dtype, shape)


def load(path: Path) -> np.ndarray:
    """The tensor, mapped read-only. It stays valid after the file is deleted."""
    try:
        with path.open("rb") as file:
            mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        described, offset = safetensors.read_header(mapped)
        (entry,) = described.entries
    except (InvalidArgument, ValueError):
        raise NotFound(f"the file of {ref_of(path.name)} is damaged; store the tensor again") from None
    version = described.metadata.get(_VERSION_KEY)
    if version != VERSION:
        raise Internal(
            f"{ref_of(path.name)} is stored in format {version}, but this lossd reads format {VERSION}"
        )
    return np.ndarray(entry.shape, entry.dtype, mapped, offset)
