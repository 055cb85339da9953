"""Small calls on the very worker that is busy with 200 MB calls."""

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
from benchmarks.stress.common import Finding, compile_cross_entropy, failures, steady_small_calls

_RATE = 500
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
            for small_way, url in (("REST", server.http), ("gRPC", server.grpc)):
                large = sender.submit(*send, seconds + 1)
                tally = steady_small_calls(url, _RATE, seconds)
                p50, p99, worst = (tally.percentile(percent) or 0 for percent in (50, 99, 100))
                yield Finding(
                    f"{_RATE} small {small_way} calls a second beside back-to-back 200 MB {large_way} calls",
                    f"p50 {figure(p50)} ms, p99 {figure(p99)} ms, worst {figure(worst)} ms, "
                    f"{failures(tally)}; a large call took {figure(large.result())} ms",
                    p99 < _LIMIT_MS and not tally.failures,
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
