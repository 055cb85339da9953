"""Bodies and replies over ASGI."""

import asyncio
from collections.abc import AsyncIterator

from starlette.types import Receive, Send

from lossd_service.api.exchange import Exchange
from lossd_service.api.form import Form
from lossd_service.api.limits import Limits
from lossd_service.api.rest.requests import declared_size
from lossd_service.api.rest.responses import SLICE, Response, response_of
from lossd_service.api.ticket import Cancelled, Reply, Ticket


async def read_chunks(receive: Receive, limits: Limits) -> AsyncIterator[bytes]:
    more = True
    while more:
        try:
            async with asyncio.timeout(limits.idle_timeout):
                message = await receive()
        except TimeoutError:
            raise limits.stalled() from None
        if message["type"] == "http.disconnect":
            raise Cancelled()
        more = message.get("more_body", False)
        yield message.get("body", b"")


async def answer_calls(ticket: Ticket, form: Form, receive: Receive) -> Response:
    """Reads the body and serves it. Raises if it is refused, or if the caller leaves."""
    gateway = ticket.gateway
    exchange = Exchange(ticket, form, declared_size(ticket.headers))
    async for chunk in read_chunks(receive, gateway.limits):
        exchange.feed(chunk)
    reply: asyncio.Future[Reply] = gateway.loop.create_future()
    exchange.serve(reply.set_result)
    if not reply.done():
        # A server does not cancel a handler whose caller has left, but it does answer `receive`.
        left = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((reply, left), return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
    if not reply.done():
        raise Cancelled()
    return response_of(reply.result(), ticket, form)


async def send_response(response: Response, send: Send) -> None:
    size = sum(map(len, response.pieces))
    headers = [
        (b"content-type", response.content_type.encode()),
        *response.headers,
        (b"content-length", b"%d" % size),
    ]
    await send({"type": "http.response.start", "status": response.status, "headers": headers})
    if size <= SLICE:
        await send({"type": "http.response.body", "body": b"".join(response.pieces)})
        return
    for piece in response.slices():
        await asyncio.sleep(0)
        await send({"type": "http.response.body", "body": bytes(piece), "more_body": True})
    await send({"type": "http.response.body"})  # waits for a slow reader, so the ticket stays open till then
