"""Builds CPU kernels, in a process of its own: tracing holds the GIL and changes the settings of torch."""

import gc
import os
from pathlib import Path

import torch

from . import library
from .compiler import Compiler
from .lowering import lower
from .trace import trace
from .variant import Sizes, Variant


class Build:
    def __init__(self, scratch: Path) -> None:
        """`scratch` is an empty folder on the kernels' file system."""
        torch.set_num_threads(1)
        gc.freeze()  # or each collection goes through all of torch
        gc.enable()
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")
        self._compiler = Compiler(scratch)

    def __call__(self, variant: Variant, target: Path) -> None:
        """Leaves the kernel at `target`, once it agrees with eager on other sizes than it was traced with."""
        loops, source, constants = lower(trace(variant))
        path = self._compiler.link(loops)
        caller = library.Caller(source, {it.name: len(it.parameters) for it in loops}, constants)
        library.seal(path, caller)
        run = library.Library(path, caller, variant)
        variant.check(run, Sizes(37, 13 if variant.formula.tile else 203, 19))
        variant.check(run, Sizes(1, 2, 2))
        path.replace(target)
