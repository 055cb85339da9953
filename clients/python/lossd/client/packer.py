"""Small calls made at the same time share a message. There is no timer, so a lone call never waits."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import NamedTuple

from lossd.client.request import Request
from lossd.client.threads import Threads
from lossd.errors import DeadlineExceeded
from lossd.result import Outcome

MAX_PACK_CALLS = 128
MAX_PACK_SIZE = 1 << 20
_LANES = 2  # packs under way at once: the server computes one while the client reads the other


class _Waiting(NamedTuple):
    requests: list[Request]
    size: int
    deadline: float
    future: Future[list[Outcome]]


class Packer:
    def __init__(self, exchange: Callable[[list[Request], float], list[Outcome]]) -> None:
        self._exchange = exchange
        self._waiting: deque[_Waiting] = deque()
        self._taking = threading.Lock()
        self._alone = threading.Lock()
        self._lanes = Threads(_LANES)

    def call(self, request: Request, deadline: float) -> Outcome:
        """The first caller sends from its own thread. Those who come meanwhile are packed."""
        if self._waiting or not self._alone.acquire(blocking=False):
            return self.submit([request], request.size, deadline).result()[0]
        try:
            return self._exchange([request], deadline)[0]
        finally:
            self._alone.release()

    def submit(self, requests: list[Request], size: int, deadline: float) -> Future[list[Outcome]]:
        future: Future[list[Outcome]] = Future()
        self._waiting.append(_Waiting(requests, size, deadline, future))
        self._lanes.run(self._send_waiting)
        return future

    def close(self) -> None:
        self._lanes.close()

    def _send_waiting(self) -> None:
        while pack := self._take():
            try:
                self._send(pack)
            except Exception as error:
                for waiting in pack:
                    with suppress(InvalidStateError):
                        waiting.future.set_exception(error)

    def _take(self) -> list[_Waiting]:
        pack: list[_Waiting] = []
        calls = size = 0
        with self._taking:
            while self._waiting:
                calls, size = calls + len(self._waiting[0].requests), size + self._waiting[0].size
                if pack and (calls > MAX_PACK_CALLS or size > MAX_PACK_SIZE):
                    break
                waiting = self._waiting.popleft()
                if not waiting.future.cancelled():
                    pack.append(waiting)
        return pack

    def _send(self, pack: list[_Waiting]) -> None:
        deadline = min(waiting.deadline for waiting in pack)
        outcomes = self._exchange([request for waiting in pack for request in waiting.requests], deadline)
        start = 0
        for waiting in pack:
            own = outcomes[start : start + len(waiting.requests)]
            start += len(own)
            if waiting.deadline > deadline and any(isinstance(outcome, DeadlineExceeded) for outcome in own):
                with self._taking:  # the time that ran out was a neighbour's
                    self._waiting.appendleft(waiting)
            else:
                with suppress(InvalidStateError):  # cancelled meanwhile
                    waiting.future.set_result(own)
