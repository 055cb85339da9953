"""Small calls on the very worker that is busy with 200 MB calls, one after another."""

import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import psutil

import lossd
from benchmarks import harness, loads, wire
from benchmarks.harness import Server, figure, median_seconds
from benchmarks.problem import HUGE, cross_entropy
from benchmarks.stress.common import STEADY_RATE, Finding, compile_cross_entropy, steady_small_calls
from lossd_service.server import heap

_LIMIT_MS = 10
_WAYS = ("REST", "gRPC")
_UNARY = "single-message gRPC"  # as other clients may send it; lossd's own sends a large call in pieces


def neighbours(seconds: float) -> Iterator[Finding]:
    # The large calls have a process of their own, so that making them does not delay the small ones' caller.
    sender = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_sender)
    with harness.lossd_server("--workers", 1) as server, sender:
        compile_cross_entropy(server)
        for large_way in (*_WAYS, _UNARY):
            send = (_send_large, large_way, server.http_port, server.grpc_port)
            sender.submit(*send, 0).result()
            for small_way in _WAYS:
                alone = steady_small_calls(server, small_way, seconds / 2)
                large = sender.submit(*send, seconds + 1)
                beside = steady_small_calls(server, small_way, seconds)
                yield Finding(
                    f"{STEADY_RATE} small {small_way} calls a second beside 200 MB {large_way} calls",
                    f"p50 {figure(beside[50])} ms, p99 {figure(beside[99])} ms (alone {figure(alone[99])}), "
                    f"worst {figure(beside[100])} ms; a large call took {figure(large.result())} ms",
                    beside[99] < _LIMIT_MS,
                )


def _start_sender() -> None:
    os.nice(10)
    heap.keep_freed_memory()  # a virtual machine that hands 200 MB back to its host stands still meanwhile


_huge = cache(partial(cross_entropy, HUGE))


def _send_large(way: str, http_port: int, grpc_port: int, seconds: float) -> float:
    """The median in milliseconds. Replies are checked only before the test, to leave no gap between calls."""
    server, problem = Server(psutil.Process(), http_port, grpc_port), _huge()
    if way == _UNARY:
        exchange = _huge_message()
        with loads.caller(server, exchange) as call:
            return 1e3 * median_seconds(call, seconds, None if seconds else exchange.check, at_least=1)

    def check(result: lossd.Result) -> None:
        problem.check(result.value, result.gradients)

    with lossd.Client(server.http if way == "REST" else server.grpc, retries=0) as client:
        send = partial(client.gradient, problem.loss, **problem.inputs)
        return 1e3 * median_seconds(send, seconds, None if seconds else check, at_least=1)


@cache
def _huge_message() -> wire.Exchange:
    return wire.grpc_unary(_huge())
