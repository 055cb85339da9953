"""The engine's front: prepare a call, submit it, get its outcome."""

import asyncio
import functools
import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from lossd.errors import Internal, InvalidArgument, LossdError, NotFound, ResourceExhausted, Unavailable
from lossd.result import Outcome, Result
from lossd.tensors import Ref

from . import relay
from .devices.choice import belongs_on_gpu, open_gpu
from .devices.copies import Copies
from .devices.cpu import Cpu
from .devices.device import Device
from .kernels.cache import Kernels
from .planning import fields
from .planning.plan import Signature, make_plan
from .running.batcher import Batcher
from .running.cut import Cut, Workshop
from .running.job import Job, Observer, Route
from .running.joined import joinable
from .running.linear import Linear
from .running.pool import Pool

log = logging.getLogger("lossd.engine")


class Tensors(Protocol):
    def get(self, ref: str) -> np.ndarray: ...


class Engine:
    """Serves one event loop, and is made inside it. With no `kernel_cache` it never compiles.

    The engines of one server share a private directory, `meeting`, if some of them have a GPU.
    """

    def __init__(
        self,
        device: str = "auto",
        threads: int = 1,
        store: Tensors | None = None,
        kernel_cache: Path | None = None,
        max_reply_size: int = 256 << 20,
        observer: Observer | None = None,
        meeting: Path | None = None,
    ) -> None:
        torch.set_num_threads(1)  # blocks run side by side instead
        self.cpu = Cpu(threads)
        self._chooser = open_gpu(device, self.cpu)
        self.gpu = self._chooser and self._chooser.gpu
        self.kernels = Kernels(kernel_cache, threads)
        self._store = store
        self._max_reply_size = max_reply_size
        self._workshop = Workshop(Pool(threads), self.kernels, Copies(4096), observer)
        self._batcher = Batcher(self.kernels, observer)
        self._route = functools.lru_cache(4096)(self._find_route)
        self._tasks: set[asyncio.Task[None]] = set()
        self._meeting = None if self.gpu else meeting
        self._listener = None
        if meeting and self.gpu:
            self._listener = relay.listen(
                meeting / self.gpu.name, lambda *call: self.run(self.prepare(*call))
            )

    def prepare(
        self, loss: str, gradient: bool, tensors: Mapping[str, Any], options: Mapping[str, Any]
    ) -> Job:
        """Checks all of a call but its tensors' values. `tensors` are arrays or refs, and stay unchanged."""
        try:
            signature = tuple([(name, array.dtype, array.shape) for name, array in tensors.items()])
            return Job(self._route(loss, gradient, signature, tuple(options.items())), tensors, options, {})
        except (AttributeError, TypeError, LossdError):
            pass  # a ref, a list or a number as an input; or a real fault, which comes again
        tensors, options, refs = self._sorted(loss, tensors, options)
        signature = tuple([(name, array.dtype, array.shape) for name, array in tensors.items()])
        return Job(self._route(loss, gradient, signature, tuple(options.items())), tensors, options, refs)

    def submit(self, job: Job, done: Callable[[Outcome], object]) -> None:
        """Calls `done` once, later, on the event loop."""
        job.done, job.arrived = done, time.perf_counter()
        if job.member:
            self._batcher.add(job)
        else:
            task = asyncio.create_task(self._run_cut(job))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def run(self, job: Job) -> Result:
        future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self.submit(job, lambda outcome: None if future.done() else future.set_result(outcome))
        try:
            outcome = await future
        except asyncio.CancelledError:
            job.cancel(Unavailable("the call was abandoned"))
            raise
        if isinstance(outcome, LossdError):
            raise outcome
        return outcome

    def info(self) -> dict[str, Any]:
        devices = [device.info() for device in (self.cpu, self.gpu) if device]
        return {"devices": devices, "torch": torch.__version__, "compiled": self.kernels.info()}

    def close(self) -> None:
        if self._listener:
            self._listener.cancel()
        self.kernels.close()
        self._workshop.pool.close()

    def _sorted(
        self, loss: str, tensors: Mapping[str, Any], options: Mapping[str, Any]
    ) -> tuple[dict[str, np.ndarray], dict[str, Any], dict[str, str]]:
        """Sorts fields into arrays, options and refs by their names, whichever way they came."""
        entry = fields.find_loss(loss)
        fields.check_names(entry, [*tensors, *options])
        for name in tensors.keys() & options.keys():
            raise InvalidArgument(f"`{name}` is given twice", name)
        arrays, plain, refs = {}, {}, {}
        for name, value in {**tensors, **options}.items():
            if name not in fields.input_names(entry):
                plain[name] = fields.option_value(name, value)
            elif isinstance(value, Ref) or (isinstance(value, str) and value.startswith("sha256:")):
                arrays[name], refs[name] = self._stored(name, value), value
            elif value is not None:
                arrays[name] = fields.input_value(name, value)
        return arrays, plain, refs

    def _stored(self, name: str, ref: str) -> np.ndarray:
        if self._store is None:
            raise NotFound("this server stores no tensors", name)
        try:
            return self._store.get(ref)
        except LossdError as error:
            raise type(error)(f"{name}: {error.message}", name) from None

    def _find_route(
        self, loss: str, gradient: bool, signature: Signature, options: tuple[tuple[str, Any], ...]
    ) -> Route:
        plan = make_plan(loss, gradient, signature, options)
        if (reply_size := plan.reply_size) > self._max_reply_size:
            raise ResourceExhausted(
                f"the reply would hold {reply_size:,} bytes, "
                f"but --max-request-size allows {self._max_reply_size:,}; send fewer rows a call"
            )
        if joinable(plan):
            return Route(plan, self._batcher.member(plan), reply_size, reply_size)
        return Route(
            plan, None, reply_size, reply_size + (Linear if plan.linear else Cut).scratch(plan, self.cpu)
        )

    async def _run_cut(self, job: Job) -> None:
        outcome: Outcome
        try:
            outcome = await self._run_somewhere(job)
        except LossdError as error:
            outcome = error.with_traceback(None)  # its frames hold the reply's arrays
        except MemoryError:
            outcome = ResourceExhausted("the service ran out of memory for this call")
        except Exception:
            log.exception("%s failed", job.loss)
            outcome = Internal(f"{job.loss} failed in the service")
        job.done(outcome)

    async def _run_somewhere(self, job: Job) -> Result:
        if self._chooser and self._chooser.choose(job) is self.gpu:
            return await self._run_on_gpu(job)
        if self._meeting and belongs_on_gpu(job) and (result := await relay.hand_over(job, self._meeting)):
            return result
        return await self._run_on(job, self.cpu)

    async def _run_on(self, job: Job, device: Device) -> Result:
        started, run = time.perf_counter(), (Linear if job.plan.linear else Cut)(job, device, self._workshop)
        result = await run.run()
        if self._chooser and not run.provisional:
            self._chooser.record(job, device, time.perf_counter() - started)
        return result

    async def _run_on_gpu(self, job: Job) -> Result:
        """Out of memory, it tries again with the GPU emptied and small blocks, and then on the CPU."""
        assert self.gpu
        for frugal in (False, True):
            try:
                return await self._run_on(job, self.gpu.frugal() if frugal else self.gpu)
            except torch.OutOfMemoryError:
                log.warning("%s ran out of memory for %s", self.gpu.name, job.loss)
            except (LossdError, MemoryError):
                raise
            except Exception as error:
                if not await asyncio.to_thread(self.gpu.is_broken):
                    log.exception("%s failed on %s, so the CPU takes it", job.loss, self.gpu.name)
                    break
                log.error("%s is broken: %s", self.gpu.name, error)
                if self._workshop.observer:
                    self._workshop.observer.device_lost()
                raise Unavailable("this worker's GPU failed, and the worker is being replaced") from None
        return await self._run_on(job, self.cpu)
