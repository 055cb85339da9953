"""Starts lossd and its peers, each ready to be measured."""

import socket
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from benchmarks import harness, wire
from benchmarks.harness import Server
from benchmarks.problem import SMALL, cross_entropy

PEERS = Path(__file__).parent.parent / "peers"
TITLES = {
    "lossd": "lossd",
    "mosec": "Mosec",
    "triton": "Triton Inference Server",
    "fastapi": "FastAPI",
    "empty": "an empty grpcio handler",
}


def start(name: str) -> AbstractContextManager[Server]:
    if name == "lossd":
        return harness.lossd_server()
    return _empty_handler() if name == "empty" else _peer(name)


@contextmanager
def _peer(name: str) -> Iterator[Server]:
    subprocess.run([PEERS / "peer", "install", name], check=True)
    http_port, grpc_port = harness.free_port(), harness.free_port()
    command = [PEERS / "peer", "serve", name, http_port, grpc_port]
    with harness.running(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        server = Server(process, http_port, grpc_port)
        if name == "triton":
            harness.wait_until(lambda: urllib.request.urlopen(f"{server.http}/v2/health/ready"), process)
        else:
            call = wire.rest_json(cross_entropy(SMALL))
            harness.wait_until(lambda: wire.post(server, call), process)
        yield server


@contextmanager
def _empty_handler() -> Iterator[Server]:
    port = harness.free_port()
    with harness.running([sys.executable, PEERS / "empty_grpc_server.py", port]) as process:
        harness.wait_until(lambda: socket.create_connection(("127.0.0.1", port)).close(), process)
        yield Server(process, 0, port)
