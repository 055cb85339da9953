"""Rows in which the Python client is part of what is measured. Each call starts and ends as NumPy arrays."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import tritonclient.grpc.aio as triton_grpc
import tritonclient.http as triton_http

import lossd
from benchmarks import wire
from benchmarks.harness import Server, median_seconds
from benchmarks.problem import Problem

Call = Callable[[Problem], Awaitable[tuple[float, Any]]]


def async_client_rate(server: Server, problems: list[Problem], seconds: int) -> float:
    async def run() -> float:
        async with lossd.AsyncClient(server.grpc) as client:

            async def call(problem: Problem) -> tuple[float, Any]:
                result = await client.gradient(problem.loss, **problem.inputs)
                return result.value, result.gradients

            return await _rate(call, problems, seconds)

    return asyncio.run(run())


def tritonclient_rate(server: Server, problems: list[Problem], seconds: int) -> float:
    async def run() -> float:
        async with triton_grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client:

            async def call(problem: Problem) -> tuple[float, Any]:
                inputs = wire.oip_inputs(triton_grpc, problem, batch_axis=True)
                return wire.oip_reply(problem, await client.infer(problem.loss, inputs))

            return await _rate(call, problems, seconds)

    return asyncio.run(run())


async def _rate(call: Call, problems: list[Problem], seconds: int) -> float:
    """A caller for each problem. Every value is checked, and each caller's last gradient."""
    await call(problems[0])
    start, calls = time.perf_counter(), 0

    async def caller(problem: Problem) -> tuple[float, Any]:
        nonlocal calls
        while True:
            value, gradient = await call(problem)
            problem.check_value(value)
            calls += 1
            if time.perf_counter() > start + seconds:
                return value, gradient

    last_replies = await asyncio.gather(*map(caller, problems))
    rate = calls / (time.perf_counter() - start)
    for problem, reply in zip(problems, last_replies, strict=True):
        problem.check(*reply)
    return rate


def tritonclient_large_latency(server: Server, problem: Problem, seconds: int, batch_axis: bool) -> float:
    """A lone caller's median in milliseconds, over HTTP."""
    outputs = [triton_http.InferRequestedOutput(name) for name in wire.oip_outputs(problem)]
    with triton_http.InferenceServerClient(f"127.0.0.1:{server.http_port}") as client:

        def call() -> tuple[float, Any]:
            inputs = wire.oip_inputs(triton_http, problem, batch_axis)
            return wire.oip_reply(problem, client.infer(problem.loss, inputs, outputs=outputs))

        return 1e3 * median_seconds(call, seconds, lambda reply: problem.check(*reply))
