"""Every way to call lossd. Each turns problems into a piece of work to time and the check of its result."""

import asyncio
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import lossd
from benchmarks import loads, wire
from benchmarks.harness import Server
from benchmarks.problem import Problem
from benchmarks.sweep.cases import Case
from lossd.client.arrays import to_array, to_torch

Trial = tuple[Callable[[], Any], Callable[[Any], None]]


class Interface(NamedTuple):
    open: Callable[..., AbstractContextManager[Trial]]  # given the server and the problems
    fits: Callable[[Case, dict[str, Any]], bool] = lambda case, loss: True
    several: bool = False  # takes several calls at once


@contextmanager
def _raw(encode: Callable[..., wire.Exchange], server: Server, *problems: Problem) -> Iterator[Trial]:
    exchange = encode(*problems)
    with loads.caller(server, exchange) as call:
        yield call, exchange.check


@contextmanager
def _stream(server: Server, *problems: Problem) -> Iterator[Trial]:
    exchange = wire.grpc_batch(*problems)
    outbox: SimpleQueue[bytes | None] = SimpleQueue()
    with wire.channel(server) as channel:
        replies = channel.stream_stream(exchange.path.replace("Batch", "Stream"))(iter(outbox.get, None))

        def call() -> bytes:
            outbox.put(exchange.body)
            return next(replies)

        try:
            yield call, exchange.check
        finally:
            outbox.put(None)


def _send(client: lossd.Client | lossd.AsyncClient, problem: Problem) -> Any:
    method = client.gradient if problem.gradients else client.loss
    return method(problem.loss, **problem.inputs, **problem.options)


@contextmanager
def _client(way: str, server: Server, problem: Problem) -> Iterator[Trial]:
    with lossd.Client(getattr(server, way)) as client:
        yield partial(_send, client, problem), lambda result: problem.check(result.value, result.gradients)


@contextmanager
def _async_client(way: str, server: Server, *problems: Problem) -> Iterator[Trial]:
    async def call() -> list[lossd.Result]:
        return await asyncio.gather(*(_send(client, problem) for problem in problems))

    def check(results: list[lossd.Result]) -> None:
        for problem, result in zip(problems, results, strict=True):
            problem.check(result.value, result.gradients)

    with asyncio.Runner() as runner:
        client = lossd.AsyncClient(getattr(server, way))
        try:
            yield partial(lambda loop: loop.run_until_complete(call()), runner.get_loop()), check
        finally:
            runner.run(client.close())


@contextmanager
def _remote_loss(server: Server, problem: Problem) -> Iterator[Trial]:
    from lossd.torch import RemoteLoss

    tensors = {name: to_torch(array, "cpu") for name, array in problem.inputs.items()}
    leaves = {name: tensors[name].requires_grad_() for name in problem.gradients}

    def call() -> Any:
        for leaf in leaves.values():
            leaf.grad = None
        value = criterion(**tensors)
        if leaves:
            value.backward()
        return value

    def check(value: Any) -> None:
        problem.check(value.item(), {name: to_array(leaf.grad, name) for name, leaf in leaves.items()})

    with lossd.Client(server.http) as client:
        criterion = RemoteLoss(client, problem.loss, **problem.options)
        yield call, check


@contextmanager
def _evaluate(server: Server, problem: Problem) -> Iterator[Trial]:
    """The problem's rows, in up to four batches."""
    shared = {name: array for name, array in problem.inputs.items() if name == "matrix"}
    rows = {name: array for name, array in problem.inputs.items() if name not in shared}
    count = min(4, *map(len, rows.values()))
    pieces = zip(*(np.array_split(array, count) for array in rows.values()), strict=True)
    batches = [dict(zip(rows, piece, strict=True)) for piece in pieces]
    with lossd.Client(server.http) as client:
        call = partial(client.evaluate, problem.loss, batches, **shared, **problem.options)
        yield call, lambda result: problem.check_value(result.value)


@contextmanager
def _command(server: Server, problem: Problem) -> Iterator[Trial]:
    """`lossd eval` on a Parquet file, from the start of its process to the end."""
    columns, words = {}, [f"{name}={value}" for name, value in problem.options.items()]
    for name, array in problem.inputs.items():
        for index, column in enumerate(array.reshape(len(array), -1).T):
            columns[f"{name}.{index}"] = column
        words.append(f"{name}={name}.*")
    with tempfile.NamedTemporaryFile(suffix=".parquet") as file:
        pq.write_table(pa.table(columns), file.name)
        command = [sys.executable, "-m", "lossd", "eval", problem.loss, file.name, *words]
        call = partial(subprocess.check_output, [*command, "--json", "--url", server.http])
        yield call, lambda output: problem.check_value(json.loads(output)["value"])


def _as_text(case: Case, loss: dict[str, Any]) -> bool:
    too_long = case.size == "huge" or ("matrix" in loss["example"] and case.shape[1] > 32)
    return not too_long and case.dtype in ("float32", "float64")


def _as_many_texts(case: Case, loss: dict[str, Any]) -> bool:
    return case.size == "tiny" and _as_text(case, loss)


def _in_batches(case: Case, loss: dict[str, Any]) -> bool:
    return case.want == "value" and loss["term"] != "call"


def _as_table(case: Case, loss: dict[str, Any]) -> bool:
    flat = all(np.ndim(loss["example"][name]) <= 2 and name != "matrix" for name in loss["forms"][0])
    return (
        _in_batches(case, loss) and flat and case.layout == "narrow" and case.dtype in ("float32", "float64")
    )


INTERFACES = {
    "rest-json": Interface(partial(_raw, wire.rest_json), _as_text),
    "rest-binary": Interface(partial(_raw, wire.rest_binary)),
    "rest-batch": Interface(partial(_raw, wire.rest_batch), _as_many_texts, several=True),
    "grpc-unary": Interface(partial(_raw, wire.grpc_unary)),
    "grpc-batch": Interface(partial(_raw, wire.grpc_batch), several=True),
    "grpc-stream": Interface(_stream, several=True),
    "v2-http": Interface(partial(_raw, wire.oip_binary)),
    "v2-grpc": Interface(partial(_raw, wire.oip_grpc)),
    "client-http": Interface(partial(_client, "http")),
    "client-grpc": Interface(partial(_client, "grpc")),
    "async-http": Interface(partial(_async_client, "http"), several=True),
    "async-grpc": Interface(partial(_async_client, "grpc"), several=True),
    "remote-loss": Interface(_remote_loss),
    "evaluate": Interface(_evaluate, _in_batches),
    "lossd-eval": Interface(_command, _as_table),
}
