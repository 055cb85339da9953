"""What a call costs on one worker of `lossd serve`, and on one replica under Ray Serve.

A rate is for each core that the server used, Ray's proxy and control processes included. Neither side
compiles kernels. The run moves itself into a network namespace that has only loopback.
"""

import argparse
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks import harness, loads, wire
from benchmarks.harness import Server, figure
from benchmarks.problem import SMALL, WIDE, cross_entropy
from benchmarks.ray_cluster import ISOLATED, is_isolated, ray_cluster

Load = Callable[[Server, wire.Exchange, int], float]


def _core_seconds(server: Server) -> float:
    total = 0.0
    for process in (server.process, *server.process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def _per_core(rate: Load, server: Server, exchange: wire.Exchange, seconds: int) -> float:
    used = _core_seconds(server)
    calls = rate(server, exchange, seconds) * seconds
    return calls / (_core_seconds(server) - used)


def _cases() -> dict[str, tuple[Load, wire.Exchange]]:
    small, wide = [cross_entropy(SMALL) for _ in range(64)], cross_entropy(WIDE)
    http, grpc = partial(_per_core, loads.http_rate), partial(_per_core, loads.grpc_rate)
    return {
        "REST, one JSON call a request, calls/s a core": (http, wire.rest_json(small[0])),
        "gRPC, one call a message, calls/s a core": (grpc, wire.grpc_unary(small[0])),
        "gRPC, 64 calls a message, calls/s a core": (grpc, wire.grpc_batch(*small)),
        "REST, a lone caller, µs": (loads.http_lone_latency, wire.rest_json(small[0])),
        "REST, 16 MB in and out, ms": (loads.large_latency, wire.rest_binary(wide)),
        "gRPC, 16 MB in and out, ms": (loads.large_latency, wire.grpc_unary(wide)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=3, help="to repeat each case for")
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()
    if not is_isolated():
        os.execvp(ISOLATED[0], [*ISOLATED, sys.executable, *sys.orig_argv[1:]])

    cases = _cases()

    def measure(server: Server) -> list[float]:
        loads.http_rate(server, wire.rest_json(cross_entropy(SMALL)), 1)  # warms it up
        return [load(server, exchange, arguments.seconds) for load, exchange in cases.values()]

    with harness.lossd_server("--workers", 1, "--device", "cpu", "--no-compile") as server:
        alone = measure(server)
    one = {"min_replicas": 1, "max_replicas": 1}
    with ray_cluster({"allow-anonymous": True, "no-compile": True}, one) as cluster:
        on_ray = measure(cluster)

    rows = list(zip(cases, alone, on_ray, strict=True))
    table = [(case, figure(a), figure(b), f"{figure(max(a / b, b / a))}×") for case, a, b in rows]
    print(harness.machine(), end="\n\n")
    print(harness.markdown_table(["case", "`lossd serve`", "Ray Serve", "ratio"], table))
    if arguments.json:
        harness.write_json(arguments.json, {case: {"lossd": a, "ray": b} for case, a, b in rows})


if __name__ == "__main__":
    main()
