"""Puts gRPC methods behind the gateway.

Every method is registered as taking a stream, which callers cannot tell from a single message. Otherwise
grpcio would read a whole message, of whatever size, before any check had run.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, TypeVar

import grpc
from google.protobuf.message import Message

from lossd import messages
from lossd.errors import DeadlineExceeded, InvalidArgument, LossdError, Unavailable
from lossd.messages import wire
from lossd_service.api.access import Headers
from lossd_service.api.form import Form
from lossd_service.api.gateway import Gateway
from lossd_service.api.grpc import replies
from lossd_service.api.grpc.gathering import Gathering
from lossd_service.api.grpc.sizes import Guesses, declared_size
from lossd_service.api.grpc.transfers import MESSAGE_COST, Transfers
from lossd_service.api.ticket import Cancelled, Ticket

M = TypeVar("M", bound=Message)
Context = grpc.aio.ServicerContext
Methods = dict[str, grpc.RpcMethodHandler]
Method = Callable[[Ticket, Context], Awaitable[bytes | None]]

_SMALL_REPLY = 64 << 10  # it fits the first flow-control window, so it leaves at once
_MAX_DETAILS = 1000  # characters: a longer status can exceed a client's limit on metadata


class Guard:
    def __init__(self, gateway: Gateway, heap_in_use: Callable[[], int]) -> None:
        self.gateway = gateway
        self.transfers = Transfers(gateway, heap_in_use)
        self._gathering = Gathering(gateway.loop)

    def calls(self, new_form: Callable[[], Form], operation: str) -> grpc.RpcMethodHandler:
        """A handler that admits, reads and answers one message of calls."""
        guesses = Guesses()

        async def serve(ticket: Ticket, context: Context) -> bytes:
            size = declared_size(ticket.headers)
            self.gateway.limits.check_request(size, is_json=False)
            guess, is_admitted = 0 if size else guesses.take(context), False
            try:
                ticket.admit((size or guess) * MESSAGE_COST * (1 if operation == "loss" else 2))
                is_admitted = True
                message = await self._read_one(context, size or guess, is_new_work=True)
            except Unavailable:  # if it was admitted, it was cut off for being large
                guesses.note(context, guess or (guesses.latest if is_admitted else 0))
                raise
            if not size:
                guesses.note(context, len(message))
            return replies.joined(await self._gathering.answer(ticket, new_form(), message))

        return grpc.stream_unary_rpc_method_handler(self._guarded(serve, operation, loss=""))

    def unary(self, method: Method, operation: str) -> grpc.RpcMethodHandler:
        """A handler for another method with one reply."""
        return grpc.stream_unary_rpc_method_handler(self._guarded(method, operation, None))

    def streaming(self, method: Method, operation: str, loss: str | None = None) -> grpc.RpcMethodHandler:
        """A handler for a method that writes its own replies. `loss` is as for a ticket."""
        return grpc.stream_stream_rpc_method_handler(self._guarded(method, operation, loss))

    async def read_request(self, context: Context, kind: type[M]) -> M:
        return wire.parse(kind, await self._read_one(context, 0, is_new_work=False))

    async def _read_one(self, context: Context, size: int, is_new_work: bool) -> bytes:
        message = await self.transfers.read(context, size, True, is_new_work)
        if message is None:
            raise InvalidArgument("the request has no message")
        return message

    def _guarded(self, method: Method, operation: str, loss: str | None) -> Callable[[Any, Context], Any]:
        gateway = self.gateway

        async def handle(_: Any, context: Context) -> bytes | None:
            headers = _headers_of(context)
            ticket = gateway.open("grpc", operation, headers, loss)
            try:
                if operation != "health":
                    gateway.access.check(headers)
                reply = await method(ticket, context)
            except (asyncio.CancelledError, grpc.aio.BaseError):  # the latter: the RPC has ended under us
                ticket.close(why_cancelled(context))
                raise asyncio.CancelledError from None
            except Exception as fault:
                error = ticket.explain(fault)
                ticket.close(error)
            else:
                if reply is None or len(reply) <= _SMALL_REPLY:
                    ticket.close()
                else:
                    context.add_done_callback(lambda _: ticket.close())  # type: ignore[arg-type]
                return reply
            await _abort(context, error, ticket.id)

        return handle


def why_cancelled(context: Context) -> LossdError:
    left = context.time_remaining()
    if left is not None and left < 0.01:  # the caller's clock rings first, and it cancels
        return DeadlineExceeded("the caller's deadline has passed")
    return Cancelled()


def _headers_of(context: Context) -> Headers:
    metadata = context.invocation_metadata() or ()
    return {name.encode(): value.encode(errors="replace") for name, value in metadata if type(value) is str}


async def _abort(context: Context, error: LossdError, request_id: bytes) -> NoReturn:
    metadata = [("x-request-id", request_id.decode()), *messages.error_trailers(error)]
    try:
        await context.abort(grpc.StatusCode[error.code], error.message[:_MAX_DETAILS], tuple(metadata))
    except grpc.aio.InternalError:  # nobody is left to tell
        raise asyncio.CancelledError from None
