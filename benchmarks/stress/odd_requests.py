"""Odd but valid requests, for every loss: their time and memory, and those of ten times their size."""

import http.client
import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import orjson

import lossd
from benchmarks import harness
from benchmarks.harness import MB, Server, WrongReply, figure
from benchmarks.stress.common import Finding
from lossd import safetensors

Loss = dict[str, Any]  # as the catalogue describes it
Store = Callable[[np.ndarray], str]

_SIZE_PER_SECOND, _LARGEST = 128 << 10, 1 << 20  # ten times that must fit --max-json-size
_MOST_GROWTH = 20  # of the time, for ten times the size
_NOISE = 0.005  # seconds


class Request(NamedTuple):
    path: str
    body: bytes
    headers: dict[str, str] = {}  # noqa: RUF012


def _split(loss: Loss) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The example's inputs that have a row for each example, and its other fields."""
    by_row = {entry["name"] for entry in loss["inputs"] if entry["kind"] != "shared"}
    rows = {name: np.array(it) for name, it in loss["example"].items() if name in by_row and np.ndim(it)}
    has_axis = loss["term"] == "row" and any(option["name"] == "axis" for option in loss["options"])
    others = {name: it for name, it in loss["example"].items() if name not in rows}
    return rows, others | ({"axis": -1} if has_axis else {})


def _repeated(loss: Loss, rows: dict[str, np.ndarray], elements: int) -> dict[str, np.ndarray]:
    """Where the work grows faster than the inputs, it is the work that follows `elements`."""
    times = elements // sum(array.size for array in rows.values())
    times = max(int(times**0.5) if loss["superlinear"] else times, 1)
    return {name: np.concatenate([array] * times) for name, array in rows.items()}


def _with_more_axes(loss: Loss, rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Axes of length 1 after the first, up to the limit."""
    more = 0 if loss["superlinear"] else 8 - max(array.ndim for array in rows.values())
    return {name: array.reshape(len(array), *[1] * more, *array.shape[1:]) for name, array in rows.items()}


def _path(loss: Loss) -> str:
    return f"/v1/{'gradient' if loss['differentiable'] else 'loss'}/{loss['name']}"


def empty_axes(loss: Loss, size: int, store: Store) -> Request:
    """No terms, but a JSON reply of about `size` bytes of brackets."""
    rows, others = _split(loss)
    start = (0,) if loss["term"] in ("example", "call") else (size // 8, 1, 1, 0)
    refs = {name: {"ref": store(np.zeros(start + array.shape[1:]))} for name, array in rows.items()}
    return Request(_path(loss), orjson.dumps(refs | others))


def long_text(loss: Loss, size: int, store: Store) -> Request:
    """Spaces between the fields, and as many in the query and the headers as they take."""
    body = json.dumps(loss["example"], separators=(",", ":" + " " * (size // len(loss["example"]))))
    padding = min(size // 100, 30_000)
    return Request(f"{_path(loss)}?{'&' * padding}", body.encode(), {"Accept": "," * padding})


def many_calls_on_one_ref(loss: Loss, size: int, store: Store) -> Request:
    rows, others = _split(loss)
    refs = {name: {"ref": store(array)} for name, array in _repeated(loss, rows, 200_000).items()}
    calls = [{"loss": loss["name"], **refs, **others}] * (size >> 17)
    return Request("/v1/batch", orjson.dumps({"calls": calls}))


def deep_json(loss: Loss, size: int, store: Store) -> Request:
    """Eight axes, and one `true` among the weights, which keeps the quick parser from it."""
    rows, others = _split(loss)
    tensors = _with_more_axes(loss, _repeated(loss, rows, size // 16))
    weights = {"sample_weight": [True] + [1] * (len(next(iter(tensors.values()))) - 1)}
    fields = tensors | others | ({} if loss["term"] == "call" else weights)
    return Request(_path(loss), orjson.dumps(fields, option=orjson.OPT_SERIALIZE_NUMPY))


def half_precision_as_json(loss: Loss, size: int, store: Store) -> Request:
    """The reply whose text is longest for the size of its arrays."""
    rows, others = _split(loss)
    tensors = {name: array.astype(np.float16) for name, array in _repeated(loss, rows, size // 4).items()}
    query = "&".join(f"{name}={store(np.array(it)) if np.ndim(it) else it}" for name, it in others.items())
    headers = {"Content-Type": safetensors.CONTENT_TYPE, "Accept": "application/json"}
    return Request(f"{_path(loss)}?{query}", b"".join(safetensors.encode(tensors)), headers)


KINDS = (empty_axes, long_text, many_calls_on_one_ref, deep_json, half_precision_as_json)


def has_rows(loss: Loss) -> bool:
    return bool(_split(loss)[0])


def odd_requests(seconds: float) -> Iterator[Finding]:
    size = min(max(round(seconds), 1) * _SIZE_PER_SECOND, _LARGEST)
    for kind in KINDS:
        with (
            harness.lossd_server("--workers", 1, "--no-compile") as server,
            lossd.Client(server.http) as client,
        ):
            (worker,), times = server.workers(), {}
            idle = worker.memory_info().rss
            for loss in filter(has_rows, client.losses()):
                requests = (kind(loss, factor * size, client.put) for factor in (1, 10))
                times[loss["name"]] = [_seconds(server, request) for request in requests]
            added = harness.peak_memory(worker) - idle
        slowest = max(times, key=lambda name: times[name][1])
        growth = max(large / (small + _NOISE) for small, large in times.values())
        small, large = 1e3 * np.median(list(times.values()), axis=0)
        yield Finding(
            f"Odd requests, {len(times)} losses: " + kind.__name__.replace("_", " ").replace("json", "JSON"),
            f"a median of {figure(small)} ms, and {figure(large)} ms at ten times the size "
            f"({slowest}: {figure(1e3 * times[slowest][1])} ms); no loss's time grew more than "
            f"{figure(growth)}×; memory rose by {added / MB:,.0f} MB",
            growth <= _MOST_GROWTH,
        )


def _seconds(server: Server, request: Request) -> float:
    with closing(http.client.HTTPConnection("127.0.0.1", server.http_port)) as connection:
        start = time.perf_counter()
        connection.request("POST", *request)
        reply = connection.getresponse().read()
        took = time.perf_counter() - start
    if b'"error"' in reply:
        raise WrongReply(reply[:300].decode(errors="replace"))
    return took
