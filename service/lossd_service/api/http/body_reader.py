"""Large bodies, moved with one copy and without holding up other requests."""

import asyncio
from collections.abc import Callable

from lossd_service.api.http.connection import Connection
from lossd_service.api.http.responses import SLICE

_DISCARDED = memoryview(bytearray(SLICE))


def call_after_turns(loop: asyncio.AbstractEventLoop, callback: Callable[[], None], turns: int = 4) -> None:
    """A small gRPC call takes a dozen turns of the loop, so not every turn may move a slice."""
    if turns:
        loop.call_soon(call_after_turns, loop, callback, turns - 1)
    else:
        callback()


class BodyReader(asyncio.BufferedProtocol):
    """Takes over a connection for the rest of a body, which the kernel then copies right into place."""

    def __init__(
        self,
        protocol: Connection,
        left: int,
        space: Callable[[], memoryview | None],
        advanced: Callable[[int], None],
    ) -> None:
        """`space` gives where the next bytes go, or None once the request is refused."""
        self._protocol, self._left, self._space, self._advanced = protocol, left, space, advanced
        self._read_with(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return (self._space() or _DISCARDED)[: min(self._left, SLICE)]

    def buffer_updated(self, nbytes: int) -> None:
        protocol = self._protocol
        self._left -= nbytes
        self._advanced(nbytes)
        if not self._left:
            self._read_with(protocol)
            protocol.reset_parser()  # the old one still waits for the body
            protocol.on_message_complete()
        elif not protocol.flow.read_paused:
            protocol.flow.pause_reading()
            call_after_turns(protocol.loop, protocol.flow.resume_reading)

    def connection_lost(self, exc: Exception | None) -> None:
        self._protocol.connection_lost(exc)

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()

    def _read_with(self, reader: asyncio.BaseProtocol) -> None:
        self._protocol.flow.pause_reading()  # the loop chooses its way of reading when it starts to
        self._protocol.transport.set_protocol(reader)
        self._protocol.flow.resume_reading()
