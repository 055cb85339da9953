"""lossd's memory. Each figure comes from a new server, since one that has worked may hold a heap to reuse."""

import time

from benchmarks import harness, wire
from benchmarks.problem import HUGE, SMALL, cross_entropy


def idle_worker() -> float:
    """The largest worker's resident megabytes, shared libraries included, after some small calls."""
    with harness.lossd_server() as server:
        small = wire.rest_json(cross_entropy(SMALL))
        for _ in range(32):
            wire.post(server, small)
        time.sleep(1)
        return max(worker.memory_info().rss for worker in server.workers()) / harness.MB


def large_call() -> float:
    """What a 200 MB REST call adds to the workers at its peak, over its request plus its reply."""
    exchange = wire.rest_binary(cross_entropy(HUGE))
    with harness.lossd_server() as server:
        workers = server.workers()
        for worker in workers:
            harness.reset_peak_memory(worker)
        before = sum(map(harness.peak_memory, workers))
        reply = wire.post(server, exchange)
        return (sum(map(harness.peak_memory, workers)) - before) / (len(exchange.body) + len(reply))
