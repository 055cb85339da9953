"""Compressed bodies, unpacked a slice a turn under the limits that hold for plain ones."""

import zlib
from collections.abc import Callable, Iterator

from lossd.errors import InvalidArgument
from lossd.tensors import Buffer
from lossd_service.api.form import Form
from lossd_service.api.ticket import Reply, Ticket

ENCODINGS = (b"gzip", b"deflate")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_SLICE = 128 << 10  # about a millisecond's work


def serve_inflated(ticket: Ticket, form: Form, body: Buffer, done: Callable[[Reply], None]) -> None:
    """As `ticket.serve`. A small body may unpack to a thousand times its size."""
    _step(ticket, form, _inflate(memoryview(body)), bytearray(), len(body), done)


def _step(
    ticket: Ticket,
    form: Form,
    slices: Iterator[bytes],
    plain: bytearray,
    packed_size: int,
    done: Callable[[Reply], None],
) -> None:
    if ticket.closed:
        return
    try:
        if ticket.error is not None:
            raise ticket.error
        if (piece := next(slices, None)) is not None:
            ticket.gateway.limits.check_request(len(plain) + len(piece), form.is_json)
            ticket.hold(packed_size + (len(plain) + len(piece)) * form.request_cost)
            plain += piece
    except Exception as fault:
        done(ticket.explain(fault))
        return
    if piece is None:
        ticket.serve(form, memoryview(plain), done)
    else:
        ticket.gateway.loop.call_soon(_step, ticket, form, slices, plain, packed_size, done)


def _inflate(body: memoryview) -> Iterator[bytes]:
    inflater, position = zlib.decompressobj(_GZIP_OR_ZLIB), 0
    try:
        while position < len(body) and not inflater.eof:
            packed = body[position : position + _SLICE]
            yield inflater.decompress(packed, _SLICE)
            position += len(packed) - len(inflater.unused_data if inflater.eof else inflater.unconsumed_tail)
    except zlib.error as error:
        raise InvalidArgument(f"the body is not valid for its Content-Encoding ({error})") from None
    if not inflater.eof or position < len(body):
        raise InvalidArgument("the compressed body is cut short, or has more after its end")
