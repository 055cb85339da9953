"""Every loss over both transports, small and large, with one bad call in twenty."""

import asyncio
import dataclasses
import random
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

import aiohttp
import grpc
import numpy as np

import lossd
from benchmarks import harness, wire
from benchmarks.harness import MB, Server, WrongReply, progress
from benchmarks.problem import SMALL, WIDE, Problem, cross_entropy, solved_by
from benchmarks.stress.common import Finding, clients, compile_cross_entropy, resident
from lossd.cli.bench.inputs import draw_call

_CALLERS = 32
_BAD_SHARE = 0.05
_LARGE_SHARE = 0.002
_WARM_UP_SHARE = 0.25

Step = Callable[[], Awaitable[None]]  # raises unless the reply is what it should be


def soak(seconds: float) -> Iterator[Finding]:
    small = _every_loss()
    large = [cross_entropy(WIDE), cross_entropy((37, 50_257))]
    with harness.lossd_server() as server:
        compile_cross_entropy(server)
        outcomes, memory = asyncio.run(_run(server, small, large, seconds))
        internal = server.metric("lossd_calls_total", code="INTERNAL")
        restarts = server.metric("lossd_worker_restarts_total")

    settled = memory[int(len(memory) * _WARM_UP_SHARE) :]
    fifth = max(1, len(settled) // 5)
    early, late = statistics.median(settled[:fifth]), statistics.median(settled[-fifth:])
    good, bad = outcomes.pop("good", 0), outcomes.pop("bad", 0)
    yield Finding(
        f"{seconds / 60:.3g} minutes of mixed load, {bad / (good + bad):.0%} of it bad calls",
        f"{good:,} right replies, {bad:,} right refusals, {outcomes.total()} wrong, "
        f"{internal:.0f} `INTERNAL`, {restarts:.0f} restarts; "
        f"the workers' memory went from {early / MB:.0f} to {late / MB:.0f} MB "
        f"({late / early - 1:+.1%}) after warm-up"
        + "".join(f"; {n}× {what}" for what, n in outcomes.most_common(3)),
        not outcomes and not internal and not restarts and late <= 1.05 * early,
    )


def _every_loss() -> list[Problem]:
    with lossd.local(workers=1, no_compile=True) as reference:
        return [
            solved_by(reference, loss["name"], draw_call(loss, shape, np.dtype(dtype), {}), gradient)
            for loss in reference.losses()
            for shape, dtype in ((SMALL, "float32"), ((7, 33), "float64"), ((61, 257), "float32"))
            for gradient in {False, loss["differentiable"]}
        ]


async def _run(
    server: Server, small: list[Problem], large: list[Problem], seconds: float
) -> tuple[Counter[str], list[float]]:
    outcomes: Counter[str] = Counter()
    memory: list[float] = []
    end = time.monotonic() + seconds
    async with (
        clients([server.http, server.grpc] * 4, retries=0) as connected,
        aiohttp.ClientSession(server.http) as session,
        grpc.aio.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel,
    ):
        good: list[Step] = [partial(_call, client, problem) for client in connected[:2] for problem in small]
        good += [partial(_call, random.choice(connected), problem) for problem in small]
        good += [
            partial(_post, session, encode(p)) for p in small for encode in (wire.rest_json, wire.rest_binary)
        ]
        heavy: list[Step] = [partial(_call, client, problem) for client in connected for problem in large]
        bad = list(_bad_steps(connected, session, channel))

        async def caller() -> None:
            while time.monotonic() < end:
                draw = random.random()
                steps = bad if draw < _BAD_SHARE else heavy if draw > 1 - _LARGE_SHARE else good
                try:
                    await random.choice(steps)()
                except Exception as error:
                    outcomes[repr(error)[:200]] += 1
                else:
                    outcomes["bad" if steps is bad else "good"] += 1

        callers = asyncio.gather(*(caller() for _ in range(_CALLERS)))
        workers = server.workers()
        while (await asyncio.wait([callers], timeout=1))[1]:
            memory.append(resident(workers))
            if len(memory) % 30 == 0:
                progress(f"soak: {outcomes.total():,} calls, {memory[-1] / MB:.0f} MB")
    return outcomes, memory


async def _call(client: lossd.AsyncClient, problem: Problem) -> None:
    send = client.gradient if problem.gradients else client.loss
    result = await send(problem.loss, **problem.inputs, **problem.options)
    problem.check(result.value, result.gradients)


async def _post(session: aiohttp.ClientSession, exchange: wire.Exchange, status: int = 200) -> None:
    async with session.post(exchange.path, data=exchange.body, headers=exchange.headers) as response:
        reply = await response.read()
    if response.status != status:
        raise WrongReply(f"status {response.status}, not {status}: {reply[:100]!r}")
    if status == 200:
        exchange.check(reply)


def _bad_steps(
    connected: list[lossd.AsyncClient], session: aiohttp.ClientSession, channel: grpc.aio.Channel
) -> Iterator[Step]:
    problem = cross_entropy(SMALL)
    logits, target = problem.inputs.values()

    async def refused(kind: type[Exception], loss: str, **changes: object) -> None:
        fresh = {f"field{random.random()}": 1} if not changes else {}  # new each time, so a cache would grow
        try:
            await random.choice(connected).gradient(loss, **problem.inputs | changes | fresh)
        except kind:
            return
        raise WrongReply(f"{loss} with bad {list(changes)} was answered")

    async def garbled_message() -> None:
        exchange = wire.grpc_unary(problem)
        call = channel.unary_unary(exchange.path)(exchange.body[:-7])
        if (code := await call.code()) != grpc.StatusCode.INVALID_ARGUMENT:
            raise WrongReply(f"a cut gRPC message gave {code}")

    invalid = partial(refused, lossd.InvalidArgument, problem.loss)
    yield invalid
    yield partial(invalid, logits=np.where(logits == logits.max(), np.nan, logits))
    yield partial(invalid, target=target + 10)
    yield partial(invalid, target=target[1:])
    yield partial(invalid, reduction="median")
    yield lambda: refused(lossd.NotFound, f"loss{random.randrange(10**9)}")
    yield lambda: refused(
        lossd.NotFound, problem.loss, logits=lossd.Ref(f"sha256:{random.randbytes(32).hex()}")
    )
    yield garbled_message
    for exchange in (wire.rest_json(problem), wire.rest_binary(problem)):
        yield partial(_post, session, dataclasses.replace(exchange, body=exchange.body[:-7]), 400)
