"""Calls served straight from the parser's callbacks.

ASGI costs a task and several dictionaries a request, and copies a body three times. So the usual request for
calls is answered here, through the same `Exchange` that the ASGI app uses. One that is pipelined, expects
`100 Continue` or has an escaped path is left to uvicorn and the app.
"""

from collections.abc import Iterator
from functools import lru_cache

from lossd.errors import LossdError
from lossd.tensors import Buffer
from lossd_service.api.rest.exchange import Exchange, Response, Route, choose_form, error_response, find_route
from lossd_service.api.ticket import Cancelled, Ticket
from lossd_service.server.http_guards import GuardedProtocol

_ONE_WRITE = 64 << 10


class _Call:
    """Stands in for uvicorn's request cycle, so that its pipelining and shutdown wait for this call too."""

    response_complete = False
    exchange: Exchange | None = None  # while the body is being read
    unsent: Iterator[Buffer] | None = None
    error: LossdError | None = None

    def __init__(self, ticket: Ticket, keep_alive: bool) -> None:
        self.ticket = ticket
        self.keep_alive = keep_alive


@lru_cache(maxsize=256)
def _find(url: bytes) -> tuple[Route, bytes] | None:
    path, _, query = url.partition(b"?")
    route = None if b"%" in path or b"#" in url else find_route(path.decode("latin-1"))
    return route and (route, query)


class CallProtocol(GuardedProtocol):
    _call: _Call | None = None

    def start_request(self, is_next: bool) -> None:
        parser, gateway = self.parser, self.gateway
        found = (
            is_next and not self.expect_100_continue and parser.get_method() == b"POST" and _find(self.url)
        )
        if not found:
            super().start_request(is_next)
            return
        (route, query), headers = found, dict(self.headers)
        ticket = gateway.open("rest", route.operation, headers, route.loss)
        keep_alive = parser.should_keep_alive() and parser.get_http_version() == "1.1"
        self.cycle = self._call = call = _Call(ticket, True)
        try:
            gateway.access.check(headers)
            call.exchange = Exchange(ticket, choose_form(route, query, ticket))
        except Exception as fault:
            self._refuse(call, fault)
        call.keep_alive = keep_alive

    def take_body(self, body: bytes) -> None:
        call = self._call
        if call is not self.cycle:
            super().take_body(body)
        elif call and call.exchange:
            try:
                call.exchange.feed(body)
            except Exception as fault:
                self._refuse(call, fault)

    def end_body(self) -> None:
        call = self._call
        if call is not self.cycle:
            super().end_body()
        elif call and call.exchange:
            exchange, call.exchange = call.exchange, None
            exchange.serve(self._respond)

    def on_stall(self) -> None:
        if self._call and self._call.exchange:
            self._call.keep_alive = False
            self._refuse(self._call, self.gateway.limits.stalled())
        else:
            super().on_stall()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.loop.call_soon(self._write_more)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._call:
            self._call.ticket.close(self._call.error or Cancelled())
        if isinstance(self.cycle, _Call):
            self.cycle = None
        self._call = None
        super().connection_lost(exc)

    def _refuse(self, call: _Call, fault: Exception) -> None:
        self._respond(error_response(call.ticket.explain(fault), call.ticket.operation))

    def _respond(self, response: Response) -> None:
        call = self._call
        if call is None or self.transport.is_closing():
            return
        call.exchange, call.error = None, response.error
        size = sum(map(len, response.pieces))
        closing = b"" if call.keep_alive else b"connection: close\r\n"
        head = self.head_of(response, size, b"x-request-id: %b\r\n%b" % (call.ticket.id, closing))
        if size > _ONE_WRITE:
            self.transport.write(head)
            call.unsent = response.slices()
            self._write_more()
            return
        self.transport.write(b"".join([head, *response.pieces]))
        if self.flow.write_paused:
            call.unsent = iter(())
        else:
            self._finish(call)

    def _write_more(self) -> None:
        """Writes a slice a turn, and keeps the ticket open until a slow reader has had them all."""
        call = self._call
        if call is None or call.unsent is None or self.flow.write_paused or self.transport.is_closing():
            return
        piece = next(call.unsent, None)
        if piece is None:
            self._finish(call)
        else:
            self.quiet_checks = 0
            self.transport.write(piece)
            self.loop.call_soon(self._write_more)

    def _finish(self, call: _Call) -> None:
        self._call, call.unsent, call.response_complete = None, None, True
        call.ticket.close(call.error)
        if not call.keep_alive:
            self.transport.close()
        self.on_response_complete()
