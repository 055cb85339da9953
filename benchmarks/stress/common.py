"""What the stress tests share."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, NamedTuple

import psutil

import lossd
from benchmarks import harness, wire
from benchmarks.harness import Server
from benchmarks.problem import SMALL, WIDE, Problem, cross_entropy
from lossd.cli.bench.load import Load, Tally
from lossd.cli.bench.probe import Probe


class Finding(NamedTuple):
    test: str
    result: str
    held: bool


def probe(problem: Problem) -> Probe:
    right = lossd.Result(problem.value, sum=0, count=0, gradients=problem.gradients)
    return Probe(problem.loss, bool(problem.gradients), problem.inputs | problem.options).expect(right)


def small_probes() -> list[Probe]:
    return [probe(cross_entropy(SMALL)) for _ in range(61)]


@asynccontextmanager
async def clients(urls: Sequence[str], **settings: Any) -> AsyncIterator[list[lossd.AsyncClient]]:
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(lossd.AsyncClient(url, **settings)) for url in urls]


def steady_small_calls(url: str, rate: float, seconds: float) -> Tally:
    """With no retries, and latency counted from when each call was due."""

    async def run() -> Tally:
        async with clients([url], retries=0) as connected:
            probes = small_probes()
            await probes[0].send(connected[0])
            return await Load(connected, probes, seconds).at_rate(rate)

    return asyncio.run(run())


def compile_cross_entropy(server: Server) -> None:
    exchange = wire.rest_binary(cross_entropy(WIDE))
    if not harness.warm_until_compiled(server, lambda: wire.post(server, exchange)):
        raise SystemExit("lossd's compiled path never served")


def resident(workers: Sequence[psutil.Process]) -> int:
    return sum(worker.memory_info().rss for worker in workers if worker.is_running())


def failures(tally: Tally) -> str:
    kinds = [f"{count:,} {code} ({tally.first_messages[code]})" for code, count in tally.failures.items()]
    return ", ".join(kinds) or "none failed"
