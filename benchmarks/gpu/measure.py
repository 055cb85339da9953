"""Time, memory and error on a device. A CPU stands in for the GPU in a rehearsal."""

import importlib
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.harness import progress

Step = Callable[[], Sequence[Tensor]]  # the value, then the gradients


class Row(NamedTuple):
    case: str
    who: str
    ms: float
    of_a_copy: float | None = None  # its rate, were it to read and write each array once
    extra: int | None = None  # bytes
    error: float | None = None


@dataclass(frozen=True)
class Bench:
    device: str
    shrink: int  # divides the lengths
    cache: Path

    @property
    def is_real(self) -> bool:
        return self.device != "cpu"

    def peer(self, module: str, name: str) -> Any:
        """None where it cannot run, so that the other rows are still taken."""
        try:
            return getattr(importlib.import_module(module), name) if self.is_real else None
        except Exception as error:
            progress(f"{name} is left out: {error}")
            return None

    def milliseconds(self, step: Callable[[], object], before: Callable[[], object] = int) -> float:
        if not self.is_real:
            return statistics.median(_on_the_host(step, before) for _ in range(3))
        marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(14)]
        for start, end in marks:
            before()
            start.record()
            step()
            end.record()
        torch.cuda.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in marks[2:])

    def copy_rate(self) -> float:
        """Bytes read and written in a millisecond."""
        source = torch.randn((1 << 30) // self.shrink**2, device=self.device)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self.milliseconds(lambda: target.copy_(source))

    def with_extra_memory(self, step: Step) -> tuple[Sequence[Tensor], int | None]:
        """The step's results, and its peak beyond the inputs and those."""
        if not self.is_real:
            return step(), None
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before, results = torch.cuda.memory_allocated(), step()
        return results, max(torch.cuda.max_memory_allocated() - before - sum(it.nbytes for it in results), 0)


def _on_the_host(step: Callable[[], object], before: Callable[[], object]) -> float:
    before()
    started = time.perf_counter()
    step()
    return (time.perf_counter() - started) * 1e3


def error(got: Tensor, exact: Tensor) -> float:
    return ((got.double() - exact).norm() / exact.norm()).item()


def autograd(function: Callable[..., Tensor], *leaves: Tensor) -> Step:
    def step() -> Sequence[Tensor]:
        fresh = [leaf.detach().requires_grad_() for leaf in leaves]
        value = function(*fresh)
        return value.detach(), *torch.autograd.grad(value, fresh)

    return step
