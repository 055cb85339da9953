"""Five times the peak rate is offered by h2load, whose cost for a refused call is small."""

import time
from collections.abc import Iterator

from benchmarks import harness, loads, wire
from benchmarks.harness import MB, Server, figure
from benchmarks.problem import SMALL, cross_entropy
from benchmarks.stress.common import Finding, compile_cross_entropy
from benchmarks.wire import Exchange

_FACTOR = 5
_SETTLE = 3  # seconds in which the backlog builds up


def overload(seconds: float) -> Iterator[Finding]:
    small, large = cross_entropy(SMALL), cross_entropy((500, 32_000))
    # The last two are h2load's connections and streams: those that find the peak, and those that overload.
    for name, exchange, peak, flood in (
        ("small REST", wire.rest_json(small), (64, 1), (960, 1)),
        ("small gRPC", wire.grpc_unary(small), (16, 4), (64, 64)),
        ("64 MB REST", wire.rest_binary(large), (6, 1), (160, 1)),
        ("64 MB gRPC", wire.grpc_unary(large), (6, 1), (160, 1)),
    ):
        with harness.lossd_server() as server:
            workers = server.workers()
            limit, idle = (
                server.metric("lossd_pending_limit_bytes"),
                sum(w.memory_info().rss for w in workers),
            )
            compile_cross_entropy(server)
            best, _ = _rates(server, exchange, seconds / 2, f"-c{peak[0]}", f"-m{peak[1]}")
            for worker in workers:
                harness.reset_peak_memory(worker)
            offered = f"--rps={_FACTOR * best / flood[0]}"
            # Callers connect over two seconds, so that their calls do not all fall due at once.
            ramp = [f"-r{flood[0] // 32}", "--rate-period=60ms"]
            good, refused = _rates(
                server, exchange, seconds, f"-c{flood[0]}", f"-m{flood[1]}", offered, *ramp
            )
            added = sum(map(harness.peak_memory, workers)) - idle
            faults = server.metric("lossd_calls_total", code="INTERNAL")
            wire.post(server, wire.rest_binary(small))
        yield Finding(
            f"{_FACTOR}× overload, {name} calls, up to {flood[0] * flood[1]:,} at once",
            f"{figure(good)} good replies a second, {good / best:.0%} of the peak, "
            f"and {figure(refused)} refusals; memory rose by {added / MB:,.0f} MB "
            f"of the {limit / MB:,.0f} allowed",
            good >= 0.8 * best and added <= limit and not faults,
        )


def _rates(server: Server, exchange: Exchange, seconds: float, *flags: str) -> tuple[float, float]:
    """Good replies and refusals a second, as the server counts them."""

    def counts() -> tuple[float, ...]:
        return time.monotonic(), *(server.metric("lossd_calls_total", code=c) for c in ("OK", "UNAVAILABLE"))

    with loads.h2load(server, exchange, f"-n{10**9}", *flags):
        time.sleep(_SETTLE)
        before = counts()
        time.sleep(seconds)
        took, good, refused = (now - then for now, then in zip(counts(), before, strict=True))
    return good / took, refused / took
