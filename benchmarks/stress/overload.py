"""Five times the peak rate is offered, by callers that do not wait for each other.

The callers share the server's cores, so each kind of call is sent in the way that costs them least.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

from benchmarks import harness, loads, wire
from benchmarks.harness import MB, Server, WrongReply, figure
from benchmarks.problem import SMALL, Problem, cross_entropy
from benchmarks.stress.common import Finding, clients, compile_cross_entropy, probe, resident
from lossd.cli.bench.load import UNSENT, Load, Tally

_FACTOR = 5
_SETTLE = 2  # seconds in which the backlog builds up

# Given a server, seconds, and a rate to offer or None to find the peak: good replies and refusals a second.
Drive = Callable[[Server, float, float | None], tuple[float, float]]


def overload(seconds: float) -> Iterator[Finding]:
    small, large = cross_entropy(SMALL), cross_entropy((500, 32_000))
    drives: dict[str, Drive] = {
        "small REST calls from 960 callers": partial(_h2load, wire.rest_json(small), (64, 1), (960, 1)),
        "small gRPC calls from 4,096 callers": partial(_h2load, wire.grpc_unary(small), (16, 4), (64, 64)),
        "64 MB REST calls": partial(_client, large),  # h2load loses its place after an early reply
        "64 MB gRPC calls": partial(_h2load, wire.grpc_unary(large), (4, 1), (160, 1)),
    }
    for name, drive in drives.items():
        with harness.lossd_server() as server:
            workers = server.workers()
            idle = resident(workers)
            compile_cross_entropy(server)
            peak, _ = drive(server, seconds / 2, None)
            added = 0
            with ThreadPoolExecutor(1) as thread:
                flood = thread.submit(drive, server, seconds, _FACTOR * peak)
                while wait([flood], timeout=0.02).not_done:
                    added = max(added, resident(workers) - idle)
            good, refused = flood.result()
            limit = server.metric("lossd_pending_limit_bytes")
            faults = server.metric("lossd_calls_total", code="INTERNAL")
            wire.post(server, wire.rest_binary(small))
        yield Finding(
            f"{_FACTOR}× overload, {name}",
            f"{figure(good)} good replies a second, {good / peak:.0%} of the peak, and {figure(refused)} "
            f"refusals; memory rose by {added / MB:,.0f} MB of the {limit / MB:,.0f} allowed",
            good >= 0.8 * peak and added <= limit and not faults,
        )


def _h2load(
    exchange: wire.Exchange,
    for_peak: tuple[int, int],
    for_overload: tuple[int, int],
    server: Server,
    seconds: float,
    rate: float | None,
) -> tuple[float, float]:
    """The pairs are connections, and calls at once on each. The server does the counting."""
    connections, streams = for_overload if rate else for_peak
    flags = [f"-n{10**9}", f"-c{connections}", f"-m{streams}"]
    if rate:  # callers connect over two seconds, so that their calls do not all fall due at once
        flags += [f"--rps={rate / connections}", f"-r{connections // 32}", "--rate-period=60ms"]

    def counts() -> tuple[float, ...]:
        calls = [server.metric("lossd_calls_total", code=code) for code in ("OK", "UNAVAILABLE")]
        return time.monotonic(), *calls

    with loads.h2load(server, exchange, *flags):
        time.sleep(_SETTLE)
        before = counts()
        time.sleep(seconds)
        took, good, refused = (now - then for now, then in zip(counts(), before, strict=True))
    return good / took, refused / took


def _client(problem: Problem, server: Server, seconds: float, rate: float | None) -> tuple[float, float]:
    async def run() -> Tally:
        async with clients([server.http] * 4, retries=0) as connected:
            load = Load(connected, [probe(problem)], seconds)
            return await (load.at_rate(rate) if rate else load.by_callers(4))

    tally = asyncio.run(run())
    if tally.failures.keys() - {"UNAVAILABLE", UNSENT}:
        raise WrongReply(tally.first_messages)
    return tally.rate, tally.failures["UNAVAILABLE"] / tally.seconds
