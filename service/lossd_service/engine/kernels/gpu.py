"""A GPU's kernels: hand-written Triton where there is one, and else `torch.compile`.

They are built on a thread of the worker's, since a kernel belongs to its process's CUDA context.
"""

import os
from pathlib import Path

import torch

from . import triton
from .formula import Arguments
from .variant import Run, Sizes, Variant

_BLOCK = 1 << 22  # elements, for which launches are tuned


def build(variant: Variant, cache: Path) -> Run:
    """The kernel, once it agrees with eager on that GPU."""
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache / "inductor"))
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache / "triton"))
    with torch.cuda.device(variant.device):
        run = triton.make(variant) if triton.covers(variant) else compiled(variant)
        variant.check(run, _sizes(variant, 37))
        variant.check(run, _sizes(variant, 1))
    return naming_lack_of_memory(run)


def naming_lack_of_memory(run: Run) -> Run:
    """The engine recovers from torch's own error, which a launch that the driver refuses does not raise."""

    def call(arguments: Arguments) -> None:
        try:
            run(arguments)
        except RuntimeError as error:
            if "out of memory" in str(error):
                raise torch.OutOfMemoryError(str(error)) from None
            raise

    return call


def compiled(variant: Variant) -> Run:
    """Compiles at once, and never again: a block that the kernel does not fit runs eager."""
    from .lowering import SETTINGS  # seconds of imports, which a later torch may lack
    from .trace import trace

    torch._dynamo.config.error_on_nested_fx_trace = False  # blocks run while this thread traces
    names, graph = variant.names, trace(variant)
    function = torch.compile(graph.forward, fullgraph=True, dynamic=True, options=dict(SETTINGS))
    rows = max(_BLOCK // (variant.width or 1024), 101) | 1
    tensors = variant.sample(_sizes(variant, rows)).values()
    for tensor in tensors if variant.formula.tile else ():
        if tensor.dim() > 1:
            torch._dynamo.mark_static(tensor, tensor.dim() - 1)
    function(*tensors)
    cached = torch._dynamo.run(graph.forward)

    def run(arguments: Arguments) -> None:
        cached(*[arguments[name] for name in names])

    return run


def _sizes(variant: Variant, rows: int) -> Sizes:
    return Sizes(rows, max(variant.width - 1, 3) if variant.width else 21, 67)
