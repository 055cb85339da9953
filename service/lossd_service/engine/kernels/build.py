"""Compiles one kernel with AOTInductor. Runs as a child process, since tracing holds the GIL for seconds."""

import faulthandler
import os
import pickle
import shutil
import signal
import sys
import threading
import zipfile
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor
from torch._functorch.compile_utils import fx_graph_cse
from torch._inductor.decomposition import decompositions
from torch.fx.experimental.proxy_tensor import make_fx

from .library import Library
from .lowering import SETTINGS, SIMPLER, WRITTEN_OUT, hoist, load_integers_whole
from .variant import Shapes, Variant

_PATIENCE = 900  # seconds


class _Positional(torch.nn.Module):
    def __init__(self, graph: torch.fx.GraphModule) -> None:
        super().__init__()
        self.graph_module = graph

    def forward(self, *tensors: Tensor) -> tuple[()]:
        self.graph_module(*tensors)
        return ()


def trace(variant: Variant, shapes: Shapes) -> torch.export.ExportedProgram:
    """The variant's formula as one graph, with free sizes."""
    # Tracing would fix a length of 1, and take two equal lengths for the same axis.
    example = variant.sample(
        variant.resized(shapes, lambda n: max(min(n, 1 << 14), 4) | 1, lambda n: max(n, 2) + n % 2)
    )
    tensors = tuple(example.values())

    def function(*tensors: Tensor) -> None:
        variant.formula(dict(zip(example, tensors, strict=True)))

    traced = make_fx(function, SIMPLER, "symbolic")(*tensors)
    traced = make_fx(torch.func.functionalize(traced), None, "symbolic")(*tensors)
    traced.graph.eliminate_dead_code()
    if variant.device == "cpu":
        hoist(traced)
    graph = torch.fx.GraphModule(traced, fx_graph_cse(traced.graph))
    free: Any = tuple(
        {
            axis: torch.export.Dim.DYNAMIC
            for axis in range(it.dim())
            if axis != variant.fixed_axis(name, it.dim())
        }
        for name, it in example.items()
    )
    return torch.export.export(_Positional(graph), tensors, dynamic_shapes=(free,))


def build(variant: Variant, shapes: Shapes, target: Path, scratch: Path) -> None:
    """Leaves the kernel at `target`, once it agrees with eager on other sizes than it was traced with."""
    if variant.device == "cpu":
        decompositions.update(WRITTEN_OUT)
        load_integers_whole()
    package = torch._inductor.aoti_compile_and_package(
        trace(variant, shapes), package_path=str(scratch / "kernel.pt2"), inductor_configs=dict(SETTINGS)
    )
    with zipfile.ZipFile(package) as archive:
        archive.extractall(scratch / "kernel")
    library = Library(scratch / "kernel", variant.device, 1)
    variant.check(library, variant.resized(shapes, lambda _: 37, lambda n: min(n, 600) + 3))
    variant.check(library, variant.resized(shapes, lambda _: 1, lambda _: 2))
    (scratch / "kernel").rename(target)


def _end_with_parent() -> None:
    while os.read(0, 1):
        pass
    os.killpg(0, signal.SIGKILL)  # the C++ compiler too; this process leads its own group


def main() -> None:
    variant, shapes, target = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    scratch = target.parent / "building"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")
    # All workers share the lock, so one kernel is built at a time, and once.
    with filelock.FileLock(target.parent / "build.lock"):
        if not target.exists():
            faulthandler.dump_traceback_later(_PATIENCE, exit=True)  # a stuck build would hold up all others
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            build(variant, shapes, target, scratch)
            shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
