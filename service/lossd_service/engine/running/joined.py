"""Small calls, joined into one block and run on the event loop.

There is no timer: a block takes the calls that have arrived when the loop comes round to it.
"""

import asyncio
import functools
import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from lossd.errors import Internal, LossdError
from lossd.result import Result

from ..devices.cpu import as_tensor, plain
from ..kernels.cache import Kernel, Kernels
from ..planning.fields import WEIGHT
from ..planning.plan import FLOAT64, Plan
from .faults import check_whole, explain
from .job import Job, Observer, Outcome, reduced
from .weights import shares, weigh

log = logging.getLogger("lossd.engine")

SMALL = 1 << 15  # elements in a call that is joined
BLOCK = 1 << 16  # elements in a block
TURN = 0.001  # seconds of blocks before the loop gets a turn


class Member:
    """What joining needs of a plan, worked out once."""

    __slots__ = ("elements", "group", "inputs", "outputs", "rows", "terms")

    def __init__(self, plan: Plan) -> None:
        layout = plan.layout
        self.elements, self.rows = plan.elements, layout.rows * (1 if layout.keeps_inner else layout.inner)
        self.terms = layout.rows * layout.inner
        shapes = {name: (self.rows, *layout.kernel_shape(name)[1:]) for name in layout.events}
        self.inputs = shapes
        self.outputs = [
            (key, kind == "hessians", name, None if shape == shapes[name] else shape)
            for key, (kind, name, shape, _) in plan.derivatives.items()
        ]
        kinds = [(name, shape[1:], plan.dtypes[name].name) for name, shape in shapes.items()]
        results = [(key, it.dtype.name) for key, it in plan.derivatives.items()]
        self.group = _group(repr((plan.formula, plan.options, kinds, results, plan.shared)))


class Group:
    """Calls that can share a block."""

    __slots__ = ("kernels", "numbers")

    def __init__(self) -> None:
        self.kernels: dict[Hashable, Kernel] = {}
        self.numbers: dict[str, Tensor] | None = None


@functools.lru_cache(maxsize=4096)
def _group(_: str) -> Group:
    return Group()


def joinable(plan: Plan) -> bool:
    traits = plan.loss.traits
    shared = sum(math.prod(plan.shapes[name]) for name in plan.shared)
    special = plan.linear or traits.coupled or traits.scratch or (traits.finish and plan.options["hessian"])
    return not special and 0 < plan.elements + shared <= SMALL and plan.elements > 0


class Batcher:
    def __init__(self, kernels: Kernels, observer: Observer | None) -> None:
        self._kernels = kernels
        self._observer = observer
        self._loop = asyncio.get_running_loop()
        self._open: dict[Hashable, list[Job]] = {}
        self._filled: dict[Hashable, int] = {}
        self._blocks: deque[tuple[Hashable, list[Job]]] = deque()
        self._scheduled = False

    def add(self, job: Job, member: Member) -> None:
        key: Hashable = member.group
        if job.plan.shared:
            key = (key, *[(job.tensors[name].dtype, job.tensors[name].tobytes()) for name in job.plan.shared])
        jobs = self._open.get(key)
        if jobs is None or self._filled[key] >= BLOCK:
            jobs = self._open[key] = []
            self._filled[key] = 0
            self._blocks.append((key, jobs))
            if not self._scheduled:
                self._scheduled = True
                self._loop.call_soon(self._run_blocks)
        jobs.append(job)
        self._filled[key] += member.elements

    def _run_blocks(self) -> None:
        now = time.perf_counter()
        deadline = now + TURN
        while self._blocks and now < deadline:
            key, jobs = self._blocks.popleft()
            if self._open.get(key) is jobs:
                del self._open[key], self._filled[key]
            self._serve(jobs, now)
            now = time.perf_counter()
        self._scheduled = bool(self._blocks)
        if self._scheduled:
            self._loop.call_soon(self._run_blocks)

    def _serve(self, jobs: list[Job], started: float) -> None:
        live = [job for job in jobs if job.error is None]
        outcomes = iter(self._outcomes(live, started) if live else ())
        for job, outcome in [(job, job.error or next(outcomes)) for job in jobs]:
            try:
                job.done(outcome)
            except Exception:
                log.exception("a reply failed")

    def _outcomes(self, jobs: list[Job], started: float) -> Sequence[Outcome]:
        try:
            outcomes, path, elements = _run(jobs, self._kernels)
        except LossdError as error:  # in a tensor that they all share
            return [error] * len(jobs)
        except Exception:
            if len(jobs) > 1:
                return [self._outcomes([job], started)[0] for job in jobs]
            log.exception("%s failed", jobs[0].loss)
            return [Internal(f"{jobs[0].loss} failed in the service")]
        if self._observer:
            took = time.perf_counter() - started
            self._observer.block(path, "cpu", len(jobs), elements, started - jobs[0].arrived, took)
        return outcomes


