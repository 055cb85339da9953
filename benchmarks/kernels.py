"""Every loss with its gradient on 16M float32 elements: the engine beside torch on the same cores.

python -m benchmarks.kernels [--loss NAME …] [--width 1000] [--json FILE]

torch runs the plain formulas that the tests use as references, under autograd and under torch.compile:
both with glibc's allocator as users have it, and with freed memory kept, as lossd's workers do.
`crps` and `lambdarank` have as many pairs as the others have elements, and `cox` a sixteenth of the rows.
"""

import argparse
import asyncio
import functools
import importlib
import multiprocessing
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import torch

from benchmarks import harness
from benchmarks.harness import WrongReply, figure, median_seconds
from lossd_service.engine import Engine
from lossd_service.losses import Axes
from lossd_service.server import heap

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from losses import references
from losses.calls import FORMS, Case, draw

Reply = tuple[float, Any]  # the value, and the first gradient if there is one
Step = Callable[[], Reply]

ELEMENTS = 1 << 24
CASES = {case.name: case for case in FORMS if case.index == 0}
CORES = len(os.sched_getaffinity(0))
PAIRWISE = {"crps": 50, "lambdarank": 100}  # the widths at which their plain formulas' pairs are counted


def sorted_cox(prediction: torch.Tensor, time: torch.Tensor, event: torch.Tensor) -> torch.Tensor:
    """As it is usually written, with no regard for ties. The tests' reference would take n² memory."""
    order = time.argsort(descending=True)
    return (prediction[order].logcumsumexp(0) - prediction[order]) * event[order] / event.mean()


def fields_for(case: Case, width: int, seed: int, elements: int = ELEMENTS) -> dict[str, Any]:
    width = PAIRWISE.get(case.name) or case.form.inputs[case.form.first].length or width
    per_row = {Axes.TERM: 1, Axes.SEQUENCE: 7 * width}.get(case.form.axes, width)
    rows = max(1, elements // (per_row * PAIRWISE.get(case.name, 1)))
    rows = {"info_nce": int(elements**0.5), "cox": elements // 16}.get(case.name, rows)
    drawn = draw(case, rows, width, seed)
    return {
        name: it.astype(np.float32) if getattr(it, "dtype", 0) == np.float64 else it
        for name, it in drawn.items()
    }


def in_torch(case: Case, fields: dict[str, Any], compiled: bool) -> Step:
    torch.set_num_threads(CORES)
    given = {name: torch.from_numpy(it) if isinstance(it, np.ndarray) else it for name, it in fields.items()}
    leaves = [given[name].requires_grad_() for name in case.outputs]
    terms = sorted_cox if case.name == "cox" else getattr(references, case.name)

    def value(given: dict[str, Any]) -> torch.Tensor:
        total = terms(**given).sum() if case.loss.family == "penalties" else terms(**given).mean()
        return total.sqrt() if case.loss.traits.finish else total

    function = torch.compile(value, dynamic=False) if compiled else value

    def step() -> Reply:
        result = function(given)
        return result.item(), torch.autograd.grad(result, leaves)[0].numpy() if leaves else None

    step()
    return step


def in_lossd(case: Case, fields: dict[str, Any]) -> Step:
    async def start() -> Engine:
        return Engine("cpu", CORES, kernel_cache=platformdirs.user_cache_path("lossd") / "kernels")

    loop = asyncio.new_event_loop()
    engine = loop.run_until_complete(start())
    tensors = {name: it for name, it in fields.items() if isinstance(it, np.ndarray)}

    def step() -> Reply:
        job = engine.prepare(case.name, bool(case.form.outputs), tensors, case.options)
        result = loop.run_until_complete(engine.run(job))
        return result.value, next(iter(result.gradients.values()), None)

    step()
    engine.kernels.wait()
    return step


# Each way to compute, and whether freed memory is kept.
WAYS: dict[str, tuple[Callable[[Case, dict[str, Any]], Step], bool]] = {
    "autograd": (functools.partial(in_torch, compiled=False), False),
    "compile": (functools.partial(in_torch, compiled=True), False),
    "compile, heap kept": (functools.partial(in_torch, compiled=True), True),
    "lossd": (in_lossd, True),
}


def measure(way: str, name: str, width: int, seed: int, seconds: float) -> tuple[float, Reply]:
    prepare, keeps_memory = WAYS[way]
    if keeps_memory:
        heap.keep_freed_memory()
    step = prepare(CASES[name], fields_for(CASES[name], width, seed))
    reply = step()
    return median_seconds(step, seconds), reply


def in_a_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Earlier work would leave holes in the heap, and any earlier thread an arena that keeps no memory."""
    fork = multiprocessing.get_context("fork")
    results, report = fork.Pipe(duplex=False)
    child = fork.Process(target=lambda: report.send(function(*arguments)))
    child.start()
    report.close()
    result = results.recv()
    child.join()
    return result


def check(name: str, ours: Reply, theirs: Reply) -> None:
    """torch computes in float32 too, and its plain formulas are the less exact."""
    (value, gradient), (expected, slopes) = ours, theirs
    if abs(value - expected) > 1e-3 * abs(expected):
        raise WrongReply(f"{name}: {value} is not {expected}")
    if slopes is not None and not np.abs(gradient - slopes).sum() <= 1e-3 * np.abs(slopes).sum():
        raise WrongReply(f"{name}: the gradients differ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--loss", nargs="+", choices=CASES, default=sorted(CASES), metavar="NAME")
    parser.add_argument("--width", type=int, default=1000, help="of a row, for losses that have rows")
    parser.add_argument("--seconds", type=float, default=1, help="to repeat each timing for")
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()

    importlib.import_module("torch._inductor.compile_fx")  # once, for all the processes
    rows: list[dict[str, Any]] = []
    for name in arguments.loss:
        row, replies, seed = {"loss": name}, {}, int.from_bytes(os.urandom(4))
        for way in WAYS:
            row[way], replies[way] = in_a_process(
                measure, way, name, arguments.width, seed, arguments.seconds
            )
        check(name, replies["lossd"], replies["compile"])
        rows.append(row)
        harness.progress(str(row))

    peers = [way for way in WAYS if way != "lossd"]
    table = [
        [
            f"`{row['loss']}`",
            figure(row["lossd"] * 1e3),
            *(f"{row[peer] / row['lossd']:.1f}×" for peer in peers),
        ]
        for row in rows
    ]
    print(harness.markdown_table(["loss", "lossd, ms", *(f"against {peer}" for peer in peers)], table))
    if arguments.json:
        harness.write_json(arguments.json, rows)


if __name__ == "__main__":
    main()
