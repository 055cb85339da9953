"""Every loss with its gradient on 16M float32 elements: the engine beside torch on the same cores.

python -m benchmarks.kernels [--loss NAME …] [--width 1000] [--json FILE]

torch runs the plain formulas that the tests use as references, under autograd and under torch.compile:
first with glibc's allocator as users have it, then with freed memory kept, as lossd's workers do.
"""

import argparse
import asyncio
import functools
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

ELEMENTS = 1 << 24


def fields_for(case: Case, width: int) -> dict[str, Any]:
    per_row = {Axes.TERM: 1, Axes.SEQUENCE: 7 * width}.get(case.form.axes, width)
    rows = int(ELEMENTS**0.5) if case.loss.traits.coupled else ELEMENTS // per_row
    drawn = draw(case, rows, width, seed=int.from_bytes(os.urandom(4)))
    return {
        name: it.astype(np.float32) if getattr(it, "dtype", 0) == np.float64 else it
        for name, it in drawn.items()
    }


def in_torch(case: Case, fields: dict[str, Any], compiled: bool) -> Callable[[], tuple[float, Any]]:
    given = {name: torch.from_numpy(it) if isinstance(it, np.ndarray) else it for name, it in fields.items()}
    leaves = [given[name].requires_grad_() for name in case.form.outputs]
    terms = getattr(references, case.name)

    def value(given: dict[str, Any]) -> torch.Tensor:
        total = terms(**given).sum() if case.loss.family == "penalties" else terms(**given).mean()
        return total.sqrt() if case.loss.traits.finish else total

    function = torch.compile(value, dynamic=False) if compiled else value

    def step() -> tuple[float, Any]:
        result = function(given)
        return result.item(), torch.autograd.grad(result, leaves)[0].numpy() if leaves else None

    step()
    return step


def check(case: Case, result: Any, value: float, gradient: np.ndarray | None) -> None:
    """torch computes in float32 too, and its plain formulas are the less exact."""
    if abs(result.value - value) > 1e-3 * abs(value):
        raise WrongReply(f"{case.name}: {result.value} is not {value}")
    if gradient is not None:
        difference = result.gradients[case.form.outputs[0]] - gradient
        if not np.abs(difference).sum() <= 1e-3 * np.abs(gradient).sum():
            raise WrongReply(f"{case.name}: the gradients differ")


def main() -> None:
    cases = {case.name: case for case in FORMS if case.index == 0}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--loss", nargs="+", choices=cases, default=sorted(cases), metavar="NAME")
    parser.add_argument("--width", type=int, default=1000, help="of a row, for losses that have rows")
    parser.add_argument("--seconds", type=float, default=0.3, help="to repeat each timing for")
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()
    cores, loop = len(os.sched_getaffinity(0)), asyncio.new_event_loop()

    async def start() -> Engine:
        return Engine("cpu", cores, kernel_cache=platformdirs.user_cache_path("lossd") / "kernels")

    engine = loop.run_until_complete(start())
    timed = functools.partial(median_seconds, seconds=arguments.seconds)
    torch.set_num_threads(cores)
    torch._dynamo.config.recompile_limit = 2 * len(cases)  # every loss goes through one function here
    rows = [{"loss": name} for name in arguments.loss]
    for row in rows:
        case = cases[row["loss"]]
        fields = fields_for(case, arguments.width)
        row["autograd"] = timed(in_torch(case, fields, False))
        row["compile"] = timed(in_torch(case, fields, True))
        harness.progress(str(row))

    heap.keep_freed_memory()  # there is no way back, so this comes second
    for row in rows:
        case = cases[row["loss"]]
        fields = fields_for(case, arguments.width)
        tensors = {name: it for name, it in fields.items() if isinstance(it, np.ndarray)}

        def ours(case: Case = case, tensors: dict[str, Any] = tensors) -> Any:
            job = engine.prepare(case.name, bool(case.form.outputs), tensors, case.options)
            return loop.run_until_complete(engine.run(job))

        ours()
        engine.kernels.wait()
        compiled = in_torch(case, fields, True)
        row["compile, heap kept"] = timed(compiled)
        check(case, ours(), *compiled())
        row["lossd"] = timed(ours)
        harness.progress(str(row))
    engine.close()

    peers = ["autograd", "compile", "compile, heap kept"]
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
