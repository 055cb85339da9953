"""Threads for the work that a caller does not do itself."""

import threading
from collections import deque
from collections.abc import Callable

_IDLE_SECONDS = 10


class Threads:
    """A pool that grows on demand and shrinks when idle.

    `ThreadPoolExecutor` would hold up the program's exit after Ctrl-C until a stuck call timed out, and
    would refuse work from a caller's thread that outlives the main one.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._threads: set[threading.Thread] = set()
        self._jobs: deque[Callable[[], None]] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._idle = 0
        self._closed = False

    def run(self, job: Callable[[], None]) -> None:
        with self._changed:
            self._jobs.append(job)
            if len(self._jobs) > self._idle and len(self._threads) < self._most:
                thread = threading.Thread(target=self._work, name="lossd", daemon=True)
                thread.start()
                self._threads.add(thread)
            self._changed.notify()

    def close(self) -> None:
        """The threads end once they have run out of jobs."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        while job := self._next_job():
            job()
            del job  # it may hold large arrays

    def _next_job(self) -> Callable[[], None] | None:
        with self._changed:
            if not (self._jobs or self._closed):
                self._idle += 1
                self._changed.wait(_IDLE_SECONDS)
                self._idle -= 1
            if self._jobs:
                return self._jobs.popleft()
            self._threads.discard(threading.current_thread())
            return None
