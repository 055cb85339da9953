"""Bounds the memory and the time of messages that are still on their way.

grpcio gives a message only once it is whole, and tells neither its size nor its progress before that. lossd's
client declares the size, and is admitted by it. Other clients' messages show only as growth of the heap that
no ticket explains, so while any is arriving the heap is watched, and the newest are refused when it is full.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc

from lossd.errors import LossdError
from lossd_service.api.codecs.protobuf import MESSAGE_COST
from lossd_service.api.gateway import Gateway

_WATCH_EVERY = 0.05
_WATCH_CLOSELY = 0.008  # while a message of unknown size is due: a fast link brings megabytes a millisecond
_OVERLOAD_SECONDS = 1
_SIZE_PER_IDLE_TIMEOUT = 8 << 20  # a large message gets one more --idle-timeout for each of these


@dataclass(slots=True, eq=False)
class _Transfer:
    task: asyncio.Task[Any]
    size: int
    due: bool
    is_new_work: bool
    first_seen: float | None = None
    error: LossdError | None = None

    def refuse(self, error: LossdError) -> None:
        if self.error is None:
            self.error = error
            self.task.cancel()


class Transfers:
    def __init__(self, gateway: Gateway, heap_in_use: Callable[[], int]) -> None:
        self._gateway = gateway
        self._heap_in_use = heap_in_use
        self._transfers: dict[_Transfer, None] = {}  # oldest first
        self._watching = False
        self._floor: int | None = None  # the least heap since transfers began to linger

    async def read(
        self, context: grpc.aio.ServicerContext, size: int = 0, due: bool = True, is_new_work: bool = False
    ) -> Any:
        """The next message, of the declared `size`, or None. One that is not `due` may take forever."""
        message = await self._watched(context.read(), size, due, is_new_work)
        return None if message is grpc.aio.EOF else message

    async def write(self, context: grpc.aio.ServicerContext, message: bytes) -> None:
        """Gives a caller that does not read as long as one that does not write."""
        await self._watched(context.write(message), len(message) or 1, due=True, is_new_work=False)

    async def _watched(self, operation: Awaitable[Any], size: int, due: bool, is_new_work: bool) -> Any:
        task = asyncio.current_task()
        assert task is not None
        transfer = _Transfer(task, size, due, is_new_work)
        self._transfers[transfer] = None
        if not self._watching:
            self._watch_later()
        try:
            return await operation
        except asyncio.CancelledError:
            if transfer.error is None or task.uncancel():
                raise
            raise transfer.error from None
        finally:
            del self._transfers[transfer]

    def _watch_later(self) -> None:
        self._watching = bool(self._transfers)
        if self._watching:
            closely = any(transfer.due and not transfer.size for transfer in self._transfers)
            self._gateway.loop.call_later(_WATCH_CLOSELY if closely else _WATCH_EVERY, self._watch)

    def _watch(self) -> None:
        now, limits = time.monotonic(), self._gateway.limits
        self._watch_later()
        unexplained = self._measure()
        lingering = [transfer for transfer in self._transfers if transfer.first_seen is not None]
        for transfer in self._to_refuse([t for t in lingering if not t.size], unexplained, now):
            transfer.refuse(self._gateway.budget.overloaded())
        for transfer in self._transfers:
            transfer.first_seen = transfer.first_seen or now
            allowed = limits.idle_timeout * (1 + (transfer.size or unexplained) / _SIZE_PER_IDLE_TIMEOUT)
            if transfer.due and now - transfer.first_seen > min(
                allowed, max(limits.timeout, limits.idle_timeout)
            ):
                transfer.refuse(limits.stalled())
        if not lingering:
            self._floor = self._heap_in_use() if self._transfers else None

    def _to_refuse(self, unsized: list[_Transfer], unexplained: int, now: float) -> list[_Transfer]:
        if unexplained > self._allowance():
            return unsized[len(unsized) // 2 :]
        if now - self._gateway.budget.last_overload < _OVERLOAD_SECONDS:
            return [transfer for transfer in unsized if transfer.is_new_work][1:]  # they would find no room
        return []

    def _measure(self) -> int:
        if self._floor is None or not self._transfers:
            return 0
        heap = self._heap_in_use()
        self._floor = min(self._floor, heap)
        return max(0, heap - self._floor - self._gateway.budget.held)

    def _allowance(self) -> int:
        """This worker's part of the free budget, but enough for the largest message if there is room."""
        budget = self._gateway.budget
        largest = self._gateway.limits.max_request_size * 3 // 2
        return max(budget.room // (MESSAGE_COST * len(budget.shares)), min(largest, budget.room // 2))
