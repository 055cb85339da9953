"""uvicorn's HTTP protocol, with the limits that it lacks."""

import asyncio
from collections import deque
from functools import lru_cache
from typing import Any

import httptools
import uvicorn
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.server import ServerState

from lossd.errors import InvalidArgument, LossdError, ResourceExhausted
from lossd_service.api.gateway import Gateway
from lossd_service.api.limits import MAX_HEADERS_SIZE, in_units
from lossd_service.api.rest.requests import declared_size
from lossd_service.api.rest.responses import Response, error_response

Header = tuple[bytes, bytes]

_CHECKS_PER_TIMEOUT = 8
_LARGE_BODY = 1 << 20
_TIME_TO_GIVE_UP = 0.1  # for the sender of a large body to notice its refusal


class _Flow(FlowControl):
    """Reads nothing while requests are queued, so that a pipeline cannot grow without end."""

    def __init__(self, transport: asyncio.Transport, pipeline: deque[Any]) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if self.read_paused and not self._pipeline and not self._transport.is_closing():
            super().resume_reading()


class GuardedProtocol(HttpToolsProtocol):
    """Caps headers, closes stalled connections, and lets a refusal reach a caller who is still sending."""

    cycle: Any

    def __init__(self, gateway: Gateway, config: uvicorn.Config, state: ServerState) -> None:
        super().__init__(config, state, {}, gateway.loop)
        self.gateway = gateway
        self.in_body = False  # between a request's headers and its end
        self.quiet_checks = 0  # since the last progress
        self._fed = 0  # bytes that have not led to a complete head or a piece of a body
        self._unsent = 0
        self._close_after_body = False
        self.is_broken = False
        self._running: Any = None  # the cycle being answered; `cycle` is the last one read

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport, self.pipeline)
        self._check_later()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        if self._running is not None and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.is_broken:
            return
        self._fed += len(data)
        try:
            while data:
                try:
                    self.parser.feed_data(data)
                    break
                except httptools.HttpParserUpgrade as upgrade:
                    data = self._without_upgrade() + data[upgrade.args[0] :]
            if self._fed > MAX_HEADERS_SIZE:
                raise _headers_too_large()
        except httptools.HttpParserError as fault:
            cause = fault.__context__
            self._give_up(
                cause if isinstance(cause, LossdError) else InvalidArgument("the request is not valid HTTP")
            )
        except LossdError as error:
            self._give_up(error)

    def on_headers_complete(self) -> None:
        if self._fed > MAX_HEADERS_SIZE and len(self._head()) > MAX_HEADERS_SIZE:
            raise _headers_too_large()
        self._fed = self.quiet_checks = 0
        if not self.parser.should_upgrade():
            self.in_body = True
            self.start_request(is_next=self.cycle is None or self.cycle.response_complete)
            # To close with the body unread would reset the connection, and lose an early reply.
            self._close_after_body = not self.cycle.keep_alive or not self.gateway.ready
            self.cycle.keep_alive = True

    def start_request(self, is_next: bool) -> None:
        super().on_headers_complete()
        if is_next:
            self._running = self.cycle

    def on_body(self, body: bytes) -> None:
        self._fed = 0
        if not self.cycle.response_complete:  # a body that is only discarded gets one timeout in all
            self.quiet_checks = 0
            self.take_body(body)

    def take_body(self, body: bytes) -> None:
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.in_body:
            self.in_body, self._fed = False, 0
            if self._close_after_body:
                self.shutdown()
            if not self.cycle.response_complete:
                self.end_body()

    def end_body(self) -> None:
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self.quiet_checks, self._running = 0, None
        if self.pipeline:
            self._running = self.pipeline[-1][0]
            super().on_response_complete()
            self.flow.resume_reading()
        elif self.in_body and declared_size(dict(self.headers)) > _LARGE_BODY:
            self.flow.pause_reading()  # discarding it would cost a good part of what serving it does
            self.loop.call_later(_TIME_TO_GIVE_UP, self.flow.resume_reading)
        elif self.flow.read_paused:
            self.flow.resume_reading()

    def resume_writing(self) -> None:
        self.quiet_checks = 0
        super().resume_writing()

    def head_of(self, response: Response, size: int, more: bytes) -> bytes:
        date = self.server_state.default_headers[0]
        start = _head_start(response.status, response.content_type, response.headers, date)
        return b"%bcontent-length: %d\r\n%b\r\n" % (start, size, more)

    def on_stall(self) -> None:
        if self._unsent or self.transport.is_closing():
            self.transport.abort()
        elif self.cycle is None or self.cycle.response_complete or self.is_broken:
            self.transport.close()  # otherwise a request is being served, under timeouts of its own

    def reset_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)

    def _check_later(self) -> None:
        self._timer = self.loop.call_later(
            self.gateway.limits.idle_timeout / _CHECKS_PER_TIMEOUT, self._check
        )

    def _check(self) -> None:
        self._check_later()
        unsent = self.transport.get_write_buffer_size()
        self.quiet_checks = self.quiet_checks + 1 if unsent == self._unsent else 0
        self._unsent = unsent
        if self.quiet_checks > _CHECKS_PER_TIMEOUT:
            self.on_stall()

    def _give_up(self, error: LossdError) -> None:
        """Ends a connection whose bytes can no longer be told apart into requests."""
        self.is_broken = True
        cycle = self.cycle
        if cycle is not None and not cycle.response_complete:
            if not self.in_body:
                cycle.keep_alive = False  # the good requests before it are still answered
            else:
                self.transport.close()
            return
        response = error_response(error)
        self.transport.write(self.head_of(response, len(response.pieces[0]), b"connection: close\r\n"))
        self.transport.write(response.pieces[0])
        if self.transport.can_write_eof():
            self.transport.write_eof()
        else:
            self.transport.close()

    def _without_upgrade(self) -> bytes:
        """Java's client offers HTTP/2 with every request, and the parser then skips the body."""
        kept = [header for header in self.headers if header[0] not in (b"upgrade", b"connection")]
        if len(kept) == len(self.headers):
            raise InvalidArgument("this server is not a proxy")
        self.headers = kept
        head = self._head()
        self.reset_parser()
        return head

    def _head(self) -> bytes:
        start = b"%b %b HTTP/%b\r\n" % (
            self.parser.get_method(),
            self.url,
            self.parser.get_http_version().encode(),
        )
        return b"".join([start, *(b"%b: %b\r\n" % header for header in self.headers), b"\r\n"])


@lru_cache(maxsize=64)
def _head_start(status: int, content_type: str, headers: tuple[Header, ...], date: Header) -> bytes:
    lines = date, (b"content-type", content_type.encode()), *headers
    return STATUS_LINE[status] + b"".join(b"%b: %b\r\n" % line for line in lines)


def _headers_too_large() -> LossdError:
    return ResourceExhausted(f"the headers are over the fixed limit of {in_units(MAX_HEADERS_SIZE)}")
