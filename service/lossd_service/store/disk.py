"""What the file system gives and refuses."""

import ctypes
import errno
import fnmatch
import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lossd.errors import ResourceExhausted

BLOCK = 4096
_NEGLIGIBLE_SLACK = 1 << 20  # from this size, a file's last block is under 0.4% of it

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


class StoreFull(ResourceExhausted):
    http_status = 507


def disk_full() -> StoreFull:
    return StoreFull(
        "the disk of the data directory is full: delete stored tensors, free space, or move --data-dir"
    )


@contextmanager
def writing() -> Iterator[None]:
    """Explains a write that the disk refuses."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise disk_full() from error
        if error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            message = f"the data directory cannot be written ({error.strerror}): see --data-dir"
            raise StoreFull(message) from error
        raise


def footprint(size: int) -> int:
    """What a file of this size counts for: a small one takes whole blocks of the disk."""
    return size if size >= _NEGLIGIBLE_SLACK else -(-size // BLOCK) * BLOCK


def files_in(folder: Path, pattern: str = "*") -> Iterator[tuple[str, os.stat_result]]:
    """The files at any depth whose names match. Others may delete them meanwhile."""
    for parent, _, names in os.walk(folder):
        for name in fnmatch.filter(names, pattern):
            with suppress(FileNotFoundError):
                yield (path := os.path.join(parent, name)), os.stat(path)


def sync_folders(*folders: Path) -> None:
    for folder in folders:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def map_file(descriptor: int, size: int) -> memoryview:
    """A read-only mapping. Python's own would hold a descriptor, and a batch may name thousands of files."""
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    mapped = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(mapped, _libc.munmap, address, size).atexit = False
    return memoryview(mapped).cast("B").toreadonly()
