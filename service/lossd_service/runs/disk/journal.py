"""A run's journal: a head, then records that are only ever added at the end.

The head says how long the journal is, so one that was cut short is noticed. It is rewritten after each sync
and needs none of its own: whole records behind that length count too, and a torn one was never acknowledged.
"""

import os
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import orjson

from lossd.tensors import Buffer
from lossd_service.runs.disk.files import checksum, damaged, write_synced
from lossd_service.runs.disk.segments import Segment
from lossd_service.store import Ledger, footprint

_CHECKSUM = struct.Struct("<Q")  # of the rest of the head, or of the record
_HEAD = struct.Struct("<6Qd")
_SIZES = struct.Struct("<2Q")  # of a record's description and of its table
START = _CHECKSUM.size + _HEAD.size


class Record(NamedTuple):
    """The rows of one or more whole requests, or else the names of all the run's `by` columns so far."""

    rows: int = 0
    table: Buffer = b""  # as an Arrow stream, unless they are in segments
    segments: Sequence[Segment] = ()
    columns: Sequence[str] = ()

    def encode(self) -> bytes:
        description = orjson.dumps([self.rows, list(map(tuple, self.segments)), self.columns])
        return _sealed(b"".join([_SIZES.pack(len(description), len(self.table)), description, self.table]))


class Head(NamedTuple):
    length: int = START
    rows: int = 0  # copies included
    segment_bytes: int = 0
    columns_at: int = 0  # where the last record with `columns` lies
    unmerged: int = 0  # the records added since the last merge
    unmerged_bytes: int = 0
    updated: float = 0.0

    def after(self, record: Record, size: int) -> "Head":
        return Head(
            self.length + size,
            self.rows + record.rows,
            self.segment_bytes + sum(segment.size for segment in record.segments),
            self.length if record.columns else self.columns_at,
            self.unmerged + 1,
            self.unmerged_bytes + size,
            self.updated,
        )

    def encode(self) -> bytes:
        return _sealed(_HEAD.pack(*self))


class Journal:
    """An open journal. Open it under the run's lock; what it has then stays readable without the lock."""

    def __init__(self, path: Path, writable: bool = False) -> None:
        self._path = path
        self._file = path.open("r+b" if writable else "rb", buffering=0)
        try:
            self._size = os.fstat(self._file.fileno()).st_size
            self.head = self._read_head()
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def columns(self) -> Sequence[str]:
        return next(self.records(self.head.columns_at)).columns if self.head.columns_at else ()

    def records(self, position: int = START) -> Iterator[Record]:
        while position < self.head.length:
            if (found := self._read_record(position)) is None:
                raise damaged(self._path, f"is damaged after byte {position:,}")
            yield found[0]
            position += found[1]

    def append(self, records: Sequence[Record], ledger: Ledger) -> None:
        """Returns once the records are on disk. If it raises, the journal is as it was."""
        head, encoded = _extended(self.head, records)
        if growth := footprint(head.length) - footprint(self.head.length):
            ledger.charge(growth)
        try:
            if self._size > self.head.length:
                self._file.truncate(self.head.length)
            self._write(b"".join(encoded), self.head.length)
            os.fsync(self._file.fileno())
        except OSError:
            with suppress(OSError):
                self._file.truncate(self.head.length)
                ledger.release(growth)
            raise
        self.head, self._size = head._replace(updated=time.time()), head.length
        with suppress(OSError):  # the records count without it
            self._write(self.head.encode(), 0)

    def _write(self, data: bytes, position: int) -> None:
        written = 0
        while written < len(data):
            written += os.pwrite(self._file.fileno(), data[written:], position + written)

    def _read_head(self) -> Head:
        if (content := self._read_sealed(0, _HEAD.size)) is None:
            raise damaged(self._path, "is damaged at its start")
        head = Head(*_HEAD.unpack(content))
        if self._size < head.length:
            raise damaged(self._path, f"is cut short, to {self._size:,} of its {head.length:,} bytes")
        while found := self._read_record(head.length):
            head = head.after(*found)
        return head

    def _read_record(self, position: int) -> tuple[Record, int] | None:
        """The record and its size, if it is whole."""
        if position + _CHECKSUM.size + _SIZES.size > self._size:
            return None
        sizes = _SIZES.unpack(os.pread(self._file.fileno(), _SIZES.size, position + _CHECKSUM.size))
        if (content := self._read_sealed(position, _SIZES.size + sum(sizes))) is None:
            return None
        table_at = _SIZES.size + sizes[0]
        rows, segments, columns = orjson.loads(content[_SIZES.size : table_at])
        record = Record(rows, bytes(content[table_at:]), [Segment(*each) for each in segments], columns)
        return record, _CHECKSUM.size + len(content)

    def _read_sealed(self, position: int, size: int) -> memoryview | None:
        if position + _CHECKSUM.size + size > self._size:
            return None
        data = memoryview(os.pread(self._file.fileno(), _CHECKSUM.size + size, position))
        content = data[_CHECKSUM.size :]
        return content if data[: _CHECKSUM.size] == _CHECKSUM.pack(checksum(content)) else None


def write(path: Path, records: Sequence[Record], updated: float) -> int:
    """Makes a new journal, which counts as merged, and returns its size."""
    head, encoded = _extended(Head(updated=updated), records)
    write_synced(path, head._replace(unmerged=0, unmerged_bytes=0).encode(), *encoded)
    return head.length


def _extended(head: Head, records: Sequence[Record]) -> tuple[Head, list[bytes]]:
    encoded = [record.encode() for record in records]
    for record, data in zip(records, encoded, strict=True):
        head = head.after(record, len(data))
    return head, encoded


def _sealed(content: bytes) -> bytes:
    return _CHECKSUM.pack(checksum(content)) + content
