"""Keeps one step's rows for the next: in memory while they fit, and in a nameless file beyond that.

What is kept comes back through a function, and its room is free again once nothing refers to that.
"""

import errno
import os
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa

from lossd.errors import ResourceExhausted

Kept = Callable[[], pa.Table]
KeptBytes = Callable[[memoryview, int], None]  # fills the view, from an offset on

_PAGE = 4096


class Shelf:
    def __init__(self, memory: int, directory: str | os.PathLike[str] | None) -> None:
        self._room, self._directory = memory, directory
        self._file: IO[bytes] | None = None
        self._end = 0
        self._free: list[range] = []
        self._lock = threading.RLock()  # a finalizer may run while it is held

    def keep(self, rows: pa.Table) -> Kept:
        """A copy, since a slice or a dictionary would hold on to all of the buffer that it was read from."""
        size = _serialize(rows, pa.MockOutputStream())
        content = pa.allocate_buffer(size)
        _serialize(rows, pa.FixedSizeBufferWriter(content))
        kept = partial(_deserialize, content)
        return (
            kept
            if self._reserve(kept, size)
            else partial(_read_table, self._write(memoryview(content)), size)
        )

    def keep_bytes(self, array: np.ndarray) -> KeptBytes:
        content = array.view(np.uint8).data
        kept = partial(_copy, content)
        return kept if self._reserve(kept, len(content)) else self._write(content)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _reserve(self, holder: object, size: int) -> bool:
        with self._lock:
            if size > self._room:
                return False
            self._room -= size
        weakref.finalize(holder, self._release, size)
        return True

    def _release(self, size: int) -> None:
        with self._lock:
            self._room += size

    def _write(self, content: memoryview) -> KeptBytes:
        offsets = [0]
        try:
            file, extents = self._allot(-(-len(content) // _PAGE) * _PAGE)
            for extent in extents:
                offsets.append(offsets[-1] + len(extent))
                piece, written = content[offsets[-2] : offsets[-1]], 0
                while written < len(piece):
                    written += os.pwrite(file.fileno(), piece[written:], extent.start + written)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise ResourceExhausted("the disk has no room for the report's temporary rows") from error
        kept = partial(_read, file, extents, offsets)
        weakref.finalize(kept, self._free.extend, extents)
        return kept

    def _allot(self, size: int) -> tuple[IO[bytes], list[range]]:
        """Room that an earlier step has left is used first: it saves disk, and is far quicker to write."""
        extents = []
        with self._lock:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._directory, buffering=0)  # noqa: SIM115
            while size and self._free:
                free = self._free.pop()
                if free[size:]:
                    self._free.append(free[size:])
                extents.append(free[:size])
                size -= len(extents[-1])
            if size:
                extents.append(range(self._end, self._end + size))
                self._end += size
            return self._file, extents


def joined(blocks: Sequence[KeptBytes], starts: np.ndarray, stops: np.ndarray, kind: np.dtype) -> np.ndarray:
    """A range of records from each block, one after another."""
    records = np.empty(int((stops - starts).sum()), kind)
    rest = records.view(np.uint8).data
    offsets, sizes = (starts * kind.itemsize).tolist(), ((stops - starts) * kind.itemsize).tolist()
    for block, offset, size in zip(blocks, offsets, sizes, strict=True):
        if size:
            block(rest[:size], offset)
            rest = rest[size:]
    return records


def _copy(content: memoryview, into: memoryview, offset: int) -> None:
    into[:] = content[offset : offset + len(into)]


def _read(file: IO[bytes], extents: list[range], offsets: list[int], into: memoryview, offset: int) -> None:
    while into:
        at = bisect_right(offsets, offset) - 1
        extent = extents[at][offset - offsets[at] :]
        read = os.preadv(file.fileno(), [into[: len(extent)]], extent.start)
        if not read:
            raise EOFError("the report's temporary file was cut short")
        into, offset = into[read:], offset + read


def _read_table(kept: KeptBytes, size: int) -> pa.Table:
    content = pa.allocate_buffer(size)
    kept(memoryview(content), 0)
    return _deserialize(content)


def _serialize(rows: pa.Table, sink: pa.NativeFile) -> int:
    with pa.ipc.RecordBatchStreamWriter(sink, rows.schema) as writer:
        writer.write_table(rows)
    return sink.tell()


def _deserialize(content: pa.Buffer) -> pa.Table:
    return pa.ipc.RecordBatchStreamReader(content).read_all()
