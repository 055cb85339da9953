"""The gRPC interface, as handlers for a `grpc.aio` server."""

from lossd_service.api.grpc.guard import Guard
from lossd_service.api.grpc.service import PROTO_FILES, create_handlers, server_options

__all__ = ["PROTO_FILES", "Guard", "create_handlers", "server_options"]
