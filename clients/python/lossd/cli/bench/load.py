"""Sends calls by a number of callers or at a fixed rate, and tallies what comes of them."""

import asyncio
import itertools
import time
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lossd import AsyncClient
from lossd.cli.bench.probe import Probe
from lossd.errors import LossdError, Unavailable

WRONG = "WRONG_REPLY"
UNSENT = "NOT_SENT"
_MAX_OPEN_CALLS = 10_000
_MAX_OPEN_BYTES = 2 << 30
_PAUSE_AFTER_REFUSAL = 0.01


@dataclass
class Tally:
    latencies: array = field(default_factory=lambda: array("d"))  # of the right replies, in seconds
    failures: Counter[str] = field(default_factory=Counter)  # by code
    first_messages: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    busy: float = 0.0  # the share of a core that sending and checking took

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds

    def percentile(self, percent: float) -> float | None:
        """In milliseconds."""
        return (
            1e3 * float(np.percentile(self.latencies, percent, method="higher")) if self.latencies else None
        )

    def fail(self, code: str, message: str, calls: int = 1) -> None:
        self.failures[code] += calls
        self.first_messages.setdefault(code, message)


class Load:
    """One step of a load test. `tally` may be read while it runs."""

    def __init__(self, clients: Sequence[AsyncClient], probes: Sequence[Probe], seconds: float) -> None:
        self.tally = Tally()
        self._clients = clients
        self._probes: Iterator[Probe] = itertools.cycle(probes)
        self._seconds = seconds

    async def by_callers(self, callers: int) -> Tally:
        """Each caller sends its next call when the last is answered."""
        self._begin()

        async def caller(client: AsyncClient) -> None:
            while (now := time.perf_counter()) < self._end:
                if not await self._send(client, next(self._probes), now):
                    await asyncio.sleep(_PAUSE_AFTER_REFUSAL)

        await asyncio.gather(*(caller(self._clients[i % len(self._clients)]) for i in range(callers)))
        return self._finish()

    async def at_rate(self, rate: float) -> Tally:
        """Calls fall due evenly. One that must wait to be sent is late by that wait."""
        self._begin()
        total = max(1, round(rate * self._seconds))
        open_calls: dict[asyncio.Task[Any], int] = {}
        open_bytes = 0
        room = asyncio.Event()

        def close(task: asyncio.Task[Any]) -> None:
            nonlocal open_bytes
            open_bytes -= open_calls.pop(task)
            room.set()

        for number, client, probe in zip(range(total), itertools.cycle(self._clients), self._probes):
            due = self._start + number / rate
            if (early := due - time.perf_counter()) > 0:
                await _sleep(early)
            while len(open_calls) >= _MAX_OPEN_CALLS or open_bytes >= _MAX_OPEN_BYTES:
                room.clear()
                await room.wait()
            if time.perf_counter() > self._end + 1:
                self.tally.fail(UNSENT, "too many earlier calls were still open", total - number)
                break
            task = asyncio.create_task(self._send(client, probe, due))
            open_calls[task] = probe.size
            open_bytes += probe.size
            task.add_done_callback(close)
        await asyncio.gather(*open_calls, _sleep(self._end - time.perf_counter()))
        return self._finish()

    def stop(self) -> None:
        """Callers finish their calls and send no more."""
        self._end = time.perf_counter()

    async def _send(self, client: AsyncClient, probe: Probe, due: float) -> bool:
        """False if the server had no room, or could not be reached."""
        try:
            result = await probe.send(client)
        except LossdError as error:
            self.tally.fail(error.code, error.message)
            return not isinstance(error, Unavailable)
        latency = time.perf_counter() - due
        if probe.matches(result):
            self.tally.latencies.append(latency)
        else:
            self.tally.fail(WRONG, f"a reply of {probe.loss} differs from the same call's when sent alone")
        return True

    def _begin(self) -> None:
        self._start, self._cpu_start = time.perf_counter(), time.process_time()
        self._end = self._start + self._seconds

    def _finish(self) -> Tally:
        self.tally.seconds = time.perf_counter() - self._start
        self.tally.busy = (time.process_time() - self._cpu_start) / self.tally.seconds
        return self.tally


async def _sleep(seconds: float) -> None:
    """asyncio's timers are up to a millisecond late, which would count as latency. A thread's are finer."""
    wake = time.perf_counter() + seconds
    await asyncio.sleep(max(0, seconds - 0.002))
    if (left := wake - time.perf_counter()) > 0:
        await asyncio.to_thread(time.sleep, left)
