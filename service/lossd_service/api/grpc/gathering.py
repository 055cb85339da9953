"""Lets small messages that arrive together reach the batcher together.

grpcio hands over one RPC every few turns of the loop, however many are waiting, so the batcher would compute
each alone. Messages are held for as long as more keep coming. That is counted in turns, so a lone
caller loses only microseconds.
"""

import asyncio
from functools import partial
from time import monotonic

from lossd.errors import LossdError
from lossd.tensors import Buffer
from lossd_service.api.form import Form
from lossd_service.api.ticket import Reply, Ticket

_QUIET_TURNS = 8  # for a lone message; it is worth waiting longer in a crowd
_QUIET_SECONDS = 0.0007  # for when other work makes the turns long
_MOST_MESSAGES = 32
_SMALL_MESSAGE = 16 << 10


class Gathering:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiting: list[tuple[Ticket, Form, bytes, asyncio.Future[Reply]]] = []
        self._quiet_turns, self._latest = 0, 0.0

    async def answer(self, ticket: Ticket, form: Form, message: bytes) -> list[Buffer]:
        future: asyncio.Future[Reply] = self._loop.create_future()
        if len(message) > _SMALL_MESSAGE:
            _serve(ticket, form, message, future)
        else:
            if not self._waiting:
                self._loop.call_soon(self._turn)
            self._waiting.append((ticket, form, message, future))
            self._quiet_turns, self._latest = 0, monotonic()
        reply = await future
        if isinstance(reply, LossdError):
            raise reply
        return reply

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
        for entry in waiting:
            _serve(*entry)


def _serve(ticket: Ticket, form: Form, message: bytes, future: asyncio.Future[Reply]) -> None:
    if not future.cancelled():
        ticket.serve(form, message, partial(settle, future))


def settle(future: asyncio.Future[Reply], reply: Reply) -> None:
    if not future.cancelled():
        future.set_result(reply)
