"""The losses of forecasts, policies, ranking, survival and boxes through a server, with their gradients.

python -m benchmarks.catalogue [--rows peers output-layer paths] [--size 1] [--json FILE]

`benchmarks.kernels` has the same losses beside torch.compile.
"""

import argparse
import http.client
import json
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

import lossd
from benchmarks import harness, kernels
from benchmarks.harness import MB, Server, figure, median_seconds
from benchmarks.linear import TOKENS, VOCABULARY, WIDTH, Row, close, extra_memory

LOSSES = ["multi_quantile", "crps", "gaussian_crps", "smape", "ppo", "topk_distillation", "listnet"]
LOSSES += ["lambdarank", "ndcg_loss", "cox", "tversky", "giou"]
WRT = ["features", "coefficients"]


def ensembles(cases: int, members: int) -> dict[str, Any]:
    values = np.random.default_rng(0).standard_normal((cases, members + 1))
    return {"prediction": values[:, 1:].copy(), "target": values[:, 0].copy()}


def cohort(rows: int) -> dict[str, Any]:
    """Times in days over ten years, so that many are tied."""
    random = np.random.default_rng(0)
    time, event = random.integers(1, 3650, rows).astype(float), (random.random(rows) < 0.6).astype(float)
    return {"prediction": random.standard_normal(rows), "time": time, "event": event}


