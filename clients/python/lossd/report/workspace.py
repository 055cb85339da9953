"""The threads, memory, disk and time that an operation may use.

Rows are worked on in parts that fit the memory. Between two steps they are kept in memory while they fit,
and in a nameless file beyond that.
"""

import contextlib
import errno
import math
import os
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import IO, TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
import pyarrow as pa

from lossd.errors import DeadlineExceeded, ResourceExhausted
from lossd.report.rows import Source

if TYPE_CHECKING:
    import duckdb

Item = TypeVar("Item")
Made = TypeVar("Made")
Kept = Callable[[], pa.Table]  # gives back the rows that were kept

_KEPT_SHARE = 0.5  # of the memory, for rows between steps
_PART_SHARE = 0.25  # for the parts being worked on; the rest is the query engine's
_ENGINE_LEAST = 64 << 20
_LARGEST_PART = 1 << 20  # rows: NumPy holds the GIL through some steps, which must stay short


class Workspace:
    """`memory` is in bytes, `directory` takes what does not fit, and `deadline` is by `time.monotonic`."""

    def __init__(
        self,
        memory: int = 1 << 30,
        threads: int = 2,
        directory: str | os.PathLike[str] | None = None,
        deadline: float | None = None,
    ) -> None:
        self.memory, self.threads, self.directory = memory, threads, directory
        self._deadline = math.inf if deadline is None else deadline
        self._pool = ThreadPoolExecutor(threads, "lossd-report")
        self._lock = threading.RLock()  # a finalizer may run while it is held
        self._held = 0
        self._engines: set[duckdb.DuckDBPyConnection] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.interrupt()
        self._pool.shutdown(cancel_futures=True)

    def interrupt(self) -> None:
        """Ends the operation as its deadline would. Any thread may call it."""
        self._deadline = -math.inf
        with self._lock:
            for engine in self._engines:
                engine.interrupt()

    def check(self) -> None:
        if time.monotonic() > self._deadline:
            raise DeadlineExceeded("the report did not finish before its deadline")

    def part_rows(self, rows: int, row_bytes: float) -> int:
        """The rows of a part, which needs `row_bytes` for each while it is worked on.

        Small parts suit the cache, but every part hands a piece to every other, so they grow with the root.
        """
        fitting = self.memory * _PART_SHARE / self.threads / row_bytes
        return max(16, int(min(fitting, _LARGEST_PART, max(1 << 16, 48 * math.sqrt(rows)))))

    def map(self, function: Callable[[Item], Made], items: Iterable[Item]) -> Iterator[Made]:
        """The results in order, made on the threads and only a few ahead."""
        quiet = np.errstate(all="ignore")(function)  # NaN and infinity are results like any other
        running: deque[Future[Made]] = deque()
        try:
            for item in items:
                self.check()
                running.append(self._pool.submit(quiet, item))
                if len(running) > self.threads:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            for future in running:
                future.cancel()

    def shelf(self) -> "Shelf":
        return Shelf(self)

    def spool(self) -> "Spool":
        return Spool(self.shelf())

    def reserve(self, holder: object, size: int) -> bool:
        """Counts `size` bytes for as long as `holder` lives, if they fit."""
        with self._lock:
            if self._held + size > self.memory * _KEPT_SHARE:
                return False
            self._held += size
        weakref.finalize(holder, self._release, size)
        return True

    def _release(self, size: int) -> None:
        with self._lock:
            self._held -= size

    def query(self, sql: str, tables: Iterator[pa.Table]) -> Iterator[pa.RecordBatch]:
        """DuckDB's answer over `rows`, which is the tables, at least one and all of one schema."""
        import duckdb

        first = next(tables)
        failures: list[BaseException] = []

        def batches() -> Iterator[pa.RecordBatch]:
            try:
                yield from first.to_batches()
                for table in tables:
                    yield from table.to_batches()
            except Exception as error:  # DuckDB would pass on only its text
                failures.append(error)

        with self.engine() as engine:
            stream = pa.RecordBatchReader.from_batches(first.schema, batches())
            engine.register("rows", stream.__arrow_c_stream__())
            try:
                for batch in engine.sql(sql).to_arrow_reader(1 << 16):
                    if failures:
                        break
                    self.check()
                    yield batch
            except (duckdb.Error, OSError) as error:
                self.check()
                if isinstance(error, duckdb.OutOfMemoryException | duckdb.IOException):
                    raise ResourceExhausted(f"the report ran out of memory or disk: {error}") from error
                raise
            if failures:
                raise failures[0]

    @contextlib.contextmanager
    def engine(self) -> Iterator["duckdb.DuckDBPyConnection"]:
        """A DuckDB with no network, no extensions, and no files but those that it spills."""
        import duckdb

        memory = max(_ENGINE_LEAST * self.threads, int(self.memory * (1 - _KEPT_SHARE - _PART_SHARE)))
        with tempfile.TemporaryDirectory(prefix="lossd-report-", dir=self.directory) as spill:
            settings: dict[str, Any] = {
                "memory_limit": f"{memory}B",
                "threads": self.threads,
                "temp_directory": spill,
                "python_enable_replacements": False,
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
            }
            with duckdb.connect(config=settings) as engine:
                engine.execute("SET enable_external_access = false; SET lock_configuration = true")
                with self._lock:
                    self._engines.add(engine)
                try:
                    yield engine
                finally:
                    with self._lock:
                        self._engines.remove(engine)


class Shelf:
    """Keeps one step's rows for the next. Their memory and their file go when nothing refers to them."""

    def __init__(self, work: Workspace) -> None:
        self._work = work
        self._file: IO[bytes] | None = None
        self._end = 0
        self._lock = threading.Lock()

    def keep(self, rows: pa.Table) -> Kept:
        return self.keep_pieces(rows, [0, rows.num_rows])[0]

    def keep_pieces(self, rows: pa.Table, cuts: Sequence[int]) -> list[Kept]:
        """The rows between each cut and the next, which can be read back alone."""
        self._work.check()
        rows = rows.slice(0)  # an object of our own, whose life the reservation follows
        if self._work.reserve(rows, rows.nbytes):
            return [partial(rows.slice, start, stop - start) for start, stop in pairwise(cuts)]
        try:
            return [self._write(rows.slice(start, stop - start)) for start, stop in pairwise(cuts)]
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise ResourceExhausted("the disk has no room for the report's temporary rows") from error

    def _write(self, rows: pa.Table) -> Kept:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, rows.schema) as writer:
            writer.write_table(rows)
        content = memoryview(sink.getvalue())
        with self._lock:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._work.directory, buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            start, self._end = self._end, self._end + len(content)
        written = 0
        while written < len(content):
            written += os.pwrite(self._file.fileno(), content[written:], start + written)
        return partial(self._read, self._file.fileno(), start, len(content))

    def _read(self, descriptor: int, start: int, size: int) -> pa.Table:
        content = pa.allocate_buffer(size)
        os.preadv(descriptor, [content], start)
        return pa.ipc.open_stream(content).read_all()


class Spool:
    """Collects row tables as they are made, to be a source later."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._kept: list[Kept] = []
        self._rows = 0
        self._columns: dict[str, None] = {}

    def add(self, table: pa.Table) -> None:
        self._kept.append(self._shelf.keep(table))
        self._rows += table.num_rows
        self._columns.update(dict.fromkeys(table.schema.names))

    def source(self) -> Source:
        kept = list(self._kept)
        return Source(self._rows, list(self._columns), lambda names: (table() for table in kept))
