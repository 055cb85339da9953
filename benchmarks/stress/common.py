"""What the stress tests share."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, NamedTuple

import numpy as np
import psutil

import lossd
from benchmarks import harness, loads, wire
from benchmarks.harness import Server
from benchmarks.problem import SMALL, WIDE, Problem, cross_entropy
from lossd.cli.bench.probe import Probe

STEADY_RATE = 200


class Finding(NamedTuple):
    test: str
    result: str
    held: bool


def probe(problem: Problem) -> Probe:
    right = lossd.Result(problem.value, sum=0, count=0, gradients=problem.gradients)
    return Probe(problem.loss, bool(problem.gradients), problem.inputs | problem.options).expect(right)


@asynccontextmanager
async def clients(urls: Sequence[str], **settings: Any) -> AsyncIterator[list[lossd.AsyncClient]]:
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(lossd.AsyncClient(url, **settings)) for url in urls]


def steady_small_calls(server: Server, way: str, seconds: float) -> dict[int, float]:
    """Milliseconds by percentile, counted from when each call was due. A failed call raises."""
    exchange = (wire.grpc_unary if way == "gRPC" else wire.rest_json)(cross_entropy(SMALL))
    latencies = []
    with loads.caller(server, exchange) as call:
        call()
        start = time.perf_counter()
        for number in range(round(seconds * STEADY_RATE)):
            due = start + number / STEADY_RATE
            time.sleep(max(0, due - time.perf_counter()))
            reply = call()
            latencies.append(1e3 * (time.perf_counter() - due))
            exchange.check(reply)
    return {percent: float(np.percentile(latencies, percent)) for percent in (50, 99, 100)}


def compile_cross_entropy(server: Server) -> None:
    """For large calls and for small ones, so that no compiler runs beside a test."""
    exchange = wire.rest_binary(cross_entropy(WIDE))
    if not harness.warm_until_compiled(server, lambda: wire.post(server, exchange)):
        raise SystemExit("lossd's compiled path never served")
    loads.http_rate(server, wire.rest_json(cross_entropy(SMALL)), 1)
    loads.grpc_rate(server, wire.grpc_unary(cross_entropy(SMALL)), 1)
    harness.wait_for_builds(server)


def resident(workers: Sequence[psutil.Process]) -> int:
    return sum(worker.memory_info().rss for worker in workers if worker.is_running())
