"""The threads, memory, disk and time that an operation may use.

Rows are worked on in parts that fit the memory. Between two steps they lie on a shelf.
"""

import contextlib
import math
import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
import pyarrow as pa

from lossd.errors import DeadlineExceeded, ResourceExhausted
from lossd.report.rows import Source
from lossd.report.shelf import Kept, Shelf

if TYPE_CHECKING:
    import duckdb

Item = TypeVar("Item")
Made = TypeVar("Made")

_SHELF_SHARE = 0.5  # of the memory
_PART_SHARE = 0.25  # for the parts being worked on; the rest is the query engine's
_ENGINE_LEAST = 64 << 20  # for each of its threads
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
        self.shelf = Shelf(int(memory * _SHELF_SHARE), directory)
        self._deadline = math.inf if deadline is None else deadline
        self._pool = ThreadPoolExecutor(threads, "lossd-report")
        self._lock = threading.Lock()
        self._opened = contextlib.ExitStack()
        self._database: duckdb.DuckDBPyConnection | None = None
        self._engines: set[duckdb.DuckDBPyConnection] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.interrupt()
        self._pool.shutdown()
        self._opened.close()
        self.shelf.close()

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

        Small parts suit the cache, but every part hands a piece to every other. So they grow with the root
        of the rows, which keeps the time linear, and do so even where the memory is too small for it.
        """
        fitting = self.memory * _PART_SHARE / self.threads / row_bytes
        root = math.isqrt(rows) + 1
        return max(16 * root, int(min(fitting, _LARGEST_PART, max(1 << 16, 48 * root))))

    def map(self, function: Callable[[Item], Made], items: Iterable[Item]) -> Iterator[Made]:
        """The results in order, made on the threads and only a few ahead."""

        def quiet(item: Item) -> Made:
            with np.errstate(all="ignore"):  # NaN and infinity are results like any other
                return function(item)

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

    def spool(self) -> "Spool":
        return Spool(self.shelf)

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
            except (duckdb.OutOfMemoryException, duckdb.IOException, OSError) as error:
                raise ResourceExhausted(f"the report ran out of memory or disk: {error}") from error
            if failures:
                raise failures[0]

    @contextlib.contextmanager
    def engine(self) -> Iterator["duckdb.DuckDBPyConnection"]:
        """A connection to DuckDB, which has no network, no extensions, and no files but those it spills."""
        with self._lock:
            self._database = self._database or self._open_database()
            engine = self._database.cursor()
            self._engines.add(engine)
        try:
            yield engine
        except Exception:
            self.check()  # an interrupted query fails in DuckDB's own words
            raise
        finally:
            with self._lock:
                self._engines.remove(engine)
            engine.close()

    def _open_database(self) -> "duckdb.DuckDBPyConnection":
        import duckdb

        memory = max(_ENGINE_LEAST, int(self.memory * (1 - _SHELF_SHARE - _PART_SHARE)))
        spill = tempfile.TemporaryDirectory(prefix="lossd-report-", dir=self.directory)
        settings: dict[str, Any] = {
            "memory_limit": f"{memory}B",
            "threads": min(self.threads, memory // _ENGINE_LEAST),
            "temp_directory": self._opened.enter_context(spill),
            "python_enable_replacements": False,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
        }
        database = self._opened.enter_context(duckdb.connect(config=settings))
        return database.execute("SET enable_external_access = false; SET lock_configuration = true")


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
