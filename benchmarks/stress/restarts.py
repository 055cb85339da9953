"""Workers and whole replicas end under load, and the client's default retries must hide it."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from benchmarks import harness
from benchmarks.harness import Server
from benchmarks.nginx import nginx
from benchmarks.problem import SMALL, WIDE, cross_entropy
from benchmarks.stress.common import Finding, clients, probe
from lossd.cli.bench.load import Load, Tally

_KILLS = 4


def killed_worker(seconds: float) -> Iterator[Finding]:
    with harness.lossd_server("--workers", 2) as server:

        def kill() -> None:
            for _ in range(_KILLS):
                time.sleep(seconds / _KILLS / 2)
                min(server.workers(), key=lambda worker: worker.create_time()).kill()
                time.sleep(seconds / _KILLS / 2)

        tally = asyncio.run(_load_during(server, kill))
        restarts, workers = server.metric("lossd_worker_restarts_total"), len(server.workers())
    yield Finding(
        f"One of two workers killed, {_KILLS} times, under load on both transports",
        f"{_summary(tally)}; {restarts:.0f} workers replaced",
        not tally.failures and (restarts, workers) == (_KILLS, 2),
    )


def rolling_restart(seconds: float) -> Iterator[Finding]:
    ports = [(harness.free_port(), harness.free_port()) for _ in range(3)]
    statuses = []
    with ExitStack() as stack:

        def start(http_port: int, grpc_port: int) -> Server:
            flags = ("--workers", 1, "--http-port", http_port, "--grpc-port", grpc_port)
            return stack.enter_context(harness.lossd_server(*flags))

        def roll() -> None:
            for replica in replicas:
                time.sleep(seconds / 4)
                replica.process.terminate()
                statuses.append(replica.process.wait(60))
                start(replica.http_port, replica.grpc_port)
            time.sleep(seconds / 4)

        replicas = [start(*pair) for pair in ports]
        tally = asyncio.run(_load_during(stack.enter_context(nginx(ports)), roll))
    yield Finding(
        "Three replicas restarted in turn behind nginx, under load on both transports",
        f"{_summary(tally)}; the exit statuses were {', '.join(map(str, statuses))}",
        not tally.failures and not any(statuses),
    )


async def _load_during(server: Server, disturb: Callable[[], None]) -> Tally:
    probes = [probe(cross_entropy(SMALL)) for _ in range(61)] * 30 + [probe(cross_entropy(WIDE))]
    async with clients([server.http, server.grpc] * 4) as connected:
        load = Load(connected, probes, seconds=600)
        running = asyncio.create_task(load.by_callers(32))
        await asyncio.to_thread(disturb)
        load.stop()
        return await running


def _summary(tally: Tally) -> str:
    kinds = [f"{count:,} {code} ({tally.first_messages[code]})" for code, count in tally.failures.items()]
    lost, slowest = ", ".join(kinds) or "none lost", tally.percentile(100) or 0
    return f"{len(tally.latencies):,} right replies, {lost}, the slowest in {slowest:,.0f} ms"
