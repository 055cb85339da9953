"""Linear models on stored data, beside scikit-learn and torch in the caller's own process.

python -m benchmarks.linear [--rows logistic output-layer scaling] [--json FILE]
"""

import argparse
import multiprocessing
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

import lossd
from benchmarks import harness
from benchmarks.harness import MB, Server, WrongReply, figure, median_seconds

FEATURES, TOKENS, WIDTH, VOCABULARY = 100, 2048, 768, 50_257


class Row(NamedTuple):
    case: str
    lossd: float
    other: float
    against: str
    target: str


def close(found: Any, expected: Any, tolerance: float) -> None:
    error = np.abs(np.asarray(found) - expected).max() / np.abs(expected).max()
    if not error <= tolerance:
        raise WrongReply(f"off by {error:.1e} of the largest value")


def extra_memory(process: psutil.Process, work: Callable[[], Any]) -> int:
    """How far the memory that no file backs rises during `work`, sampled every millisecond."""

    def own() -> int:
        memory = process.memory_info()
        return memory.rss - memory.shared

    samples, done = [own()], threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(own())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        done.set()
        sampler.join()
    return max(samples) - samples[0]


def logistic_data(rows: int, dtype: type) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    features = random.random((rows, FEATURES), dtype)
    features -= 0.5
    return features, random.integers(2, size=rows).astype(dtype), random.normal(size=FEATURES + 1) / 3


def in_scikit_learn(features: np.ndarray, target: np.ndarray, x: np.ndarray) -> Callable[[], Any]:
    from sklearn._loss import HalfBinomialLoss
    from sklearn.linear_model._linear_loss import LinearModelLoss

    loss, threads = (
        LinearModelLoss(HalfBinomialLoss(), fit_intercept=True),
        len(psutil.Process().cpu_affinity()),
    )
    x = x.astype(features.dtype)
    return lambda: loss.loss_gradient(x, features, target, l2_reg_strength=0.01, n_threads=threads)


def time_logistic(server: Server, rows: int, dtype: type, seconds: float) -> tuple[float, float, int]:
    """Our time, scikit-learn's, and the memory that our first call adds."""
    features, target, x = logistic_data(rows, dtype)
    theirs = in_scikit_learn(features, target, x)
    expected = in_scikit_learn(features.astype(float, copy=False), target.astype(float), x)()

    def check(reply: tuple[float, np.ndarray]) -> None:
        for found, wanted in zip(reply, expected, strict=True):
            close(found, wanted, 1e-10 if dtype is np.float64 else 1e-4)

    with lossd.Client(server.http) as client:
        objective = client.objective("logistic", features=features, target=target, l2=0.01)
        memory = extra_memory(server.workers()[0], lambda: objective(x))
        harness.warm_until_compiled(server, lambda: objective(x), patience=60)
        ours = median_seconds(lambda: objective(x), seconds, check)
        for tensor in client.tensors():
            client.delete(tensor.ref)
    return ours, median_seconds(theirs, seconds), memory


def logistic(server: Server, seconds: float) -> Iterator[Row]:
    for dtype in (np.float64, np.float32):
        ours, theirs, _ = time_logistic(server, 1_000_000, dtype, seconds)
        case = f"logistic objective, 1,000,000×100 {dtype.__name__}, ms"
        yield Row(case, ours * 1e3, theirs * 1e3, "scikit-learn", "1.3× less; goal 2×")


def scaling(server: Server, seconds: float) -> Iterator[Row]:
    # Both are far larger than the processor's cache, which would flatter the smaller one.
    small, _, small_memory = time_logistic(server, 400_000, np.float64, seconds)
    large, _, large_memory = time_logistic(server, 4_000_000, np.float64, seconds)
    yield Row("4,000,000 rows, ms", large * 1e3, small * 1e3, "400,000 rows", "at most 11× more")
    yield Row("the same, extra MB", large_memory / MB, small_memory / MB, "400,000 rows", "flat")


def output_layer_data() -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {
        "features": random.standard_normal((TOKENS, WIDTH), np.float32),
        "coefficients": random.standard_normal((VOCABULARY, WIDTH), np.float32) * np.float32(0.05),
        "target": random.integers(VOCABULARY, size=TOKENS),
    }


def output_layer_in_torch() -> tuple[float, int, tuple[Any, ...]]:
    import torch
    import torch.nn.functional as F

    hidden, weight, target = map(torch.from_numpy, output_layer_data().values())
    leaves = hidden.requires_grad_(), weight.requires_grad_()

    def work() -> tuple[Any, ...]:
        value = F.cross_entropy(F.linear(hidden, weight), target)
        return value.item(), *(gradient.numpy() for gradient in torch.autograd.grad(value, leaves))

    memory = extra_memory(psutil.Process(), work)
    return median_seconds(work, 0), memory, work()


def output_layer(server: Server, seconds: float) -> Iterator[Row]:
    # In a process of its own, so that its memory and its idle threads are not in lossd's way.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        their_time, their_memory, expected = process.submit(output_layer_in_torch).result()

    def check(result: lossd.Result) -> None:
        found = result.value, result.gradients["features"], result.gradients["coefficients"]
        for pair in zip(found, expected, strict=True):
            close(*pair, 1e-4)

    with lossd.Client(server.http) as client:
        data: dict[str, Any] = output_layer_data()
        data["coefficients"] = client.put(data["coefficients"])

        def work() -> lossd.Result:
            return client.gradient("cross_entropy", **data, wrt=["features", "coefficients"])

        memory = extra_memory(server.workers()[0], work)
        harness.warm_until_compiled(server, work, patience=60)
        ours = median_seconds(work, seconds, check)
    case = f"output layer {TOKENS:,}×{WIDTH}×{VOCABULARY:,} with both gradients, ms"
    yield Row(case, ours * 1e3, their_time * 1e3, "torch", "no more")
    yield Row("the same, extra MB", memory / MB, their_memory / MB, "torch", "4× less")


ROWS = {"logistic": logistic, "output-layer": output_layer, "scaling": scaling}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seconds", type=float, default=2, help="to repeat each case for")
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()

    rows: list[Row] = []
    for name in arguments.rows:
        harness.progress(name)
        # A lone caller reaches one worker, however many there are, and that worker uses every core.
        with harness.lossd_server("--device", "cpu", "--workers", 1) as server:
            rows += ROWS[name](server, arguments.seconds)

    def ratio(row: Row) -> str:
        low, high = sorted((row.lossd, row.other))
        return (
            f"{figure(high / low)}× {'less' if row.lossd < row.other else 'more'}"
            if low and row.target != "flat"
            else ""
        )

    table = [(r.case, figure(r.lossd), f"{figure(r.other)} ({r.against})", ratio(r), r.target) for r in rows]
    print(harness.markdown_table(["case", "lossd", "beside", "ratio", "target"], table))
    if arguments.json:
        harness.write_json(arguments.json, [row._asdict() for row in rows])


if __name__ == "__main__":
    main()
