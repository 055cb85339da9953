"""Connections that stop partway, at each stage of a request on both ports."""

import socket
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack

from benchmarks import harness, wire
from benchmarks.harness import Server, figure
from benchmarks.problem import WIDE, cross_entropy
from benchmarks.stress.common import Finding, steady_small_calls

_CONNECTIONS = 200
_IDLE_TIMEOUT = 10
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes(
    [0, 0, 0, 4, 0, 0, 0, 0, 0]
)  # and empty settings


def stalls(seconds: float) -> Iterator[Finding]:
    with harness.lossd_server("--idle-timeout", _IDLE_TIMEOUT) as server, ExitStack() as stack:
        openings = _openings(server)
        stalled = {}
        for number in range(_CONNECTIONS):
            stage, port, sent = openings[number % len(openings)]
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=30))
            connection.sendall(sent)
            stalled[connection.getsockname()[1], port] = stage
        start = time.monotonic()
        p99 = max(steady_small_calls(server, way, _IDLE_TIMEOUT / 4)[99] for way in ("REST", "gRPC"))
        held_meanwhile = _still_open(server, stalled).total()
        while (left := _still_open(server, stalled)) and time.monotonic() < start + 4 * _IDLE_TIMEOUT:
            time.sleep(0.5)
        took, pending = time.monotonic() - start, server.metric("lossd_pending_bytes")

    closed = (
        f"still open after {took:.0f} s: {dict(left)}" if left else f"all were closed within {took:.0f} s"
    )
    yield Finding(
        f"{_CONNECTIONS} stalled connections, with `--idle-timeout {_IDLE_TIMEOUT}`",
        f"with {held_meanwhile} open, other calls were answered with p99 {figure(p99)} ms; {closed}, "
        f"leaving {pending:,.0f} bytes pending",
        not left and not pending,
    )


def _openings(server: Server) -> list[tuple[str, int, bytes]]:
    """Each stage's name, its port, and all that is sent."""
    call = wire.rest_binary(cross_entropy(WIDE))
    head = f"POST {call.path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {call.headers['Content-Type']}\r\n"
    request = f"{head}Content-Length: {len(call.body)}\r\n\r\n".encode() + call.body
    return [
        ("REST, silent", server.http_port, b""),
        ("REST, in the headers", server.http_port, request[:40]),
        ("REST, in the body", server.http_port, request[:1000]),
        ("REST, reply unread", server.http_port, request),
        ("gRPC, silent", server.grpc_port, b""),
        ("gRPC, in the preface", server.grpc_port, _HTTP2_PREFACE[:10]),
        ("gRPC, after the preface", server.grpc_port, _HTTP2_PREFACE),
        ("gRPC, in a message", server.grpc_port, _HTTP2_PREFACE + _start_of_a_grpc_call()),
    ]


def _start_of_a_grpc_call() -> bytes:
    def frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
        return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload

    headers = {":method": "POST", ":scheme": "http", ":path": "/lossd.v1.LossService/Gradient"}
    headers |= {":authority": "localhost", "content-type": "application/grpc", "te": "trailers"}
    literals = "".join(f"\0{chr(len(name))}{name}{chr(len(text))}{text}" for name, text in headers.items())
    settings_ack, message_start = frame(4, 1, 0, b""), frame(0, 0, 1, b"\0" + (1000).to_bytes(4))
    return settings_ack + frame(1, 4, 1, literals.encode()) + message_start


def _still_open(server: Server, stalled: dict[tuple[int, int], str]) -> Counter[str]:
    """By stage, as the workers' own descriptors show."""
    held = (c for worker in server.workers() for c in worker.net_connections("tcp") if c.raddr)
    return Counter(stalled[ports] for c in held if (ports := (c.raddr.port, c.laddr.port)) in stalled)
