"""Small calls on the very worker that is busy with 200 MB calls, one after another."""

import dataclasses
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import psutil

from benchmarks import harness, loads, wire
from benchmarks.harness import Server, WrongReply, figure
from benchmarks.problem import HUGE, cross_entropy
from benchmarks.stress.common import STEADY_RATE, Finding, compile_cross_entropy, steady_small_calls

_LIMIT_MS = 10
_WAYS = {"REST": wire.rest_binary, "gRPC": wire.grpc_unary}


def neighbours(seconds: float) -> Iterator[Finding]:
    # The large calls have a process of their own, so that making them does not delay the small ones' caller.
    sender = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.nice, (10,))
    with harness.lossd_server("--workers", 1) as server, sender:
        compile_cross_entropy(server)
        for large_way in _WAYS:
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


@cache
def _huge(way: str) -> wire.Exchange:
    return _WAYS[way](cross_entropy(HUGE))


def _send_large(way: str, http_port: int, grpc_port: int, seconds: int) -> float:
    """Replies are checked in full before the test, and only by size in it, to leave no gap between calls."""
    exchange = _huge(way)

    def check_size(reply: bytes) -> None:
        if len(reply) < 4 * HUGE[0] * HUGE[1]:
            raise WrongReply(f"the reply has only {len(reply)} bytes")

    sent = dataclasses.replace(exchange, check=check_size) if seconds else exchange
    return loads.large_latency(Server(psutil.Process(), http_port, grpc_port), sent, seconds)
