"""A large call, cut into blocks that each write into their part of the reply."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from lossd.result import Result
from lossd_service.losses import Axes

from ..devices.copies import Copies
from ..devices.cpu import Cpu, Transfer
from ..kernels.cache import Kernels
from ..planning.fields import WEIGHT
from ..planning.layout import Block, Shape, cut
from ..planning.plan import FLOAT64, NARROW_FLOATS, Plan
from .faults import check_whole, explain
from .job import Job, Observer, reduced, undefined
from .pool import Pool
from .weights import shares, weigh

Item = TypeVar("Item")
T = TypeVar("T")

_SCRATCH_ARRAYS = 12  # block-sized arrays that an eager kernel holds at once
_LARGE = 1 << 20  # elements of a call whose kernel is compiled at once


@dataclass(slots=True)
class Workshop:
    """What a job runs with."""

    pool: Pool
    kernels: Kernels
    facts: Copies  # counts and checks of stored tensors
    observer: Observer | None


class Cut:
    def __init__(self, job: Job, device: Cpu, workshop: Workshop, inline: bool) -> None:
        self.job, self.plan, self.device, self.workshop = job, job.plan, device, workshop
        self.inline = inline  # too small to be worth a thread
        self.lanes = device.lanes
        self.formula = self.plan.formula
        self.turned = self.should_turn()
        if self.turned:
            self.formula = self.formula._replace(transposed=True)
        self.inputs: dict[str, Any] = {}  # on the grid
        self.outputs: dict[str, np.ndarray] = {}  # on the grid
        self.whole: dict[str, Tensor] = {}  # on the device
        self.result = Result(0.0, 0.0, 0.0)
        self.ran: list[tuple[str, int, float, float]] = []

    @staticmethod
    def scratch(plan: Plan, device: Cpu) -> int:
        """The most bytes that running the plan takes beside its request and its reply."""
        block = plan.elements if plan.loss.traits.coupled else max(device.block_elements, plan.layout.width)
        numbers = min(plan.elements, block * device.lanes) * _SCRATCH_ARRAYS
        numbers += sum(math.prod(plan.shapes[name]) for name in plan.shared)
        if plan.loss.traits.scratch:
            numbers += plan.loss.traits.scratch(plan.shapes)
        spread = len(plan.layout.spread) * math.prod(plan.layout.terms) * 8
        return numbers * plan.compute.itemsize + spread

    async def run(self) -> Result:
        plan, result = self.plan, self.result
        slow_start = plan.shared or plan.layout.spread or self.device.name != "cpu"
        await self.each(lambda _: self.lay_out(), [None], inline=not (slow_start or plan.linear))
        blocks = self.blocks()
        numbers = {"scale": plan.options["scale"]} if "terms" in self.outputs else {}
        if plan.derivatives and blocks:
            numbers |= await self._factors(blocks)
        result.sum, result.count = await self.sweep(blocks, numbers)
        result.value = reduced(plan, result.sum, result.count, await self.finish())
        return result

    async def finish(self) -> float:
        """Completes the result, and returns the unscaled penalty."""
        return 0.0

    async def each(self, work: Callable[[Item], T], items: Sequence[Item], inline: bool = False) -> list[T]:
        if self.job.error:
            raise self.job.error
        if inline or self.inline:
            with np.errstate(all="ignore"):
                return [work(item) for item in items]
        return await self.workshop.pool.map(self.job, work, items, self.lanes)

    def lay_out(self) -> None:
        """Makes the reply's arrays, and puts them and the inputs on the grid."""
        plan, job, result = self.plan, self.job, self.result
        for name in plan.shared:
            self.checked(name, plan.form.inputs[name])
            shape = (plan.layout.classes,) * (1 + (plan.form.inputs[name].axes is Axes.CLASS_PAIRS))
            if plan.elements:
                self.whole[name] = self.device.whole(job.tensors[name], plan.compute, name in job.refs).view(
                    shape
                )
        arrays = {}
        for key, (kind, name, shape, dtype) in plan.derivatives.items():
            arrays[key] = getattr(result, kind)[name] = np.empty(shape, dtype)
        if plan.options["reduction"] == "none":
            result.terms = np.empty(plan.layout.terms, plan.compute)
        if not plan.elements:
            return
        for name in plan.layout.events:
            if name in job.tensors:
                on_host = name in (WEIGHT, plan.ignored, *plan.layout.spread) or name not in job.refs
                array = job.tensors[name] if on_host else self.device.resident(job.tensors[name])
                self.inputs[name] = self._grid(name, array)
        for key, array in arrays.items():
            if (name := plan.derivatives[key].input) in plan.layout.events:
                self.outputs[key] = self._grid(name, array)
        if result.terms is not None:
            self.outputs["terms"] = self._grid("terms", result.terms)

    def checked(self, name: str, declared: Any) -> None:
        array = self.job.tensors[name]
        if name in self.job.refs:
            self.workshop.facts.get(array, declared, 1, lambda: check_whole(name, declared, array))
        else:
            check_whole(name, declared, array)

    def blocks(self) -> list[Block]:
        layout = self.plan.layout
        if not self.plan.elements:
            return []
        terms = max(1, self.device.block_elements // layout.width)
        if self.plan.loss.traits.coupled:
            terms = layout.rows
        elif self.formula.transposed and terms > 32:
            terms = (terms // 16 | 1) * 16  # rows a power of two apart would fight for the same cache lines
        return cut(1, layout.rows, terms) if self.turned else cut(layout.rows, layout.inner, terms)

    async def sweep(self, blocks: list[Block], numbers: dict[str, float]) -> tuple[float, float]:
        """One pass over the blocks: the sum and the count. Derivatives are made if `numbers` has a factor."""
        numbers = self.plan.numbers | numbers
        try:
            parts = await self.each(lambda block: self._timed(block, numbers), blocks)
        finally:
            self._report()
        total = float(np.sum([total for total, _ in parts]))
        if total != total:
            raise undefined(self.plan)
        count = self.plan.fixed_count
        return total, float(np.sum([count for _, count in parts])) if count is None else count

    def compute(
        self, block: Block, numbers: dict[str, float], terms: np.ndarray | None = None
    ) -> tuple[Any, ...]:
        """One block's sum, its count and its kernel's path. With `terms`, it is run again to find a fault."""
        total = np.empty(())
        with self.device.transfer() as transfer:
            arguments, count = self.arguments(transfer, block, numbers, terms)
            arguments["sum"] = transfer.receive(total, ())
            path = self.launch(arguments, eager=terms is not None)
        return float(total), count, path

    def arguments(
        self, transfer: Transfer, block: Block, numbers: dict[str, float], terms: np.ndarray | None
    ) -> tuple[dict[str, Tensor], float]:
        """The kernel's arguments for a block, and the block's count."""
        plan = self.plan
        arrays, weight, count = self.weighed(block)
        arguments = {
            name: transfer.send(array, self._kernel_dtype(name), self.kernel_shape(name, block))
            for name, array in arrays.items()
        }
        if weight is not None:
            arguments[WEIGHT] = transfer.send(weight, weight.dtype, self.kernel_shape(WEIGHT, block))
        arguments |= self.whole
        arguments |= {name: transfer.send(np.array(value), FLOAT64, ()) for name, value in numbers.items()}
        for key, grid in self.outputs.items():
            if key == "terms" or "factor" in numbers:
                name = plan.derivatives[key].input if key != "terms" else key
                arguments[key] = transfer.receive(
                    grid[block[0], ..., block[1]], self.kernel_shape(name, block)
                )
        if terms is not None:
            arguments["terms"] = transfer.receive(terms, self.kernel_shape("terms", block))
        return arguments, count

    def launch(self, arguments: dict[str, Tensor], eager: bool) -> str:
        if eager:
            self.formula(arguments)
            return "eager"
        return self.workshop.kernels.find(self.formula, arguments, self.plan.elements >= _LARGE)(arguments)

    def kernel_shape(self, name: str, block: Block) -> Shape:
        rows, inner = (part.stop - part.start for part in block)
        event = self.plan.layout.events.get(name, ())
        return (
            (rows, *event, inner) if self.turned or self.plan.layout.keeps_inner else (rows * inner, *event)
        )

    def fault(self, block: Block, bad: np.ndarray) -> Exception:
        """The error for a block's terms that are marked in `bad`."""
        return explain(self.plan, self.job.tensors, self.positions(block, bad))

    def positions(self, block: Block, bad: np.ndarray) -> np.ndarray:
        rows, inner = np.divmod(np.flatnonzero(bad), block[1].stop - block[1].start)
        return (block[0].start + rows) * self.plan.layout.inner + block[1].start + inner

    def should_turn(self) -> bool:
        plan, layout = self.plan, self.plan.layout
        rows = plan.form.axes in (Axes.CLASSES, Axes.VECTOR, Axes.EXAMPLE) and not layout.transposed
        return (
            rows and not plan.loss.traits.coupled and layout.width <= self.device.narrow_rows <= layout.rows
        )

    def _grid(self, name: str, array: Any) -> Any:
        grid = self.plan.layout.grid(name, array)
        return grid.swapaxes(0, -1) if self.turned else grid

    def _kernel_dtype(self, name: str) -> np.dtype:
        """Kernels read floats as they came, and labels as int64. The rest is converted on the way."""
        if name == self.plan.labels:
            return np.dtype(np.int64)
        given = self.plan.dtypes[name]
        return given if given in NARROW_FLOATS or given == FLOAT64 else self.plan.compute

    def weighed(self, block: Block) -> tuple[dict[str, Any], np.ndarray | None, float]:
        rows, inner = block
        arrays = {name: grid[rows, ..., inner] for name, grid in self.inputs.items()}
        weight = weigh(self.plan, arrays)
        if self.plan.fixed_count is not None:
            return arrays, weight, 0.0
        share = shares(self.plan, {**self.job.tensors, **arrays}, weight)
        if share is None:
            return arrays, weight, float((rows.stop - rows.start) * (inner.stop - inner.start))
        count = float(share.sum(dtype=FLOAT64))
        if count != count:
            raise self.fault(block, np.isnan(share))
        return arrays, weight, count

    async def _factors(self, blocks: list[Block]) -> dict[str, float]:
        """What makes the terms' derivatives those of the value. A mean needs its count first."""
        plan = self.plan
        if finish := plan.loss.traits.finish:
            total, count = await self.sweep(blocks, {})
            _, slope, bend = finish(total / count) if count else (0.0, 0.0, 0.0)
            factor = plan.factor(count) * slope
            curvature = bend / (slope * slope * plan.options["scale"]) if factor else 0.0
            return {"factor": factor} | ({"curvature": curvature} if plan.options["hessian"] else {})
        if plan.fixed_count is not None or plan.options["reduction"] != "mean":
            return {"factor": plan.factor(plan.fixed_count or 0.0)}
        return {"factor": plan.factor(await self._count())}

    async def _count(self) -> float:
        plan, job, facts = self.plan, self.job, self.workshop.facts
        sources = [name for name in (WEIGHT, plan.ignored, "class_weight") if name in job.tensors]
        key = (plan, *map(job.refs.get, sources))
        stored = job.tensors[sources[0]] if None not in key else None
        if stored is None or (count := facts.peek(stored, key)) is None:
            layout = plan.layout
            labels = math.prod(layout.events[plan.ignored]) if plan.ignored else 1
            grid = (1, layout.rows) if self.turned else (layout.rows, layout.inner)
            blocks = cut(*grid, max(1, Cpu.block_elements // labels))
            few = layout.rows * layout.inner * labels <= 1 << 14
            count = float(np.sum(await self.each(lambda block: self.weighed(block)[2], blocks, inline=few)))
        return count if stored is None else facts.get(stored, key, 1, lambda: count)

    def _timed(self, block: Block, numbers: dict[str, float]) -> tuple[float, float]:
        started = time.perf_counter()
        total, count, path = self.compute(block, numbers)
        terms = (block[0].stop - block[0].start) * (block[1].stop - block[1].start)
        self.ran.append((path, terms * self.plan.layout.width, started, time.perf_counter() - started))
        if total != total:
            values = np.empty(terms)
            self.compute(block, numbers, values)
            raise self.fault(block, np.isnan(values))
        return total, count

    def _report(self) -> None:
        if observer := self.workshop.observer:
            waited = min((started for *_, started, _ in self.ran), default=0.0) - self.job.arrived
            for path, elements, _, took in self.ran:
                observer.block(path, self.device.name, 1, elements, waited, took)
        self.ran.clear()
