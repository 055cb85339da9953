"""A request's body, gathered under the limits and then served, with no input or output of its own.

The ASGI app, the worker's HTTP protocol and gRPC's `LargeBatch` all drive it.
"""

import math
import weakref
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from lossd.errors import InvalidArgument, LossdError
from lossd.tensors import Buffer
from lossd_service.api import inflate
from lossd_service.api.form import Form
from lossd_service.api.ticket import Reply, Ticket

_PROMISE_SECONDS = 2  # how long a body that has not come yet keeps its memory
_SMALL_BODY = 64 << 10


class Exchange:
    """Admits a request, gathers its body and serves it. The caller checks access and closes the ticket."""

    def __init__(self, ticket: Ticket, form: Form, size: int) -> None:
        """`size` is that of the body, or 0 if it comes in chunks."""
        self.ticket, self._form, self.size = ticket, form, size
        self.received = 0
        self._body: Buffer = b""
        self._is_compressed = False
        headers = ticket.headers
        if b"content-encoding" in headers and headers[b"content-encoding"].lower() != b"identity":
            if not (form.takes_compressed and headers[b"content-encoding"].lower() in inflate.ENCODINGS):
                raise InvalidArgument("this Content-Encoding is not supported; send the body uncompressed")
            self._is_compressed = True
        ticket.gateway.limits.check_request(size, form.is_json)
        # Room for the reply is taken now, so that overload is found before the body is read, not after.
        ticket.admit(size * (form.request_cost + (ticket.operation != "loss")))
        self._promised = size > 0
        if size > _SMALL_BODY:
            ticket.gateway.loop.call_later(_PROMISE_SECONDS, _end_promise, weakref.ref(self))
        self.is_plain = not self._is_compressed and b"lossd-timeout" not in headers  # it only gathers a body
        if b"lossd-timeout" in headers:
            ticket.limit_time(_seconds(headers[b"lossd-timeout"]))

    def feed(self, chunk: bytes) -> None:
        if len(chunk) == self.size:
            self._body, self.received = chunk, self.size
        elif self.size:
            self.space()[: len(chunk)] = chunk
            self.advance(len(chunk))
        elif chunk:
            self.ticket.gateway.limits.check_request(self.received + len(chunk), self._form.is_json)
            self._body = self._body or bytearray()
            self._body += chunk  # type: ignore[operator]
            self.advance(len(chunk))

    def space(self) -> memoryview:
        """Where the rest of a body of known size goes."""
        if not self._body:
            pad = -self._form.data_start % 16
            self._body = np.empty(pad + self.size, np.uint8).data[pad:]  # a bytearray would touch its pages
        return memoryview(self._body)[self.received :]

    def advance(self, count: int) -> None:
        self.received += count
        if self.ticket.error is not None:
            raise self.ticket.error
        if not self._promised:
            self.ticket.hold(self.received * self._form.request_cost)

    def end_promise(self) -> None:
        """Lets a slow sender hold only what it has sent, lest a few idle connections fill the budget."""
        if self._promised and not self.ticket.closed:
            self._promised = False
            with suppress(LossdError):  # the next chunk will raise it again
                self.advance(0)

    def serve(self, done: Callable[[Reply], None]) -> None:
        ticket, form, body, self._body, self._promised = self.ticket, self._form, self._body, b"", False
        if self._is_compressed:
            inflate.serve_inflated(ticket, form, body, done)
        else:
            ticket.serve(form, body, done)


def _end_promise(reference: "weakref.ref[Exchange]") -> None:
    if exchange := reference():
        exchange.end_promise()


def _seconds(text: bytes) -> float:
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise InvalidArgument("the header Lossd-Timeout must be a number of seconds above 0")
