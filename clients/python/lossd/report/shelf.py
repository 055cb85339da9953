"""Keeps one step's rows for the next: in memory while they fit, and in a nameless file beyond that."""

import errno
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import IO

import pyarrow as pa

from lossd.errors import ResourceExhausted

Kept = Callable[[], pa.Table]  # gives the rows back; their room is free again once nothing refers to it
Extent = tuple[int, int]  # where it starts in the file, and its bytes

_PAGE = 4096


class Shelf:
    def __init__(self, memory: int, directory: str | os.PathLike[str] | None) -> None:
        self._room, self._directory = memory, directory
        self._file: IO[bytes] | None = None
        self._end = 0
        self._free: list[Extent] = []
        self._lock = threading.RLock()  # a finalizer may run while it is held

    def keep(self, rows: pa.Table) -> Kept:
        return self.keep_pieces(rows, [0, rows.num_rows])[0]

    def keep_pieces(self, rows: pa.Table, cuts: Sequence[int]) -> list[Kept]:
        """The rows between each cut and the next, which can be read back alone."""
        rows = rows.slice(0)  # an object of our own, which lives as long as its pieces
        if self._reserve(size := rows.nbytes):
            weakref.finalize(rows, self._reserve, -size)
            return [partial(rows.slice, start, stop - start) for start, stop in pairwise(cuts)]
        try:
            return [self._write(rows.slice(start, stop - start)) for start, stop in pairwise(cuts)]
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise ResourceExhausted("the disk has no room for the report's temporary rows") from error

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _reserve(self, size: int) -> bool:
        with self._lock:
            fits = size <= self._room
            self._room -= size if fits else 0
            return fits

    def _write(self, rows: pa.Table) -> Kept:
        sink = pa.BufferOutputStream()
        with pa.ipc.RecordBatchStreamWriter(sink, rows.schema) as writer:
            writer.write_table(rows)
        content = memoryview(sink.getvalue())
        size = len(content)
        file, extents = self._allot(-(-size // _PAGE) * _PAGE)
        kept = partial(_read, file, extents, size)
        weakref.finalize(kept, self._free.extend, extents)
        for start, length in extents:
            piece, content = content[:length], content[length:]
            while piece:
                written = os.pwrite(file.fileno(), piece, start)
                piece, start = piece[written:], start + written
        return kept

    def _allot(self, size: int) -> tuple[IO[bytes], list[Extent]]:
        """Room that an earlier step has left is used first: it saves disk, and is far quicker to write."""
        extents = []
        with self._lock:
            self._file = self._file or tempfile.TemporaryFile(dir=self._directory, buffering=0)  # noqa: SIM115
            while size and self._free:
                start, length = self._free.pop()
                if length > size:
                    self._free.append((start + size, length - size))
                extents.append((start, min(length, size)))
                size -= min(length, size)
            if size:
                extents.append((self._end, size))
                self._end += size
            return self._file, extents


def _read(file: IO[bytes], extents: list[Extent], size: int) -> pa.Table:
    content = pa.allocate_buffer(size)
    rest = memoryview(content)
    for start, length in extents:
        os.preadv(file.fileno(), [rest[:length]], start)
        rest = rest[length:]
    return pa.ipc.open_stream(content).read_all()
