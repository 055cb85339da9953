"""Takes rows to the disk: one sync for all the small requests that wait, and merges behind them."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from lossd.errors import LossdError, NotFound
from lossd_service.runs.disk import merging
from lossd_service.runs.disk.folder import Folder
from lossd_service.runs.disk.journal import Head
from lossd_service.runs.rows import NewRows, table_of
from lossd_service.store import StoreFull

Done = Callable[[Exception | None], None]
_Waiting = list[tuple[NewRows, Done]]
_Stored = tuple[list[Exception | None], Head | None]

_PAUSE_AFTER_FAILED_MERGE = 10

log = logging.getLogger("lossd")


class Writer:
    """There is no timer: a sync takes what came during the last one, so a lone caller never waits."""

    def __init__(self, threads: Executor) -> None:
        self._loop = asyncio.get_running_loop()
        self._threads = threads
        self._merger = ThreadPoolExecutor(1, "lossd-merge")
        self._waiting: dict[Path, _Waiting] = {}  # for each run that is being written
        self._merging: set[Path] = set()

    def add(self, folder: Folder, rows: NewRows, done: Done) -> None:
        """Calls `done` once, later, on the event loop: when the rows are on disk, or with the error."""
        if not rows.is_small:
            self._start(folder, [(rows, done)], takes_turns=False)
        elif folder.path in self._waiting:
            self._waiting[folder.path].append((rows, done))
        else:
            self._waiting[folder.path] = [(rows, done)]
            self._loop.call_soon(self._take_turn, folder)

    def tidy(self, folder: Folder) -> None:
        self._merger.submit(merging.tidy, folder)

    def close(self) -> None:
        self._merger.shutdown(wait=False, cancel_futures=True)

    def _take_turn(self, folder: Folder) -> None:
        group = []
        for rows, done in self._waiting.pop(folder.path):
            if rows.is_wanted:
                group.append((rows, done))
            else:
                done(None)
        if group:
            self._waiting[folder.path] = []
            self._start(folder, group, takes_turns=True)

    def _start(self, folder: Folder, group: _Waiting, takes_turns: bool) -> None:
        stored = self._loop.run_in_executor(self._threads, _store, folder, [rows for rows, _ in group])
        stored.add_done_callback(partial(self._finish, folder, group, takes_turns))

    def _finish(
        self, folder: Folder, group: _Waiting, takes_turns: bool, stored: asyncio.Future[_Stored]
    ) -> None:
        errors, head = stored.result()
        if takes_turns:
            self._loop.call_soon(self._take_turn, folder)
        if head and merging.is_due(head) and folder.path not in self._merging:
            self._merging.add(folder.path)
            merged = self._loop.run_in_executor(self._merger, _merge, folder)
            merged.add_done_callback(partial(self._finish_merge, folder))
        for (_, done), error in zip(group, errors, strict=True):
            done(error)

    def _finish_merge(self, folder: Folder, merged: asyncio.Future[bool]) -> None:
        pause = 0 if merged.cancelled() or merged.result() else _PAUSE_AFTER_FAILED_MERGE
        self._loop.call_later(pause, self._merging.discard, folder.path)


def _store(folder: Folder, group: list[NewRows]) -> _Stored:
    """Stores the requests together. If they are refused, it halves them until each has its own answer."""
    try:
        table = table_of(group)
        return [None] * len(group), folder.append(table) if len(table) else None
    except Exception as error:
        if isinstance(error, StoreFull):  # a client tells by the field that a smaller request would not help
            error.field = "run"
        if len(group) == 1 or not isinstance(error, LossdError):
            return [error] * len(group), None
    half = len(group) // 2
    (first, head), (second, later_head) = _store(folder, group[:half]), _store(folder, group[half:])
    return first + second, later_head or head


def _merge(folder: Folder) -> bool:
    try:
        merging.merge(folder)
    except NotFound:
        pass
    except Exception:
        log.exception("merging a run's files failed; its rows are unharmed")
        return False
    return True
