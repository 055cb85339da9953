"""A large call, cut into blocks that each write into their part of the reply."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import Tensor

from lossd.result import Result
from lossd_service.losses import Axes, Input

from ..devices.copies import Copies
from ..devices.device import Device
from ..kernels.cache import Kernels
from ..planning.fields import WEIGHT
from ..planning.layout import Block
from ..planning.plan import FLOAT64, Plan
from .faults import check_whole, explain
from .grid import Grid, terms_in
from .job import Job, Observer, reduced, undefined
from .pool import Pool

Item = TypeVar("Item")
T = TypeVar("T")
Numbers = dict[str, Tensor]

_SCRATCH_ARRAYS = 12  # block-sized arrays that an eager kernel holds at once
_LARGE = 1 << 20  # elements of a call whose kernel is compiled at once
_FEW = 1 << 15  # elements that are not worth a thread
_FEW_IF_COMPILED = 1 << 18


@dataclass(slots=True)
class Workshop:
    """What a job runs with."""

    pool: Pool
    kernels: Kernels
    facts: Copies  # counts and checks of stored tensors
    observer: Observer | None


@dataclass(slots=True)
class Partial:
    sum: float
    count: float
    path: str


class Cut:
    def __init__(self, job: Job, device: Device, workshop: Workshop) -> None:
        self.job, self.plan, self.device, self.workshop = job, job.plan, device, workshop
        self.lanes = device.lanes
        self.result = Result(0.0, 0.0, 0.0)
        self.provisional = False  # a block ran eager while its kernel was being built
        self._ran: list[tuple[str, int, float, float]] = []

    @staticmethod
    def scratch(plan: Plan, device: Device) -> int:
        """The most bytes that running the plan takes beside its request and its reply."""
        block = max(_block_elements(plan, device), plan.layout.width)
        numbers = min(plan.elements, block * device.lanes) * _SCRATCH_ARRAYS
        numbers += sum(math.prod(plan.shapes[name]) for name in plan.shared)
        numbers += int(plan.scratch * min(1, block * device.lanes / max(plan.elements, 1)))
        spread = len(plan.layout.spread) * math.prod(plan.layout.terms) * 8
        return numbers * plan.compute.itemsize + spread

    async def run(self) -> Result:
        plan, result = self.plan, self.result
        await self.once(self.lay_out, self.whole_elements())
        if plan.elements:
            numbers = {"scale": plan.options["scale"]} if result.terms is not None else {}
            result.sum, result.count = await self.sweep(numbers | await self._factors())
        result.value = reduced(plan, result.sum, result.count, await self.finish())
        return result

    def whole_elements(self) -> int:
        """How much of the call is read or made outside its blocks."""
        plan = self.plan
        spread = math.prod(plan.layout.terms) if plan.layout.spread else 0
        return spread + sum(math.prod(plan.shapes[name]) for name in plan.shared)

    def lay_out(self) -> None:
        plan, result = self.plan, self.result
        for name in plan.shared:
            self.check(name, plan.form.inputs[name])
        for kind, name, shape, dtype in plan.derivatives.values():
            getattr(result, kind)[name] = self.job.empty(shape, dtype)
        if plan.options["reduction"] == "none":
            result.terms = self.job.empty(plan.layout.terms, plan.compute)
        if plan.elements:
            self.grid = Grid(self.job, self.device, result)

    def blocks(self) -> list[Block]:
        device = self.device
        return self.grid.cut(
            device.resident_elements if self.grid.stays_on_device else _block_elements(self.plan, device)
        )

    async def sweep(self, numbers: dict[str, float]) -> tuple[float, float]:
        """One pass over the blocks: the sum and the count. Derivatives are made if `numbers` has a factor."""
        tensors = await self.once(lambda: self._send_numbers(self.plan.numbers | numbers))
        work = sum(array.size for array in self.job.tensors.values()) + self.plan.elements + self.plan.scratch
        blocks = self.blocks()
        is_compiled = self.grid.formula(blocks[0]) in self.workshop.kernels.compiled
        few = work <= (_FEW_IF_COMPILED if is_compiled else _FEW) and self.device.is_host
        try:
            parts = await self._each(lambda block: self._block(block, tensors), blocks, few)
        finally:
            self._report()
        total = sum(part.sum for part in parts)
        if total != total:
            raise undefined(self.plan)
        if self.grid.count is None:
            self.grid.count = sum(part.count for part in parts)
        return total, self.grid.count if self.plan.fixed_count is None else self.plan.fixed_count

    def compute(self, block: Block, numbers: Numbers, terms: np.ndarray | None = None) -> Partial:
        """Runs a block. With `terms` it is being run again, to find a fault."""
        total = np.empty(())
        with self.device.transfer() as transfer:
            arguments, count = self.grid.arguments(transfer, block, numbers, terms)
            arguments["sum"] = transfer.receive(total, ())
            path = self.launch(block, arguments, terms is not None)
        return Partial(float(total), count, path)

    def launch(self, block: Block, arguments: dict[str, Tensor], eager: bool) -> str:
        formula = self.grid.formula(block)
        if eager:
            formula(arguments)
            return "eager"
        if self.plan.loss.traits.coupled and self.plan.elements > _FEW:
            with self.device.all_lanes():
                formula(arguments)
            return "eager"
        remainder = terms_in(block) < self.grid.tile
        large = (
            not remainder
            and max(self.plan.elements, math.prod(self.plan.shapes.get("features", ()))) >= _LARGE
        )
        kernel = self.workshop.kernels.find(formula, arguments, large)
        self.provisional |= kernel.building
        return kernel(arguments)

    def fault(self, block: Block, numbers: Numbers) -> Exception:
        """Why a block's sum is NaN."""
        terms = np.empty(terms_in(block))
        self.compute(block, numbers, terms)
        return explain(self.plan, self.job.tensors, self.grid.positions(block, np.isnan(terms)))

    async def finish(self) -> float:
        """Completes the result, and returns the unscaled penalty."""
        return 0.0

    def check(self, name: str, declared: Input) -> None:
        """Checks all of a tensor; a stored one only once."""
        array = self.job.tensors[name]
        if name in self.job.refs:
            self.workshop.facts.get(array, declared, 1, lambda: check_whole(name, declared, array))
        else:
            check_whole(name, declared, array)

    async def once(self, work: Callable[[], T], elements: int = 0) -> T:
        """Does one piece of work with the device, on a thread unless it is slight."""

        def with_device(_: None) -> T:
            with self.device.transfer():
                return work()

        return (await self._each(with_device, [None], elements <= _FEW and self.device.is_host))[0]

    async def _each(self, work: Callable[[Item], T], items: Sequence[Item], few: bool) -> list[T]:
        if self.job.error:
            raise self.job.error
        if not few:
            return await self.workshop.pool.map(self.job, work, items, self.lanes)
        with np.errstate(all="ignore"):
            return [work(item) for item in items]

    def _send_numbers(self, numbers: dict[str, float]) -> Numbers:
        return {name: self.device.whole(np.array(value), FLOAT64, False) for name, value in numbers.items()}

    async def _factors(self) -> dict[str, float]:
        """What makes the terms' derivatives those of the value. A mean needs its count first."""
        plan = self.plan
        if not plan.derivatives:
            return {}
        if finish := plan.loss.traits.finish:
            total, count = await self.sweep({})
            _, slope, bend = finish(total / count) if count else (0.0, 0.0, 0.0)
            factor = plan.factor(count) * slope
            curvature = bend / (slope * slope * plan.options["scale"]) if factor else 0.0
            return {"factor": factor} | ({"curvature": curvature} if plan.options["hessian"] else {})
        if plan.fixed_count is not None or plan.options["reduction"] != "mean":
            return {"factor": plan.factor(plan.fixed_count or 0.0)}
        self.grid.count = await self._count()
        return {"factor": plan.factor(self.grid.count)}

    async def _count(self) -> float:
        """The sum of the weights. Where they and the labels are stored, it is worked out once."""
        plan, job, facts = self.plan, self.job, self.workshop.facts
        sources = [name for name in (WEIGHT, plan.ignored or "", "class_weight") if name in job.tensors]
        labelling = plan.form, plan.options.get("ignore_index"), plan.layout.classes, plan.layout.terms
        key = (*labelling, *[(name, job.refs.get(name)) for name in sources])
        stored = job.tensors[sources[0]] if job.refs.keys() >= set(sources) else None
        if stored is None or (count := facts.peek(stored, key)) is None:
            few = sum(job.tensors[name].size for name in sources) + math.prod(plan.layout.terms) <= _FEW
            count = sum(
                await self._each(lambda block: self.grid.weighed(block)[2], self.grid.label_blocks(), few)
            )
        return count if stored is None else facts.get(stored, key, 1, lambda: count)

    def _block(self, block: Block, numbers: Numbers) -> Partial:
        started = time.perf_counter()
        part = self.compute(block, numbers)
        self._ran.append(
            (part.path, terms_in(block) * self.plan.layout.width, started, time.perf_counter() - started)
        )
        if part.sum != part.sum:
            raise self.fault(block, numbers)
        return part

    def _report(self) -> None:
        if observer := self.workshop.observer:
            waited = min((started for *_, started, _ in self._ran), default=0.0) - self.job.arrived
            for path, elements, _, took in self._ran:
                observer.block(path, self.device.name, 1, elements, waited, took)
        self._ran.clear()


def _block_elements(plan: Plan, device: Device) -> int:
    """A block's Python takes as long as 100,000 elements do, so on the host long calls get larger ones."""
    usual = device.block_elements
    if plan.loss.traits.coupled:
        return plan.elements
    if not device.is_host:
        return usual
    if plan.scratch:  # which may be most of its work
        share = plan.elements / (plan.elements + plan.scratch / _SCRATCH_ARRAYS)
        return min(int(4 * usual * share), max(plan.elements // device.lanes, int(_FEW * share)))
    most = usual * (4 if plan.form.axes is Axes.TERM else 2)  # rows are read again, from the cache
    return min(max(usual, plan.elements // (4 * device.lanes)), most)
