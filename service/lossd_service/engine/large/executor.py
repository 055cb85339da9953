"""Threads that run the blocks of large jobs, one block of each in turn."""

import asyncio
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import numpy as np
import torch

from lossd_service.losses.checkpoints import stop_if_cancelled

from ..job import Job

Item = TypeVar("Item")
T = TypeVar("T")


def yield_to_the_loop() -> None:
    """With every core busy, the loop then goes before this thread, and before any that it starts."""
    if sys.platform == "linux":  # elsewhere a priority is the whole process's
        os.nice(5)


class Executor:
    def __init__(self, threads: int) -> None:
        self._queue: queue.SimpleQueue[Callable[[], bool] | None] = queue.SimpleQueue()
        self._threads = threads
        for _ in range(threads):
            threading.Thread(target=self._serve, name="lossd-blocks", daemon=True).start()

    async def fold(
        self,
        job: Job,
        work: Callable[[Item], T],
        items: Iterable[Item],
        add: Callable[[T], object],
        lanes: int,
    ) -> None:
        """Works on `lanes` items at a time, and adds their results in order, so that rounding never varies.

        With no lanes it all happens on the loop. The earliest item's exception is the one raised.
        """
        job.stop_if_cancelled()
        if not lanes:
            with np.errstate(all="ignore"):
                for item in items:
                    add(work(item))
            return
        fold = _Fold(job, work, items, add, lanes)
        for _ in range(lanes):
            self._queue.put(fold.advance)
        await fold.finished
        if fold.failures:
            raise fold.failures.pop(min(fold.failures))
        job.stop_if_cancelled()

    async def run(self, job: Job, work: Callable[[], T], on_thread: bool = True) -> T:
        results: list[T] = []
        await self.fold(job, lambda _: work(), [None], results.append, int(on_thread))
        return results[0]

    def close(self) -> None:
        for _ in range(self._threads):
            self._queue.put(None)

    @np.errstate(all="ignore")
    def _serve(self) -> None:
        torch.set_num_threads(1)
        yield_to_the_loop()
        while advance := self._queue.get():
            if advance():
                self._queue.put(advance)
            del advance  # an idle thread must not keep a job's tensors alive


class _Fold(Generic[Item, T]):
    def __init__(
        self,
        job: Job,
        work: Callable[[Item], T],
        items: Iterable[Item],
        add: Callable[[T], object],
        lanes: int,
    ) -> None:
        self._job, self._work, self._items, self._add, self._lanes = job, work, enumerate(items), add, lanes
        self._lock = threading.Lock()
        self._waiting: dict[int, T] = {}  # results that came before their turn
        self._added = 0
        self.failures: dict[int, Exception] = {}
        self.finished = asyncio.get_running_loop().create_future()

    def advance(self) -> bool:
        """Runs the next item, and tells whether this lane goes on."""
        with self._lock:
            entry = None if self._job.error or self.failures else next(self._items, None)
            self._lanes -= entry is None
            is_last = not self._lanes
        if entry is not None:
            self._run(*entry)
        elif is_last and not self.finished.get_loop().is_closed():
            self.finished.get_loop().call_soon_threadsafe(self._finish)
        return entry is not None

    def _run(self, index: int, item: Item) -> None:
        token = stop_if_cancelled.set(self._job.stop_if_cancelled)
        try:
            self._waiting[index] = self._work(item)
            with self._lock:
                while self._added in self._waiting:
                    self._add(self._waiting.pop(self._added))
                    self._added += 1
        except Exception as error:
            self.failures[index] = error
        stop_if_cancelled.reset(token)

    def _finish(self) -> None:
        if not self.finished.done():
            self.finished.set_result(None)
