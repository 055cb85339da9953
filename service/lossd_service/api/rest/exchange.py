"""A request for calls, from its headers to its reply, with no input or output of its own.

The ASGI app drives it, and so does the worker's HTTP protocol, which saves a task for each request.
"""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lossd.errors import InvalidArgument, LossdError, Unauthenticated, Unavailable
from lossd.tensors import Buffer
from lossd_service.api.access import Headers
from lossd_service.api.form import Form
from lossd_service.api.oip import rest_form as oip
from lossd_service.api.rest import inflate
from lossd_service.api.rest.forms import JSON, batch_form, one_call
from lossd_service.api.rest.json_replies import encode_error
from lossd_service.api.ticket import Reply, Ticket

_PROMISE_SECONDS = 2  # how long a body that has not come yet keeps its memory
_SMALL_BODY = 64 << 10
SLICE = 512 << 10  # of a large body or reply, moved before other requests get a turn


class Route(NamedTuple):
    operation: str
    loss: str
    version: str = ""


@dataclass(slots=True)
class Response:
    status: int
    content_type: str
    headers: tuple[tuple[bytes, bytes], ...]  # all but the type, the length and the request's id
    pieces: list[Buffer]
    error: LossdError | None = None

    def slices(self) -> Iterator[Buffer]:
        for piece in self.pieces:
            view = memoryview(piece)
            for start in range(0, len(view), SLICE):
                yield view[start : start + SLICE]


@lru_cache(maxsize=256)
def find_route(path: str) -> Route | None:
    """The route of a POST to this path, if it is for calls."""
    match path.split("/"):
        case ["", "v1", "loss" | "gradient" as operation, loss] if loss:
            return Route(operation, loss)
        case ["", "v1", "batch"]:
            return Route("batch", "")
        case ["", "v2", "models", loss, "infer"]:
            return Route("infer", loss)
        case ["", "v2", "models", loss, "versions", version, "infer"]:
            return Route("infer", loss, version)
    return None


def error_response(error: LossdError, operation: str = "") -> Response:
    encode = oip.encode_error if operation in ("infer", "oip") else encode_error
    headers: tuple[tuple[bytes, bytes], ...] = ((b"x-content-type-options", b"nosniff"),)
    if isinstance(error, Unavailable):
        headers += ((b"retry-after", b"1"),)
    elif isinstance(error, Unauthenticated):
        headers += ((b"www-authenticate", b"Bearer"),)
    return Response(error.http_status, JSON, headers, [encode(error)], error)


def response_of(reply: Reply, ticket: Ticket, form: Form) -> Response:
    if isinstance(reply, LossdError):
        return error_response(reply, ticket.operation)
    return Response(200, form.content_type, form.headers, reply)


def declared_size(headers: Headers) -> int:
    """The length of the body, or 0 if it comes in chunks."""
    return 0 if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))


def choose_form(route: Route, query: bytes, ticket: Ticket) -> Form:
    headers = ticket.headers
    if route.operation == "infer":
        return oip.Infer(route.loss, route.version, query, headers, ticket.gateway.limits)
    content_type = headers.get(b"content-type", b"")
    if route.operation == "batch":
        return batch_form(query, content_type)
    return one_call(
        route.loss, route.operation == "gradient", query, content_type, headers.get(b"accept", b"")
    )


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
