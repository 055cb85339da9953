"""The two ports. Each worker listens on a socket of its own, and the kernel spreads connections over them."""

import errno
import socket
from typing import NamedTuple

from lossd_service.server.settings import Settings, StartError


class Ports(NamedTuple):
    http: int
    grpc: int


def bind(address: str, port: int, shared: bool = True) -> socket.socket:
    bound = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
        bound.bind((address, port))
    except OSError:
        bound.close()
        raise
    return bound


def check_free(settings: Settings) -> Ports:
    """`SO_REUSEPORT` would let us join another server's port in silence, so first bind without it."""
    flags = settings.flags
    with (
        _claim(settings, flags.http_port, "--http-port") as http,
        _claim(settings, flags.grpc_port, "--grpc-port") as grpc,
    ):
        return Ports(http.getsockname()[1], grpc.getsockname()[1])


def reserve(settings: Settings) -> tuple[Ports, list[socket.socket]]:
    """The ports, and sockets that keep them ours even while no worker listens."""
    ports = check_free(settings)
    holders = [bind(settings.address, port) for port in ports]
    for holder in holders:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return ports, holders


def _claim(settings: Settings, port: int, flag: str) -> socket.socket:
    try:
        return bind(settings.address, port, shared=False)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartError(f"port {port} is already in use; stop what has it, or set {flag}") from None
        raise StartError(
            f"cannot listen on {settings.authority(port)} (--host, {flag}): {error.strerror}"
        ) from None
