"""A request's body, gathered under the limits. The transport moves the bytes."""

import asyncio
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from lossd.errors import InvalidArgument, LossdError
from lossd.tensors import Buffer
from lossd_service.api.handler import Handler
from lossd_service.api.ticket import Reply, Ticket

_RESERVE_SECONDS = 2  # how long a body that has not come yet keeps its memory
_SMALL_BODY = 64 << 10
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_INFLATE_SLICE = 128 << 10  # about a millisecond's work


def is_compressed(ticket: Ticket, may_be: bool) -> bool:
    encoding = ticket.headers.get(b"content-encoding", b"identity").lower()
    if encoding != b"identity" and not (may_be and encoding in (b"gzip", b"deflate")):
        raise InvalidArgument("this Content-Encoding is not supported; send the body uncompressed")
    return encoding != b"identity"


class RequestBody:
    def __init__(self, ticket: Ticket, handler: Handler, size: int) -> None:
        """Admits the request, or refuses it. `size` is 0 for a body that comes in chunks."""
        self._ticket, self._handler, self.size = ticket, handler, size
        self.received = 0
        self._data: Buffer = b""
        self._is_compressed = is_compressed(ticket, handler.takes_compressed)
        ticket.gateway.limits.check_request(size, handler.is_json)
        # Room for the reply is taken now, so that overload is found before the body is read, not after.
        ticket.admit(size * (handler.request_cost + (ticket.operation != "loss")))
        self._is_reserved = size > 0
        if size > _SMALL_BODY:
            ticket.gateway.loop.call_later(_RESERVE_SECONDS, _end_reservation, weakref.ref(self))

    def feed(self, chunk: bytes) -> None:
        if not chunk:
            return
        if len(chunk) == self.size:
            self._data = chunk
        elif self.size:
            self.space()[: len(chunk)] = chunk
        else:
            self._ticket.gateway.limits.check_request(self.received + len(chunk), self._handler.is_json)
            self._data = self._data or bytearray()
            self._data += chunk  # type: ignore[operator]
        self.advance(len(chunk))

    def space(self) -> memoryview:
        """Where the rest of a body of known size goes."""
        if not self._data:
            pad = -self._handler.data_start % 16
            self._data = np.empty(pad + self.size, np.uint8).data[pad:]  # a bytearray would touch its pages
        return memoryview(self._data)[self.received :]

    def advance(self, count: int) -> None:
        self.received += count
        if self._ticket.error is not None:
            raise self._ticket.error
        if not self._is_reserved:
            self._ticket.hold(self.received * self._handler.request_cost)

    def end_reservation(self) -> None:
        """Lets a slow sender hold only what it has sent, lest a few idle connections fill the budget."""
        if self._is_reserved and not self._ticket.closed:
            self._is_reserved = False
            with suppress(LossdError):  # the next chunk will raise it again
                self.advance(0)

    def take(self) -> Buffer:
        data, self._data, self._is_reserved = self._data, b"", False
        return data

    def serve(self, on_reply: Callable[[Reply], None]) -> None:
        """Hands the whole body to the handler."""
        ticket, handler = self._ticket, self._handler
        if self._is_compressed:
            ticket.on_reply = on_reply  # for if it fails
            inflated = asyncio.create_task(self._inflate(memoryview(self.take())))
            ticket.then(inflated, partial(handler.serve, ticket, on_reply=on_reply))
        else:
            handler.serve(ticket, self.take(), on_reply)

    async def _inflate(self, packed: memoryview) -> Buffer:
        """A slice at each turn of the loop, since a small body may unpack to a thousand times its size."""
        ticket, handler = self._ticket, self._handler
        inflater, position, data = zlib.decompressobj(_GZIP_OR_ZLIB), 0, bytearray()
        with ticket.interruptible():
            while position < len(packed) and not inflater.eof:
                piece = packed[position : position + _INFLATE_SLICE]
                try:
                    data += inflater.decompress(piece, _INFLATE_SLICE)
                except zlib.error as error:
                    raise InvalidArgument(
                        f"the body is not valid for its Content-Encoding ({error})"
                    ) from None
                position += len(piece) - len(
                    inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                )
                ticket.gateway.limits.check_request(len(data), handler.is_json)
                ticket.hold(len(packed) + len(data) * handler.request_cost)
                await asyncio.sleep(0)
        if not inflater.eof or position < len(packed):
            raise InvalidArgument("the compressed body is cut short, or has more after its end")
        return memoryview(data)


def _end_reservation(reference: weakref.ref[RequestBody]) -> None:
    if body := reference():
        body.end_reservation()
