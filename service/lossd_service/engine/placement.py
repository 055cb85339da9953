"""Where a large call runs: on the device where calls like it have finished sooner."""

import logging
import math
import time
from collections.abc import Hashable

import numpy as np
import torch

from .devices.cuda import Cuda
from .devices.device import Device
from .devices.proof import prove
from .job import Job
from .planning import partition

log = logging.getLogger("lossd.engine")

_LEAST_WORK = 1 << 20  # below this, a GPU's round trip alone takes longer
_MUCH_WORK = 1 << 26
_MOST_FAILURES = 5  # in a row, after which a GPU is given up


def open_gpu(device: str, cpu: Device) -> "Chooser | None":
    """For `cpu`, `auto[:N]` or `cuda[:N]`. Only `cuda` insists on a GPU that works."""
    insists = device.startswith("cuda")
    count = 0 if device == "cpu" else torch.cuda.device_count()
    if not (count or insists):
        return None
    if not count:
        raise ValueError(f"--device {device} needs a GPU, but torch {torch.__version__} finds none")
    name = device.replace("auto", "cuda")
    if (torch.device(name).index or 0) >= count:
        raise ValueError(f"there is no {name}: torch finds {count} GPU(s), numbered from 0")
    try:
        prove(gpu := Cuda(name, min(cpu.lanes, 8)))
        chooser = Chooser(cpu, gpu, insists)
    except Exception as error:
        if insists:
            raise ValueError(f"{name} cannot be used: {error}") from None
        log.warning("%s cannot be used, so the CPU serves: %s", name, error)
        return None
    log.info("using %s", chooser.gpu.info()["model"], extra={"device": chooser.gpu.name})
    return chooser


def belongs_on_gpu(job: Job) -> bool:
    """Much work and little to send: no need to measure."""
    return _work(job)[0] >= max(_MUCH_WORK, 16 * _travelling(job))


class Chooser:
    def __init__(self, cpu: Device, gpu: Cuda, always: bool) -> None:
        self._cpu, self.gpu, self._always = cpu, gpu, always
        self._best: dict[Hashable, float] = {}  # seconds per unit of work
        self._failures = 0
        self._latency, self._seconds_per_byte = self._round_trip(1), self._round_trip(1 << 22) / (2 << 22)

    def choose(self, job: Job) -> Device:
        if self._failures >= _MOST_FAILURES:
            return self._cpu
        work, kind = _work(job)
        if self._always:
            return self.gpu if work > partition.SMALL else self._cpu
        if work < _LEAST_WORK:
            return self._cpu
        on_cpu, on_gpu = self._best.get((kind, self._cpu.name)), self._best.get((kind, self.gpu.name))
        if on_cpu is None:
            return self.gpu if belongs_on_gpu(job) else self._cpu
        if on_gpu is None:  # it is tried only where the way there and back leaves it a chance
            lanes = min(self.gpu.lanes, math.ceil(job.plan.elements / self.gpu.block_elements))
            on_gpu = (3 * self._latency + _travelling(job) * self._seconds_per_byte / lanes) / work
        return self.gpu if on_gpu < on_cpu else self._cpu

    def served(self) -> None:
        """The GPU has finished a call."""
        self._failures = 0

    def failed(self) -> None:
        """The CPU has had to take a call over, for another reason than memory."""
        self._failures += 1
        if self._failures == _MOST_FAILURES:
            log.error(
                "%s failed %d calls in a row, so the CPU serves from now on", self.gpu.name, _MOST_FAILURES
            )
            self.gpu.copies.shrink(0)

    def record(self, job: Job, device: Device, seconds: float) -> None:
        work, kind = _work(job)
        if work >= _LEAST_WORK:
            key = (kind, device.name)
            self._best[key] = min(seconds / work, self._best.get(key, math.inf))

    def _round_trip(self, size: int) -> float:
        array, times = np.ones(size, np.uint8), []
        for _ in range(4):
            started = time.perf_counter()
            with self.gpu.transfer() as transfer:
                transfer.receive(array, array.shape).copy_(transfer.send(array, array.shape, array.dtype))
            times.append(time.perf_counter() - started)
        return min(times)


def _work(job: Job) -> tuple[int, Hashable]:
    """Elements, or a linear model's multiplications; and what makes calls alike."""
    plan = job.plan
    work = max(plan.work, plan.elements * plan.shapes["coefficients"][-1] if plan.linear else 0)
    sizes = work.bit_length(), plan.layout.width.bit_length() // 3
    return work, (plan.formula, plan.linear, tuple(plan.outputs), tuple(sorted(job.refs)), sizes)


def _travelling(job: Job) -> int:
    return job.reply_size + sum(array.nbytes for name, array in job.tensors.items() if name not in job.refs)
