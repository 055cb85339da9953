"""Threads that run the blocks of large jobs, one block of each in turn."""

import asyncio
import os
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from .job import Job

Item = TypeVar("Item")
T = TypeVar("T")

_YIELDING = 5 if sys.platform == "linux" else 0  # with every core on large calls, the loop goes first


class Pool:
    def __init__(self, threads: int) -> None:
        self._queue: queue.SimpleQueue[Callable[[], bool] | None] = queue.SimpleQueue()
        self._threads = threads
        for _ in range(threads):
            threading.Thread(target=self._serve, name="lossd-blocks", daemon=True).start()

    async def map(self, job: Job, work: Callable[[Item], T], items: Sequence[Item], lanes: int) -> list[T]:
        """Starts the items in order, `lanes` at a time. The earliest item's exception is the one raised."""
        if not items:
            return []
        batch = _Batch(job, work, items, min(lanes, len(items)))
        for _ in range(min(lanes, len(items))):
            self._queue.put(batch.advance)
        await batch.finished
        if batch.failures:
            raise batch.failures.pop(min(batch.failures))
        if job.error:
            raise job.error
        return batch.results

    def close(self) -> None:
        for _ in range(self._threads):
            self._queue.put(None)

    @np.errstate(all="ignore")
    def _serve(self) -> None:
        torch.set_num_threads(1)
        os.nice(_YIELDING)  # on Linux this is per thread
        while advance := self._queue.get():
            if advance():
                self._queue.put(advance)
            del advance  # an idle thread must not keep a job's tensors alive


class _Batch(Generic[Item, T]):
    def __init__(self, job: Job, work: Callable[[Item], T], items: Sequence[Item], lanes: int) -> None:
        self._job, self._work, self._items = job, work, enumerate(items)
        self._lanes = iter(range(lanes - 1))
        self.results: list[Any] = [None] * len(items)
        self.failures: dict[int, Exception] = {}
        self.finished = asyncio.get_running_loop().create_future()

    def advance(self) -> bool:
        """Runs the next item, and tells whether this lane goes on."""
        if not (self._job.error or self.failures) and (entry := next(self._items, None)):
            try:
                self.results[entry[0]] = self._work(entry[1])
            except Exception as error:
                self.failures[entry[0]] = error
            return True
        if next(self._lanes, None) is None and not self.finished.get_loop().is_closed():
            self.finished.get_loop().call_soon_threadsafe(self._finish)
        return False

    def _finish(self) -> None:
        if not self.finished.done():
            self.finished.set_result(None)
