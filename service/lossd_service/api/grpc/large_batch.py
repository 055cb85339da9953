"""A batch in pieces, both ways. One large message would be copied three times while the loop stood still."""

import asyncio
from collections.abc import Iterator

from lossd.errors import InvalidArgument, LossdError
from lossd.messages import wire
from lossd.tensors import Buffer
from lossd.v1 import lossd_pb2 as pb
from lossd_service.api.exchange import Exchange
from lossd_service.api.form import ProtobufBatch
from lossd_service.api.grpc.gathering import settle
from lossd_service.api.grpc.guard import Context, Guard
from lossd_service.api.ticket import Reply, Ticket

_PIECE = 1 << 20


async def serve_large_batch(guard: Guard, ticket: Ticket, context: Context) -> None:
    first = await guard.read_request(context, pb.LargeBatchRequest)
    exchange, data = Exchange(ticket, ProtobufBatch(), first.size), first.data
    while True:
        if exchange.received + len(data) > exchange.size:
            raise InvalidArgument(f"the pieces hold more than the {exchange.size} bytes of `size`", "size")
        exchange.feed(data)
        if exchange.received == exchange.size:
            break
        if (message := await guard.transfers.read(context)) is None:
            raise InvalidArgument(
                f"the pieces hold only {exchange.received} of {exchange.size} bytes", "size"
            )
        data = wire.parse(pb.LargeBatchRequest, message).data

    future: asyncio.Future[Reply] = guard.gateway.loop.create_future()
    exchange.serve(lambda reply: settle(future, reply))
    reply = await future
    if isinstance(reply, LossdError):
        raise reply
    await guard.transfers.write(context, pb.LargeBatchResponse(size=sum(map(len, reply))).SerializeToString())
    for views in _regroup(reply):
        start = wire.prefix(pb.LargeBatchResponse.DATA_FIELD_NUMBER, sum(map(len, views)))
        await guard.transfers.write(context, b"".join([start, *views]))


def _regroup(buffers: list[Buffer]) -> Iterator[list[memoryview]]:
    """The same bytes, a piece's worth at a time."""
    views: list[memoryview] = []
    room = _PIECE
    for buffer in buffers:
        view = memoryview(buffer)
        while len(view) >= room:
            yield [*views, view[:room]]
            view, views, room = view[room:], [], _PIECE
        views.append(view)
        room -= len(view)
    if room < _PIECE:
        yield views