def peers(server: Server, size: float, seconds: float) -> Iterator[Row]:
    import scoringrules
    from statsmodels.duration.hazard_regression import PHReg

    with lossd.Client(server.http) as client:

        def ours(
            loss: str, fields: dict[str, Any], expected: float | None = None, call: Any = client.gradient
        ) -> float:
            def check(result: lossd.Result) -> None:
                close(result.sum, result.sum if expected is None else expected, 1e-9)

            return 1e3 * median_seconds(lambda: call(loss, **fields), seconds, check)

        cases, rows = int(50_000 * size), int(100_000 * size)
        data = ensembles(cases, 50)
        score = partial(scoringrules.crps_ensemble, data["target"], data["prediction"], estimator="qd")
        few = ours("crps", data, score().sum())
        theirs = 1e3 * median_seconds(score, seconds)
        yield Row(f"`crps`, {cases:,}×50, ms", few, theirs, "scoringrules' value", "2× less")
        alone = ours("crps", data, score().sum(), client.loss)
        yield Row("the same with no gradient, ms", alone, theirs, "scoringrules' value", "")
        many = ours("crps", ensembles(max(1, cases // 1000), 50_000))
        yield Row(
            "as many numbers in ensembles of 50,000, ms", many, few, "ensembles of 50", "n log n: 2.8× more"
        )

        data = cohort(rows)

        def likelihood() -> float:
            model = PHReg(data["time"], data["prediction"][:, None], data["event"], ties="efron")
            return -model.loglike(np.ones(1))

        few, theirs = ours("cox", data, likelihood()), 1e3 * median_seconds(likelihood, 0, at_least=1)
        yield Row(f"`cox`, {rows:,} rows, ms", few, theirs, "statsmodels' value", "2× less")
        yield Row(
            "ten times the rows, ms",
            ours("cox", cohort(10 * rows)),
            few,
            f"{rows:,} rows",
            "n log n: 12× more",
        )


def output_layer_data(loss: str, tokens: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    data = {
        "features": random.standard_normal((tokens, WIDTH), np.float32),
        "coefficients": random.standard_normal((VOCABULARY, WIDTH), np.float32) * np.float32(0.05),
    }
    if loss == "ppo":
        old, advantages = random.standard_normal((2, tokens), np.float32)
        return data | {
            "target": random.integers(VOCABULARY, size=tokens),
            "old_log_probs": old - 12,
            "advantages": advantages,
        }
    indices = np.stack([random.choice(VOCABULARY, 20, replace=False) for _ in range(tokens)])
    return data | {
        "teacher_indices": indices,
        "teacher_log_probs": -3.2 - random.random((tokens, 20), np.float32),
    }


def output_layer_in_torch(loss: str, tokens: int) -> tuple[float, int, tuple[Any, ...]]:
    given = {name: torch.from_numpy(it) for name, it in output_layer_data(loss, tokens).items()}
    hidden, layer = (given.pop(name).requires_grad_() for name in WRT)

    def work() -> tuple[Any, ...]:
        value = getattr(kernels.references, loss)(logits=hidden @ layer.T, **given).mean()
        return value.item(), *(gradient.numpy() for gradient in torch.autograd.grad(value, (hidden, layer)))

    memory, replies = extra_memory(psutil.Process(), work), list[Any]()
    return median_seconds(work, 0, replies.append, at_least=2), memory, replies[0]


def output_layer(loss: str, server: Server, size: float, seconds: float) -> Iterator[Row]:
    tokens = int(TOKENS * size)
    # In a process of its own, so that its memory and its idle threads are not in lossd's way.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        their_time, their_memory, expected = process.submit(output_layer_in_torch, loss, tokens).result()

    def check(result: lossd.Result) -> None:
        for pair in zip((result.value, *(result.gradients[name] for name in WRT)), expected, strict=True):
            close(*pair, 1e-3)

    with lossd.Client(server.http) as client:
        data: dict[str, Any] = output_layer_data(loss, tokens)
        work = partial(
            client.gradient, loss, **data | {"coefficients": client.put(data["coefficients"])}, wrt=WRT
        )
        memory = extra_memory(server.workers()[0], work)
        harness.wait_for_builds(server)
        ours = median_seconds(work, seconds, check, at_least=2)
    case = f"`{loss}` behind {tokens:,}×{WIDTH}×{VOCABULARY:,} with both gradients, ms"
    yield Row(case, ours * 1e3, their_time * 1e3, "torch", "no more")
    yield Row("the same, extra MB", memory / MB, their_memory / MB, "torch", "4× less")


def paths(server: Server, size: float, seconds: float) -> Iterator[Row]:
    """Each loss as JSON and through the client, beside the engine in this process."""

    def row(case: kernels.Case, way: str, fields: dict[str, Any], work: Callable[[], float]) -> Row:
        own = kernels.in_lossd(case, fields)
        median_seconds(work, seconds / 8)
        while server.metric("lossd_kernels_building"):
            harness.wait_for_builds(server)
        served = median_seconds(work, seconds / 8, partial(close, expected=own()[0], tolerance=1e-4))
        alone = median_seconds(own, seconds / 8)
        return Row(f"`{case.name}`, {way}, ms", served * 1e3, alone * 1e3, "the engine alone", "")

    def as_json(case: kernels.Case, body: str) -> float:
        route = f"/v1/{'gradient' if case.outputs else 'loss'}/{case.name}"
        connection.request("POST", route, body, {"Content-Type": "application/json"})
        return json.load(connection.getresponse())["value"]

    def by_client(case: kernels.Case, fields: dict[str, Any]) -> float:
        return (client.gradient if case.outputs else client.loss)(case.name, **fields).value

    with lossd.Client(server.http) as client:
        for name in LOSSES:
            case, connection = kernels.CASES[name], http.client.HTTPConnection("127.0.0.1", server.http_port)
            small = kernels.fields_for(
                case, 10, 0, 320 * (16 if name == "cox" else kernels.PAIRWISE.get(name, 1))
            )
            large = kernels.fields_for(case, 1000, 0, int(kernels.ELEMENTS * size / 4))
            body = json.dumps({field: np.asarray(it).tolist() for field, it in small.items()})
            yield row(case, "small, JSON", small, partial(as_json, case, body))
            yield row(case, "small, client", small, partial(by_client, case, small))
            yield row(case, "large, client", large, partial(by_client, case, large))


ROWS = {
    "peers": [peers],
    "output-layer": [partial(output_layer, "ppo"), partial(output_layer, "topk_distillation")],
    "paths": [paths],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--size", type=float, default=1, help="multiplies the large inputs")
    parser.add_argument("--seconds", type=float, default=1, help="to repeat each case for")
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()

    rows: list[Row] = []
    for name in arguments.rows:
        for measure in ROWS[name]:
            harness.progress(name)
            with harness.lossd_server("--device", "cpu", "--workers", 1) as server:
                rows += measure(server, arguments.size, arguments.seconds)
    table = [
        (
            r.case,
            figure(r.lossd),
            f"{figure(r.other)} ({r.against})",
            f"{figure(r.lossd / r.other)}×",
            r.target,
        )
        for r in rows
    ]
    print(harness.markdown_table(["case", "lossd", "beside", "lossd / that", "target"], table))
    if arguments.json:
        harness.write_json(arguments.json, [row._asdict() for row in rows])


if __name__ == "__main__":
    main()
