"""Calls served straight from the connection's callbacks.

ASGI costs a task and several dictionaries a request, and copies a body three times. So the usual request for
calls is answered here, through the same `Ticket` and `Exchange` as in the ASGI app. One that is pipelined or
has an escaped path is left to uvicorn and the app.
"""

from functools import lru_cache
from typing import Any, NamedTuple

from lossd.errors import LossdError
from lossd.tensors import Buffer
from lossd_service.api.access import Headers
from lossd_service.api.exchange import Exchange
from lossd_service.api.form import Form
from lossd_service.api.rest.requests import Route, choose_form, declared_size, find_route
from lossd_service.api.rest.responses import SLICE, Response, error_response, response_of
from lossd_service.api.ticket import Cancelled, Reply, Ticket
from lossd_service.server.http_bodies import BodyReader, after_a_breath
from lossd_service.server.http_guards import GuardedProtocol

_WORTH_DIRECT_READS = 256 << 10


class _Request(NamedTuple):
    """What a parsed head asks for."""

    route: Route
    query: bytes
    headers: Headers


class _Call:
    """Stands in for uvicorn's request cycle, so that its pipelining and shutdown wait for this call too."""

    __slots__ = ("error", "exchange", "form", "keep_alive", "response_complete", "ticket", "unsent")

    form: Form

    def __init__(self, ticket: Ticket) -> None:
        self.ticket = ticket
        self.keep_alive = True
        self.response_complete = False
        self.exchange: Exchange | None = None  # while the body is being read
        self.unsent: list[Buffer] | None = None  # the reply's slices, last first
        self.error: LossdError | None = None


@lru_cache(maxsize=256)
def _find(url: bytes) -> tuple[Route, bytes] | None:
    path, _, query = url.partition(b"?")
    route = None if b"%" in path or b"#" in url else find_route(path.decode("latin-1"))
    return route and (route, query)


class CallProtocol(GuardedProtocol):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._call: _Call | None = None
        self._messages_begun = 0
        self._is_between_messages = True
        self._repeatable: _Request | None = None  # the last request, if all that it needed was its body
        # Its head, before and after its length, if it came whole with its body and nothing has since.
        self._known: tuple[bytes, bytes, _Request] | None = None

    def data_received(self, data: bytes) -> None:
        if self._known is not None and self._call is None and self._serve_known(data, self._known):
            return
        was_between, begun = self._is_between_messages, self._messages_begun
        self._known = None
        super().data_received(data)
        call = self._call
        if call is None or call is not self.cycle or self.is_broken:
            return
        if call.exchange:
            if (left := call.exchange.size - call.exchange.received) > _WORTH_DIRECT_READS:
                BodyReader(self, left, self._body_space, self._body_advanced)
        elif was_between and self._is_between_messages and self._messages_begun == begun + 1:
            self._remember(data)

    def on_message_begin(self) -> None:
        self._messages_begun += 1
        self._is_between_messages = False
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._is_between_messages = True
        super().on_message_complete()

    def start_request(self, is_next: bool) -> None:
        parser = self.parser
        found = is_next and parser.get_method() == b"POST" and _find(self.url)
        if not found:
            super().start_request(is_next)
            return
        gateway, (route, query), headers = self.gateway, found, dict(self.headers)
        self.cycle = self._call = call = _Call(gateway.open("rest", route.operation, headers, route.loss))
        self._repeatable = None
        try:
            gateway.access.check(headers)
            call.form = choose_form(route, query, call.ticket)
            call.exchange = exchange = Exchange(call.ticket, call.form, declared_size(headers))
            if exchange.is_plain:
                self._repeatable = _Request(route, query, headers)
        except Exception as fault:
            self._refuse(call, fault)
        call.keep_alive = parser.should_keep_alive() and parser.get_http_version() == "1.1"
        if self.expect_100_continue and call.exchange:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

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
            exchange.serve(self._on_reply)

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

    def _remember(self, data: bytes) -> None:
        if (request := self._repeatable) is None:
            return
        size = declared_size(request.headers)
        head = data[: len(data) - size]
        before, found, _ = head.lower().partition(b"\r\ncontent-length: %d\r\n" % size)
        if found and size and head.find(b"\r\n\r\n") == len(head) - 4 and self.cycle.keep_alive:
            start = len(before) + len(b"\r\ncontent-length: ")
            self._known = head[:start], head[len(before) + len(found) - 2 :], request

    def _serve_known(self, data: bytes, known: tuple[bytes, bytes, _Request]) -> bool:
        """A caller mostly repeats its head but for the length, and the same bytes get the same verdict."""
        gateway, (before, after, (route, query, headers)) = self.gateway, known
        body = data[data.find(after, len(before)) + len(after) :]
        if not (data.startswith(b"%b%d%b" % (before, len(body), after)) and gateway.ready):
            return False
        ticket = gateway.open("rest", route.operation, headers, route.loss)
        self.cycle = self._call = call = _Call(ticket)
        call.form = choose_form(route, query, ticket)
        gateway.track(ticket)  # with the body at hand, it takes its memory as it is served
        ticket.serve(call.form, body, self._on_reply)
        return True

    def _body_space(self) -> memoryview | None:
        return self._call.exchange.space() if self._call and self._call.exchange else None

    def _body_advanced(self, count: int) -> None:
        call = self._call
        if call and call.exchange:
            self.quiet_checks = 0
            try:
                call.exchange.advance(count)
            except Exception as fault:
                self._refuse(call, fault)

    def _refuse(self, call: _Call, fault: Exception) -> None:
        self._respond(call, error_response(call.ticket.explain(fault), call.ticket.operation))

    def _on_reply(self, reply: Reply) -> None:
        if (call := self._call) is not None:
            self._respond(call, response_of(reply, call.ticket, call.form))

    def _respond(self, call: _Call, response: Response) -> None:
        call.exchange, call.error = None, response.error
        size = sum(map(len, response.pieces))
        closing = b"" if call.keep_alive else b"connection: close\r\n"
        head = self.head_of(response, size, b"x-request-id: %b\r\n%b" % (call.ticket.id, closing))
        if size <= SLICE:
            call.unsent = [b"".join([head, *response.pieces])]
        else:
            call.unsent = [head, *response.slices()][::-1]
        if call.error is None:
            self.loop.call_soon(self._write_more)  # so a block's replies leave in a burst, not one by one
        else:
            self._write_more()

    def _write_more(self) -> None:
        """Writes a slice, and keeps the ticket open until a slow reader has had them all."""
        call, flow = self._call, self.flow
        if call is None or call.unsent is None or flow.write_paused or self.transport.is_closing():
            return
        if call.unsent:
            self.quiet_checks = 0
            self.transport.write(call.unsent.pop())
        if flow.write_paused:
            return
        if call.unsent:
            after_a_breath(self.loop, self._write_more)
        else:
            self._finish(call)

    def _finish(self, call: _Call) -> None:
        self._call, call.unsent, call.response_complete = None, None, True
        call.ticket.close(call.error)
        if not call.keep_alive:
            self.transport.close()
        self.on_response_complete()
