"""The kernels of one worker: eager at once, and compiled in the background once they are worth it."""

import hashlib
import inspect
import logging
import os
import pickle
import platform
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import lossd_service.losses
from lossd_service.losses import LOSSES

from .formula import Arguments, Formula
from .library import Library
from .variant import Run, Variant

log = logging.getLogger("lossd.kernels")

WORTH_COMPILING = 0.05  # seconds spent in a variant's eager kernel
MOST_COMPILED = 512
_INDEX_LIMIT = 2**31  # compiled kernels may index with 32 bits


class Kernel:
    """One variant, run in the quickest way at hand. Calling it tells which way that was."""

    def __init__(self, variant: Variant, owner: "Kernels") -> None:
        self.variant = variant
        self.compiled: Run | None = None
        self._owner = owner
        self._eager_time = 0.0
        self._requested = False

    def __call__(self, arguments: Arguments) -> str:
        if self.compiled:
            self.compiled(arguments)
            return "compiled"
        started = time.perf_counter()
        self.variant.formula(arguments)
        self._eager_time += time.perf_counter() - started
        if self._eager_time > WORTH_COMPILING:
            self.request(arguments)
        return "eager"

    def request(self, arguments: Arguments) -> None:
        if not self._requested:
            self._requested = True
            self._owner.compile(self, arguments)


class Kernels:
    def __init__(self, directory: Path | None, threads: int) -> None:
        self._directory = directory
        self._threads = threads
        self._kernels: dict[Variant, Kernel] = {}
        self._builder = ThreadPoolExecutor(1, "lossd-build")
        self._child: subprocess.Popen[bytes] | None = None
        self._stamp = _stamp() if directory else b""
        self.requested = self.failed = 0

    def find(self, formula: Formula, arguments: Arguments, large: bool = False) -> Kernel:
        """The kernel for these arguments. One that a large call needs is compiled without waiting to see."""
        variant = Variant.of(formula, arguments)
        if large and next(iter(arguments.values())).numel() >= _INDEX_LIMIT:
            return Kernel(variant, Kernels(None, 1))
        if (kernel := self._kernels.get(variant)) is None:
            kernel = self._kernels.setdefault(variant, Kernel(variant, self))
            if self._directory and (path := self._path(variant)).exists():
                self._load(kernel, path, str(next(iter(arguments.values())).device))
        if large and not kernel.compiled:
            kernel.request(arguments)
        return kernel

    def compile(self, kernel: Kernel, arguments: Arguments) -> None:
        loss = LOSSES[kernel.variant.formula.loss]
        if self._directory and loss.traits.compiled and self.requested < MOST_COMPILED:
            self.requested += 1
            shapes = {name: tuple(tensor.shape) for name, tensor in arguments.items()}
            # Sample data is checked with the options' usual values, not with a caller's extreme ones.
            usual = loss.traits.example
            numbers = {
                name: usual.get(name, it.default) or 0.25
                for name, it in loss.options.items()
                if it.type is float
            }
            self._builder.submit(
                self._build, kernel, shapes, numbers, str(next(iter(arguments.values())).device)
            )

    def info(self) -> dict[str, object]:
        ready = sum(kernel.compiled is not None for kernel in list(self._kernels.values()))
        return {"enabled": self._directory is not None, "ready": ready, "failed": self.failed}

    def wait(self) -> None:
        """Blocks until every kernel requested so far is built."""
        self._builder.submit(int).result()

    def close(self) -> None:
        self._directory = None
        self._builder.shutdown(wait=False, cancel_futures=True)
        if self._child and self._child.stdin:
            self._child.stdin.close()

    def _path(self, variant: Variant) -> Path:
        assert self._directory
        source = Path(inspect.getfile(variant.formula.form.function)).read_bytes()  # it may be a plug-in's
        digest = hashlib.sha256(self._stamp + source + repr(variant).encode())
        if variant.device == "cuda":
            digest.update(torch.cuda.get_device_name().encode())
        return self._directory / f"{variant.formula.loss}-{digest.hexdigest()[:24]}"

    def _build(self, kernel: Kernel, shapes: object, numbers: object, device: str) -> None:
        try:
            path = self._path(kernel.variant)
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                self._run_child(pickle.dumps((kernel.variant, shapes, numbers, device, path)), path.parent)
        except (OSError, RuntimeError) as error:
            self._give_up(kernel, error)
        else:
            self._load(kernel, path, device)

    def _run_child(self, order: bytes, directory: Path) -> None:
        command = [sys.executable, "-W", "ignore", "-m", f"{__package__}.build"]
        environment = {"TORCHINDUCTOR_CACHE_DIR": str(directory / "inductor"), **os.environ}
        pipe = subprocess.PIPE
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=environment, process_group=0
        ) as child:
            assert child.stdin and child.stdout
            self._child = child
            os.setpriority(os.PRIO_PROCESS, child.pid, min(os.getpriority(os.PRIO_PROCESS, 0) + 5, 19))
            child.stdin.write(order)
            child.stdin.flush()
            output = child.stdout.read()
            if child.wait():
                raise RuntimeError(output.decode(errors="replace").strip()[-2000:])

    def _load(self, kernel: Kernel, path: Path, device: str) -> None:
        try:
            kernel.compiled = Library(path, device, self._threads + 1)
            log.info("%s runs compiled on %s", kernel.variant.formula.loss, device)
        except (OSError, RuntimeError, ValueError) as error:
            self._give_up(kernel, error)

    def _give_up(self, kernel: Kernel, error: Exception) -> None:
        if self._directory:
            self.failed += 1
            log.warning("%s stays eager, since it did not compile: %s", kernel.variant.formula.loss, error)


def _stamp() -> bytes:
    """Changes with whatever would make a cached kernel stale or illegal on this processor."""
    folders = (Path(__file__).parent, Path(lossd_service.losses.__file__).parent)
    sources = b"".join(path.read_bytes() for folder in folders for path in sorted(folder.glob("*.py")))
    from numpy._core._multiarray_umath import __cpu_features__

    return hashlib.sha256(
        sources + f"{torch.__version__} {platform.machine()} {__cpu_features__}".encode()
    ).digest()
