"""The kernels of one worker: eager at once, and compiled in the background once they are worth it."""

import hashlib
import inspect
import logging
import os
import pickle
import platform
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from numpy._core._multiarray_umath import __cpu_features__

from lossd_service.losses import LOSSES

from . import triton
from .formula import Arguments, Dot, Formula
from .library import Library
from .variant import Run, Shapes, Variant

log = logging.getLogger("lossd.kernels")

WORTH_COMPILING = 0.1  # seconds spent in a variant's eager kernel
MOST_COMPILED = 512
_INDEX_LIMIT = 2**31  # Inductor's kernels may index with 32 bits


class Kernel:
    """One variant, run in the quickest way at hand. Calling it tells which way that was."""

    def __init__(self, variant: Variant, owner: "Kernels") -> None:
        self.variant = variant
        self.path = "triton" if variant.device != "cpu" and triton.covers(variant) else "compiled"
        self.compiled: Run | None = None
        self.requested = self.building = False
        self._owner = owner
        self._eager_time = 0.0

    def __call__(self, arguments: Arguments) -> str:
        if self.compiled and (self.path == "triton" or next(iter(arguments.values())).numel() < _INDEX_LIMIT):
            self.compiled(arguments)
            return self.path
        started = time.thread_time()
        self.variant.formula(arguments)
        self._eager_time += time.thread_time() - started
        if self._eager_time > WORTH_COMPILING:
            self._owner.request(self, arguments)
        return "eager"


class Kernels:
    def __init__(self, directory: Path | None, threads: int) -> None:
        self.compiled: set[Formula | Dot] = set()  # in some variant
        self._directory = directory
        self._threads = threads
        self._kernels: dict[Variant, Kernel] = {}
        self._builders = {path: ThreadPoolExecutor(1, f"lossd-{path}") for path in ("compiled", "triton")}
        self._child: subprocess.Popen[bytes] | None = None
        self._requested = self._failed = 0
        if directory and not shutil.which(os.environ.get("CXX", "c++")):
            log.warning("there is no C++ compiler, so kernels that are not cached stay eager")

    def find(self, formula: Formula | Dot, arguments: Arguments, large: bool = False) -> Kernel:
        """The kernel for these arguments. One that a large call needs is compiled without waiting to see."""
        variant = Variant.of(formula, arguments)
        if (kernel := self._kernels.get(variant)) is None:
            kernel = self._kernels.setdefault(variant, Kernel(variant, self))
            if self._directory and kernel.path == "compiled" and self._place(variant).exists():
                self._build(kernel, {})
        if large:
            self.request(kernel, arguments)
        return kernel

    def request(self, kernel: Kernel, arguments: Arguments) -> None:
        if kernel.requested or kernel.compiled or not self._directory or self._requested >= MOST_COMPILED:
            return
        kernel.requested = True
        if LOSSES[kernel.variant.loss.loss].traits.compiled:
            self._requested += 1
            kernel.building = True
            shapes = {name: tuple(tensor.shape) for name, tensor in arguments.items()}
            self._builders[kernel.path].submit(self._build, kernel, shapes)

    def info(self) -> dict[str, object]:
        kernels = list(self._kernels.values())
        return {
            "enabled": self._directory is not None,
            "ready": sum(kernel.compiled is not None for kernel in kernels),
            "building": sum(kernel.building for kernel in kernels),
            "failed": self._failed,
        }

    def wait(self) -> None:
        """Blocks until every kernel requested so far is built."""
        for builder in self._builders.values():
            builder.submit(int).result()

    def close(self) -> None:
        self._directory = None
        for builder in self._builders.values():
            builder.shutdown(wait=False, cancel_futures=True)
        if self._child and self._child.stdin:
            self._child.stdin.close()

    def _build(self, kernel: Kernel, shapes: Shapes) -> None:
        variant = kernel.variant
        try:
            kernel.compiled = (self._triton if kernel.path == "triton" else self._inductor)(variant, shapes)
            self.compiled.add(variant.formula)
            log.info("%s has a %s kernel on %s", variant.loss.loss, kernel.path, variant.device)
        except Exception as error:
            kernel.requested = True
            if self._directory:
                self._failed += 1
                log.warning(
                    "%s stays eager on %s: its %s kernel failed: %s",
                    variant.loss.loss,
                    variant.device,
                    kernel.path,
                    error,
                )
        kernel.building = False

    def _triton(self, variant: Variant, shapes: Shapes) -> Run:
        with torch.cuda.device(variant.device):
            run = triton.make(variant)
            variant.check(run, variant.resized(shapes, lambda _: 37, lambda length: length))
        return run

    def _inductor(self, variant: Variant, shapes: Shapes) -> Run:
        place = self._place(variant)
        if not place.exists():
            place.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._run_child(pickle.dumps((variant, shapes, place)))
        return Library(place, variant.device, self._threads + 1)

    def _run_child(self, order: bytes) -> None:
        command, pipe = [sys.executable, "-P", "-W", "ignore", "-m", f"{__package__}.build"], subprocess.PIPE
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, process_group=0
        ) as child:
            assert child.stdin and child.stdout
            self._child = child
            os.setpriority(
                os.PRIO_PROCESS, child.pid, min(os.getpriority(os.PRIO_PROCESS, os.getpid()) + 5, 19)
            )
            child.stdin.write(order)
            child.stdin.flush()
            output = child.stdout.read()
            if child.wait():
                raise RuntimeError(output.decode(errors="replace").strip()[-2000:])

    def _place(self, variant: Variant) -> Path:
        """Changes with whatever would make a cached kernel stale, or illegal on this processor."""
        assert self._directory
        here = Path(__file__).parent
        sources = {here / name for name in ("formula.py", "lowering.py", "build.py")} | _sources(
            variant.loss.form.function
        )
        chip = torch.cuda.get_device_name(variant.device) if variant.device != "cpu" else ""
        kind = variant._replace(
            device=torch.device(variant.device).type, width=variant.width.bit_length() // 3
        )
        digest = hashlib.sha256(
            repr((kind, torch.__version__, platform.machine(), __cpu_features__, chip)).encode()
        )
        for path in sorted(sources):
            digest.update(path.read_bytes())
        return self._directory / f"{variant.loss.loss}-{digest.hexdigest()[:24]}"


def _sources(function: object) -> set[Path]:
    """The files that a definition may draw on: its own, and its imports from its package or ours."""
    found, pending = set(), [inspect.getmodule(function), sys.modules["lossd_service.losses.inputs"]]
    packages = (getattr(function, "__module__", "").partition(".")[0], "lossd_service")
    while pending:
        module = pending.pop()
        if module and module not in found and module.__name__.partition(".")[0] in packages:
            found.add(module)
            pending += map(inspect.getmodule, filter(callable, vars(module).values()))
    return {Path(module.__file__) for module in found if module.__file__}