@np.errstate(all="ignore")
def _run(jobs: list[Job], kernels: Kernels) -> tuple[list[Outcome], str, int]:
    first, plan = jobs[0], jobs[0].plan
    members: list[Member] = [job.plan.memo[Member] for job in jobs]
    group, sizes = members[0].group, [member.terms for member in members]
    starts = [0, *itertools.accumulate(sizes[:-1])]

    arrays = {name: _join(name, jobs, members) for name in members[0].inputs}
    for name in plan.shared:
        check_whole(name, plan.form.inputs[name], first.tensors[name])
        arrays[name] = first.tensors[name].reshape(plan.shared_shape(name))
    weight = weigh(plan, arrays)
    share = shares(plan, arrays, weight) if plan.fixed_count is None else None
    if share is None:
        counts = [job.plan.fixed_count or float(size) for job, size in zip(jobs, sizes, strict=True)]
    else:
        counts = np.add.reduceat(share.reshape(-1), starts, dtype=FLOAT64).tolist()

    arguments = {
        name: as_tensor(plain(array, array.dtype if name == plan.labels else plan.compute))
        for name, array in arrays.items()
    }
    if group.numbers is None:
        group.numbers = {
            name: torch.tensor(value, dtype=torch.float64) for name, value in plan.numbers.items()
        }
    arguments |= group.numbers
    terms = np.empty(starts[-1] + sizes[-1])
    per_term = (-1, plan.layout.inner) if plan.layout.keeps_inner else (-1,)
    arguments["terms"] = torch.from_numpy(terms.reshape(per_term))
    if weight is not None:
        arguments[WEIGHT] = torch.from_numpy(plain(weight, FLOAT64))
    outputs = {key: np.empty(arrays[it.input].shape, it.dtype) for key, it in plan.derivatives.items()}
    if outputs:
        factors = np.array([plan.factor(count) for count in counts]).repeat(sizes)
        arguments["factor"] = torch.from_numpy(factors.reshape(per_term))
        arguments |= {key: as_tensor(array) for key, array in outputs.items()}
    if (kernel := group.kernels.get((kernels, weight is None))) is None:
        kernel = group.kernels[kernels, weight is None] = kernels.find(plan.formula, arguments)
    path = kernel(arguments)
    if outputs and (finish := plan.loss.traits.finish):  # its gradient needs its value, so it runs again
        means = np.add.reduceat(terms, starts) / counts
        factors *= np.repeat([finish(mean)[1] if mean == mean else 0.0 for mean in means.tolist()], sizes)
        kernel(arguments)

    # A sum of its own for each call, so that no neighbour's infinity or size can touch it.
    totals = np.add.reduceat(terms, starts).tolist()
    scaled = (
        (terms * plan.options["scale"]).astype(plan.compute) if plan.options["reduction"] == "none" else None
    )
    outcomes: list[Outcome] = []
    row = 0
    for job, member, start, total, count in zip(jobs, members, starts, totals, counts, strict=True):
        top, row = row, row + member.rows
        try:
            if total != total:
                raise explain(
                    job.plan, job.tensors, _undefined(terms[start : start + member.terms], weight, start)
                )
            result = Result(reduced(plan, total, count), total, count, {}, {})
        except LossdError as error:
            outcomes.append(error)
            continue
        for key, second, name, shape in member.outputs:
            part = outputs[key][top:row]
            (result.hessians if second else result.gradients)[name] = (
                part if shape is None else part.reshape(shape)
            )
        if scaled is not None:
            result.terms = scaled[start : start + member.terms].reshape(job.plan.layout.terms)
        outcomes.append(result)
    return outcomes, path, len(terms) * plan.layout.width


def _undefined(terms: np.ndarray, weight: np.ndarray | None, start: int) -> np.ndarray:
    """The terms at fault. A bad weight comes first, since it spoils the count and so every gradient."""
    spoilt = np.isnan(terms if weight is None else weight.reshape(-1)[start : start + len(terms)])
    return np.flatnonzero(spoilt if spoilt.any() else np.isnan(terms))


def _join(name: str, jobs: list[Job], members: list[Member]) -> np.ndarray:
    parts = []
    for job, member in zip(jobs, members, strict=True):
        array, shape = job.tensors[name], member.inputs[name]
        if array.shape != shape:
            array = job.plan.layout.grid(name, array).reshape(shape)
        parts.append(array)
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
