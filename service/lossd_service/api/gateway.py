"""What all interfaces share: the engine and the store behind one set of guards."""

import asyncio
import itertools
import os
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from lossd_service.api.access import Access, Headers
from lossd_service.api.budget import Budget
from lossd_service.api.limits import Limits
from lossd_service.api.ticket import Ticket
from lossd_service.engine import Engine, catalogue
from lossd_service.store import Store

UPLOAD_MEMORY = 4 << 20  # what an upload holds on its way to the disk

_is_plain_id = re.compile(rb"[\w.:/+=@-]{1,128}").fullmatch


class Gateway:
    """Every request gets a `Ticket` here, whatever its transport. Make it inside the running loop."""

    def __init__(
        self,
        engine: Engine,
        store: Store,
        limits: Limits,
        access: Access,
        budget: Budget | None = None,
        watchers: Iterable[Callable[[Ticket], None]] = (),
    ) -> None:
        """Each of `watchers` sees each ticket as it closes: that is how metrics, logs and traces plug in."""
        self.engine = engine
        self.store = store
        self.limits = limits
        self.access = access
        self.budget = budget or Budget(limits.max_pending_size)
        self.watchers = tuple(watchers)
        self.loop = asyncio.get_running_loop()
        # One thread, since a JSON parser takes many times the memory of its text.
        self.codec_thread = ThreadPoolExecutor(1, "lossd-codec")
        self.ready = True
        self.draining = asyncio.Event()
        self.admitted: dict[Ticket, None] = {}  # oldest first
        self.admissions = 0
        self.losses = frozenset(catalogue.names())
        self._timer: asyncio.TimerHandle | None = None
        self._ids = itertools.count(int.from_bytes(os.urandom(8)) | 1 << 63)

    def open(self, transport: str, operation: str, headers: Headers, loss: str | None = None) -> Ticket:
        """A ticket, to be closed exactly when the reply has left. `loss` is None unless it is for calls."""
        request_id = headers.get(b"x-request-id")
        if request_id is None or not _is_plain_id(request_id):
            request_id = b"%x" % next(self._ids)
        return Ticket(self, transport, operation, headers, loss, request_id)

    def track(self, ticket: Ticket) -> None:
        self.admitted[ticket] = None
        self.admissions += 1
        if self._timer is None:
            self._timer = self.loop.call_later(self.limits.timeout, self._expire)

    def _expire(self) -> None:
        """All calls have the same timeout, so one timer, set for the oldest, serves them all."""
        self._timer = None
        for ticket in list(self.admitted):
            left = ticket.started + self.limits.timeout - time.monotonic()
            if left > 0:
                self._timer = self.loop.call_later(max(left, 0.001), self._expire)
                return
            if ticket.loss is not None:  # an upload may take as long as it keeps moving
                ticket.stop(self.limits.timed_out())

    async def drain(self) -> None:
        """Refuses new work, and returns once all that was admitted has been answered."""
        self.ready = False
        self.draining.set()
        while self.admitted:
            await asyncio.sleep(0.01)
