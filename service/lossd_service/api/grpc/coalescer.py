"""Lets small messages that arrive together reach the batcher together.

grpcio hands over one RPC every few turns of the loop, however many are waiting, so the batcher would compute
each alone. Messages are held for as long as more keep coming. That is counted in turns, so a lone
caller loses only microseconds.
"""

import asyncio
from collections.abc import Callable
from time import monotonic

from lossd_service.api.handler import Handler
from lossd_service.api.ticket import Reply, Ticket

_QUIET_TURNS = 8  # for a lone message; it is worth waiting longer in a crowd
_QUIET_SECONDS = 0.0007  # for when other work makes the turns long
_MOST_MESSAGES = 32
_SMALL_MESSAGE = 16 << 10


class Coalescer:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiting: list[tuple[Handler, Ticket, bytes, Callable[[Reply], None]]] = []
        self._quiet_turns, self._latest = 0, 0.0

    def serve(
        self, handler: Handler, ticket: Ticket, message: bytes, on_reply: Callable[[Reply], None]
    ) -> None:
        """As `handler.serve`."""
        if len(message) > _SMALL_MESSAGE:
            handler.serve(ticket, message, on_reply)
            return
        if not self._waiting:
            self._loop.call_soon(self._turn)
        self._waiting.append((handler, ticket, message, on_reply))
        self._quiet_turns, self._latest = 0, monotonic()

    def _turn(self) -> None:
        self._quiet_turns += 1
        count = len(self._waiting)
        is_quiet = (
            self._quiet_turns >= _QUIET_TURNS * min(count, 4) or monotonic() > self._latest + _QUIET_SECONDS
        )
        if not is_quiet and count < _MOST_MESSAGES:
            self._loop.call_soon(self._turn)
            return
        waiting, self._waiting = self._waiting, []
        for handler, ticket, message, on_reply in waiting:
            handler.serve(ticket, message, on_reply)
