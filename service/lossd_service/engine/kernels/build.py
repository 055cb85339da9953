"""Compiles one kernel with AOTInductor. Runs as a child process, since tracing holds the GIL for seconds."""

import os
import pickle
import sys
import tempfile
import threading
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor
from torch._functorch.compile_utils import fx_graph_cse
from torch.fx.experimental.proxy_tensor import make_fx

from .library import Library
from .lowering import DECOMPOSITIONS, SETTINGS
from .variant import Shapes, Variant, check_agreement


class _Positional(torch.nn.Module):
    def __init__(self, graph: torch.fx.GraphModule) -> None:
        super().__init__()
        self.graph_module = graph

    def forward(self, *tensors: Tensor) -> tuple[()]:
        self.graph_module(*tensors)
        return ()


def build(variant: Variant, shapes: Shapes, numbers: Mapping[str, float], device: str, target: Path) -> None:
    """Leaves the kernel at `target`, once it agrees with eager on other sizes than it was traced with."""
    example = variant.sample(_resized(shapes, 0), numbers, device)
    tensors = tuple(example.values())

    def function(*tensors: Tensor) -> None:
        variant.formula(dict(zip(example, tensors, strict=True)))

    traced = make_fx(torch.func.functionalize(function), DECOMPOSITIONS[variant.device], "symbolic")(*tensors)
    traced.graph.eliminate_dead_code()
    graph = torch.fx.GraphModule(traced, fx_graph_cse(traced.graph))
    free: Any = (tuple(dict.fromkeys(range(it.dim()), torch.export.Dim.DYNAMIC) for it in tensors),)
    program = torch.export.export(_Positional(graph), tensors, dynamic_shapes=free)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix="building-") as scratch:
        package = torch._inductor.aoti_compile_and_package(
            program, package_path=f"{scratch}/kernel.pt2", inductor_configs=dict(SETTINGS[variant.device])
        )
        unpacked = Path(scratch, "kernel")
        with zipfile.ZipFile(package) as archive:
            archive.extractall(unpacked)
        library = Library(unpacked, device, 1)
        for change in (1, 2):
            sample = variant.sample(_resized(shapes, change), numbers, device)
            check_agreement(library, variant.formula, sample, getattr(torch, variant.formula.dtype))
        unpacked.rename(target)


def _resized(shapes: Shapes, change: int) -> Shapes:
    """Shapes to trace with (0), and others to check with: odd ones (1) and a single row (2)."""
    first = next(iter(shapes.values()))

    def length(name: str, axis: int, old: int) -> int:
        leading = axis == 0 and name not in ("class_weight", "matrix")
        if change:
            return (1 if change == 2 else 37 if len(first) > 1 else 4099) if leading else min(old, 600) + 3
        # Tracing would fix a length of 1, and take equal lengths for the same axis.
        return 2 * max(old // 2, 2) + 1 if leading else 2 * max(old // 2, 1)

    return {name: tuple(length(name, *it) for it in enumerate(shape)) for name, shape in shapes.items()}


def _end_with_parent() -> None:
    while os.read(0, 1):
        pass
    os.killpg(0, 9)  # the C++ compiler too; this process leads its own group


def main() -> None:
    variant, shapes, numbers, device, target = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    # All workers share the lock, so one kernel is built at a time, and once.
    with filelock.FileLock(target.parent / "build.lock"):
        if not target.exists():
            build(variant, shapes, numbers, device, target)


if __name__ == "__main__":
    main()
