"""A large call's tensors on the grid of its terms, and a block of that grid as a kernel's arguments."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from lossd.result import Result
from lossd_service.losses import Axes

from ..devices.device import Device, Transfer
from ..kernels.formula import Formula
from ..planning.fields import WEIGHT
from ..planning.layout import Block, Shape, cut
from ..planning.plan import FLOAT64, NARROW_FLOATS, Plan
from .faults import explain
from .job import Job
from .weights import shares, unspread, weigh

_LABELS_AT_ONCE = 1 << 18


def terms_in(block: Block) -> int:
    rows, inner = block
    return (rows.stop - rows.start) * (inner.stop - inner.start)


def _is_better_flipped(plan: Plan, device: Device) -> bool:
    """Whether the last axis is so short that the classes and the axis beside them should change places."""
    layout = plan.layout
    if layout.keeps_inner:
        return layout.inner < min(device.short_axis, layout.classes)
    if plan.form.axes is Axes.EXAMPLE_CLASSES and not (layout.transposed or plan.linear):
        return layout.classes < min(device.short_axis, layout.width // layout.classes)
    return False


class Grid:
    """Made inside a transfer, since it puts shared and stored tensors on the device."""

    def __init__(self, job: Job, device: Device, result: Result) -> None:
        self.job, self.plan, self.device = job, job.plan, device
        plan, layout = job.plan, job.plan.layout
        self.count: float | None = None  # once a pass has added the weights up, and so found them sound
        self.tile = (
            0 if plan.loss.traits.coupled or layout.transposed else device.tile(plan.form.axes, layout.width)
        )
        self._flipped = _is_better_flipped(plan, device)
        self._usual = plan.formula._replace(transposed=layout.transposed != self._flipped)
        self._tiled = plan.formula._replace(tile=self.tile, transposed=plan.form.axes is not Axes.TERM)

        self._shared = {}
        for name in plan.shared:
            whole = device.whole(job.tensors[name], plan.compute, name in job.refs)
            self._shared[name] = whole.view(plan.shared_shape(name))
        self._inputs: dict[str, Any] = {}
        for name in filter(job.tensors.__contains__, layout.events):
            on_host = name in (WEIGHT, plan.ignored, *layout.spread) or name not in job.refs
            self._inputs[name] = layout.grid(
                name, job.tensors[name] if on_host else device.resident(job.tensors[name])
            )
        self._outputs = {
            key: (name, layout.grid(name, getattr(result, kind)[name]))
            for key, (kind, name, *_) in plan.derivatives.items()
            if name in layout.events
        }
        if result.terms is not None:
            self._outputs["terms"] = "terms", layout.grid("terms", result.terms)

    @property
    def stays_on_device(self) -> bool:
        return isinstance(self._inputs.get(self.plan.form.first), Tensor) and not self._outputs

    def cut(self, elements: int, rows: slice | None = None) -> list[Block]:
        """Blocks of about that many elements. What does not fill a tile is a block of its own."""
        layout = self.plan.layout
        start, stop = (rows.start, rows.stop) if rows else (0, layout.rows)
        terms = max(1, elements // layout.width, layout.inner if rows else 1)
        if self.plan.loss.traits.coupled:
            terms = layout.rows
        elif layout.keeps_inner and terms > 32:
            terms = (terms // 16 | 1) * 16  # rows a power of two apart would fight for the same cache lines
        spans = [(start, stop)]
        if self.tile and layout.inner == 1 and terms >= self.tile:
            terms, edge = terms - terms % self.tile, stop - (stop - start) % self.tile
            spans = [(start, edge), (edge, stop)]
        return [
            (slice(first + own.start, first + own.stop), inner)
            for first, last in spans
            for own, inner in cut(last - first, layout.inner, terms)
        ]

    def formula(self, block: Block) -> Formula:
        return self._tiled if self.tile and terms_in(block) % self.tile == 0 else self._usual

    def shaped(self, name: str, array: Any, block: Block) -> tuple[Any, Shape]:
        """A block's array or tensor with its axes in the kernel's order, and the kernel's shape."""
        layout, terms = self.plan.layout, terms_in(block)
        event = layout.events.get(name, ())
        if self.formula(block).tile:
            shape = (terms // self.tile, *event, self.tile)
            return array.reshape(-1, self.tile, *event).swapaxes(1, 2) if event else array, shape
        if self._flipped:
            array = array.swapaxes(1, -1) if event else array
            return array, array.shape if event and not layout.keeps_inner else (terms, *event)
        if layout.keeps_inner:
            return array, (block[0].stop - block[0].start, *event, block[1].stop - block[1].start)
        return array, (terms, *event)

    def weighed(self, block: Block) -> tuple[dict[str, Any], np.ndarray | None, float]:
        """A block's inputs with safe labels, its weights, and what it adds to a count not yet known."""
        arrays = {name: grid[block[0], ..., block[1]] for name, grid in self._inputs.items()}
        weight = weigh(self.plan, arrays, self.count is not None)
        share = None if self.count is not None else shares(self.plan, {**self.job.tensors, **arrays}, weight)
        if share is None:
            return arrays, weight, float(terms_in(block))
        distinct = unspread(share)
        count = float(distinct.sum(dtype=FLOAT64)) * (share.size // distinct.size)
        if count != count:
            raise explain(self.plan, self.job.tensors, self.positions(block, np.isnan(share)))
        return arrays, weight, count

    def arguments(
        self, transfer: Transfer, block: Block, numbers: dict[str, Tensor], terms: np.ndarray | None = None
    ) -> tuple[dict[str, Tensor], float]:
        """The kernel's arguments but for `sum`, and the block's count. `terms` takes the reply's place."""
        arrays, weight, count = self.weighed(block)
        dtypes = {name: self._kernel_dtype(name) for name in arrays}
        if weight is not None:
            arrays[WEIGHT], dtypes[WEIGHT] = weight, weight.dtype
        arguments = {
            name: transfer.send(*self.shaped(name, array, block), dtypes[name])
            for name, array in arrays.items()
        }
        arguments |= self._shared | numbers
        for key, (name, grid) in self._outputs.items():
            if key == "terms" or "factor" in numbers:
                arguments[key] = transfer.receive(*self.shaped(name, grid[block[0], ..., block[1]], block))
        if terms is not None:
            arguments["terms"] = transfer.receive(*self.shaped("terms", terms, block))
        return arguments, count

    def positions(self, block: Block, marked: np.ndarray) -> np.ndarray:
        """Where a block's marked terms stand among all the terms."""
        rows, inner = np.divmod(np.flatnonzero(marked), block[1].stop - block[1].start)
        return (block[0].start + rows) * self.plan.layout.inner + block[1].start + inner

    def label_blocks(self) -> list[Block]:
        """Blocks for a pass that reads only weights and labels."""
        plan, layout = self.plan, self.plan.layout
        labels = math.prod(layout.events[plan.ignored]) if plan.ignored else 1
        return cut(layout.rows, layout.inner, max(1, _LABELS_AT_ONCE // labels))

    def _kernel_dtype(self, name: str) -> np.dtype:
        """Kernels read floats as they came, and labels as int64. The rest is converted on the way."""
        if name == self.plan.labels:
            return np.dtype(np.int64)
        given = self.plan.dtypes[name]
        return given if given in NARROW_FLOATS or given == FLOAT64 else self.plan.compute
