"""The nginx of docker-compose.yml, with its own file, before replicas on loopback."""

import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import Server, free_port, running, wait_until

CONFIGURATION = Path(__file__).parent.parent / "deploy/nginx/nginx.conf"


@contextmanager
def nginx(replicas: Sequence[tuple[int, int]]) -> Iterator[Server]:
    """`replicas` are three pairs of a REST and a gRPC port. Only addresses, paths and logging change."""
    http_port, grpc_port = free_port(), free_port()
    paths = (f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    changes = {
        "listen 8080": f"listen 127.0.0.1:{http_port}",
        "listen 50080": f"listen 127.0.0.1:{grpc_port}",
        "stderr warn": "stderr crit",
        "http {": "pid nginx.pid; http {" + "".join(paths),
    }
    for number, ports in enumerate(replicas, 1):
        changes[f"replica-{number}:8000"] = f"127.0.0.1:{ports[0]}"
        changes[f"replica-{number}:50051"] = f"127.0.0.1:{ports[1]}"
    text = CONFIGURATION.read_text()
    for old, new in changes.items():
        text = text.replace(old, new)
    if "replica-" in text:
        raise ValueError(f"{CONFIGURATION} names a replica that was not given")

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "nginx.conf").write_text(text)
        with running(
            ["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr", "-g", "daemon off;"]
        ) as process:
            wait_until(lambda: socket.create_connection(("127.0.0.1", grpc_port)).close(), process)
            yield Server(process, http_port, grpc_port)
