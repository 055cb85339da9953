"""Carries gRPC from Ray's proxy to lossd's own handlers in a replica.

Messages stay bytes all the way: the proxy has nothing to parse, and tensors are still viewed in place.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from lossd_service.api.grpc import PROTO_FILES

_FILES = (*PROTO_FILES, health_pb2.DESCRIPTOR, reflection_pb2.DESCRIPTOR)
_SERVICES = [service for file in _FILES for service in file.services_by_name.values()]
_KINDS: dict[tuple[bool, bool], Callable[[Any], grpc.RpcMethodHandler]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


def add_services(servicer: Any, server: grpc.aio.Server) -> None:
    """For Serve's `grpc_servicer_functions`. Ray routes each method to the replica's one of that name."""
    for service in _SERVICES:
        methods = {
            method.name: _KINDS[method.client_streaming, method.server_streaming](servicer)
            for method in service.methods
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, methods)])


def replica_methods(services: Sequence[grpc.GenericRpcHandler]) -> dict[str, Any]:
    return {
        name: _streaming(handler.stream_stream)
        if handler.response_streaming
        else _unary(handler.stream_unary)
        for name, handler in _handlers(services)
    }


def _handlers(services: Sequence[grpc.GenericRpcHandler]) -> Iterator[tuple[str, Any]]:
    for method in (method for service in _SERVICES for method in service.methods):
        call: Any = SimpleNamespace(method=f"/{method.containing_service.full_name}/{method.name}")
        found = next(filter(None, (service.service(call) for service in services)), None)
        yield method.name, found or grpc.stream_unary_rpc_method_handler(_unimplemented)


async def _unimplemented(_: Any, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNIMPLEMENTED, "lossd does not have this method", ())


class _Serialized(NamedTuple):
    """A reply as Ray expects it."""

    data: bytes

    def SerializeToString(self) -> bytes:
        return self.data


class _Aborted(Exception):
    """The RPC's status is set."""


class _Context(ExitStack):
    """What lossd's handlers use of grpcio's context, over Ray's. Leaving it ends the RPC."""

    def __init__(self, request: bytes | AsyncIterator[bytes], rays: Any) -> None:
        super().__init__()
        self._messages = _once(request) if isinstance(request, bytes) else request
        self._rays = rays
        self.invocation_metadata, self.peer = rays.invocation_metadata, rays.peer
        self.replies: asyncio.Queue[bytes | None] = asyncio.Queue()

    async def read(self) -> Any:
        return await anext(self._messages, grpc.aio.EOF)

    async def write(self, message: bytes) -> None:
        self.replies.put_nowait(message)
        await self.replies.join()

    def time_remaining(self) -> None:
        """The proxy keeps the deadline, and cancels the call when it passes."""

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self.callback(callback, self)

    async def abort(self, code: grpc.StatusCode, details: str, metadata: Sequence[Any]) -> NoReturn:
        self._rays.set_code(code)
        self._rays.set_details(details)
        self._rays.set_trailing_metadata(list(metadata))
        raise _Aborted(code.name)  # Ray logs it, and the details may quote the caller


async def _once(message: bytes) -> AsyncIterator[bytes]:
    yield message


def _unary(handle: Any) -> Any:
    async def method(request: Any, grpc_context: Any) -> _Serialized:
        with _Context(request, grpc_context) as context:
            try:
                return _Serialized(await handle(None, context))
            except _Aborted:  # if it were raised, Ray would drop the trailers and log a traceback
                return _Serialized(b"")

    return method


def _streaming(handle: Any) -> Any:
    async def method(request: Any, grpc_context: Any) -> AsyncIterator[_Serialized]:
        with _Context(request, grpc_context) as context:
            handling = asyncio.create_task(handle(None, context))
            handling.add_done_callback(lambda _: context.replies.put_nowait(None))
            context.callback(handling.cancel)
            while (message := await context.replies.get()) is not None:
                yield _Serialized(message)
                context.replies.task_done()
            handling.result()

    return method
