"""Load generators. They send prepared bytes, so they cost every server the same small share of the cores."""

import http.client
import re
import struct
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks import wire
from benchmarks.harness import Server, WrongReply, median_seconds, running
from benchmarks.wire import Exchange

_GRPC_PREFIX = struct.Struct(">BI")  # not compressed, length
_CONNECTIONS = 16  # enough to reach every worker


def http_rate(server: Server, exchange: Exchange, seconds: int, callers: int = 64) -> float:
    """Calls a second."""
    return _wrk(server, exchange, seconds, callers)[0] * exchange.calls


def http_lone_latency(server: Server, exchange: Exchange, seconds: int) -> float:
    """The median in microseconds."""
    return _wrk(server, exchange, seconds, callers=1)[1]


def _wrk(server: Server, exchange: Exchange, seconds: int, callers: int) -> tuple[float, float]:
    with tempfile.NamedTemporaryFile() as body, tempfile.NamedTemporaryFile() as replies:
        Path(body.name).write_bytes(exchange.body)
        command = ["wrk", "-t1", f"-c{callers}", f"-d{seconds}", "--timeout=10"]
        command += [f"-H{name}: {value}" for name, value in exchange.headers.items()]
        command += [f"-s{Path(__file__).with_name('wrk.lua')}", server.http + exchange.path]
        output = subprocess.check_output([*command, "--", body.name, replies.name], text=True)
        rate, latency, failed = map(float, output.splitlines()[-1].split())
        distinct = replies.read().split(b"\0")[:-1]
    if failed or not distinct:
        raise WrongReply(f"{failed:.0f} requests failed:\n{output}")
    for reply in distinct:
        exchange.check(reply)
    return rate, latency


@contextmanager
def h2load(server: Server, exchange: Exchange, *flags: str) -> Iterator[psutil.Popen]:
    headers = exchange.headers
    with tempfile.NamedTemporaryFile() as body:
        if exchange.grpc:
            body.write(_GRPC_PREFIX.pack(0, len(exchange.body)))
            headers = headers | {"content-type": "application/grpc", "te": "trailers"}
            target = [f"http://127.0.0.1:{server.grpc_port}{exchange.path}"]
        else:
            target = ["--h1", server.http + exchange.path]
        body.write(exchange.body)
        body.flush()
        command = ["h2load", *flags, f"-d{body.name}", *(f"-H{k}: {v}" for k, v in headers.items()), *target]
        with running(command, stdout=subprocess.PIPE, text=True) as process:
            yield process


def grpc_rate(server: Server, exchange: Exchange, seconds: int, in_flight: int = 64) -> float:
    """Calls a second. h2load keeps no replies, so all are checked by size, and a few meanwhile in full."""
    flags = [f"-c{_CONNECTIONS}", f"-m{in_flight // _CONNECTIONS}", f"-D{seconds}"]
    with caller(server, exchange) as call:
        reply = call()
        with h2load(server, exchange, *flags) as process:
            while process.poll() is None:
                exchange.check(call())
                time.sleep(0.25)
            output = process.communicate()[0]

    def count(pattern: str) -> int:
        return int(re.findall(pattern, output)[0])

    answered = count(r"(\d+) succeeded")
    # A gRPC error has status 200 and no message, so it shows as missing bytes.
    if count(r"(\d+) failed") or count(r"\((\d+)\) data") < answered * (_GRPC_PREFIX.size + len(reply)):
        raise WrongReply(f"some calls failed:\n{output}")
    return answered / seconds * exchange.calls


def caller(server: Server, exchange: Exchange) -> AbstractContextManager[Callable[[], Any]]:
    """A lone caller on one connection. Each call returns the reply's bytes."""
    return _grpc_caller(server, exchange) if exchange.grpc else _http_caller(server, exchange)


@contextmanager
def _http_caller(server: Server, exchange: Exchange) -> Iterator[Callable[[], memoryview]]:
    """Replies land in one buffer, to keep page faults out of its times."""
    connection = http.client.HTTPConnection("127.0.0.1", server.http_port)
    buffer = memoryview(bytearray(0))

    def call() -> memoryview:
        nonlocal buffer
        connection.request("POST", exchange.path, exchange.body, exchange.headers)
        reply = connection.getresponse()
        if reply.status != 200:
            raise WrongReply(reply.read().decode())
        if len(buffer) < (size := int(reply.headers["Content-Length"])):
            buffer = memoryview(bytearray(size))
        return buffer[: reply.readinto(buffer)]

    with closing(connection):
        yield call


@contextmanager
def _grpc_caller(server: Server, exchange: Exchange) -> Iterator[Callable[[], bytes]]:
    with wire.channel(server) as channel:
        yield partial(
            channel.unary_unary(exchange.path), exchange.body, metadata=tuple(exchange.headers.items())
        )


def large_latency(server: Server, exchange: Exchange, seconds: int) -> float:
    """A lone caller's median in milliseconds."""
    with caller(server, exchange) as call:
        return 1e3 * median_seconds(call, seconds, exchange.check)
