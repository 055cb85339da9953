"""Where the model's output comes from, a block at a time."""

import math
from collections.abc import Iterator

from lossd.errors import InvalidArgument
from lossd.result import Result
from lossd_service.losses import Axes

from ..devices.cache import TensorCache
from ..devices.device import Device
from ..faults import explain
from ..planning.partition import Block
from ..planning.plan import Plan
from .block import BlockRun
from .grid import Grid

_LEAST_BLOCK = 1 << 15


class Source:
    """The request's own array. `linear.model.LinearModel` is the other source."""

    def __init__(self, grid: Grid, result: Result, facts: TensorCache) -> None:
        self.grid, self.plan, self.device = grid, grid.plan, grid.device
        self.lanes = grid.device.lanes

    @staticmethod
    def memory(plan: Plan, device: Device) -> tuple[int, int]:
        """The most bytes that a call takes beside request and reply: throughout, and in its blocks."""
        running = min(plan.elements, max(_block_elements(plan, device), plan.layout.width) * device.lanes)
        numbers = running * plan.loss.traits.arrays + plan.scratch * running // max(plan.elements, 1)
        return Source.whole_elements(plan) * 8, numbers * plan.compute.itemsize

    @staticmethod
    def whole_elements(plan: Plan) -> int:
        """How much of a call is read or made outside its blocks."""
        spread = len(plan.layout.spread) * math.prod(plan.layout.terms)
        return spread + sum(math.prod(plan.shapes[name]) for name in plan.shared)

    def blocks(self) -> Iterator[Block]:
        resident = self.grid.stays_on_device
        return self.grid.blocks(
            self.device.resident_elements if resident else _block_elements(self.plan, self.device)
        )

    def feed(self, run: BlockRun, block: Block) -> None:
        """Runs the loss on a block of the output."""
        run.launch(block, run.arguments(block))

    def explain(self, term: int) -> InvalidArgument:
        return explain(self.plan, self.grid.job.tensors, term)

    def needs_another_pass(self) -> bool:
        return False

    def finish(self) -> float:
        """Completes the reply's arrays, and returns the unscaled penalty."""
        return 0.0


def _block_elements(plan: Plan, device: Device) -> int:
    """A block's Python takes as long as 100,000 elements do, so on the host long calls get larger ones."""
    usual = device.block_elements
    if not plan.partition.independent:
        return plan.elements
    if not device.is_host:
        return usual
    if plan.loss.traits.scratch or plan.loss.traits.work:  # which may be most of its work
        share = plan.elements / max(1, plan.elements + plan.work / plan.loss.traits.arrays)
        return min(int(4 * usual * share), max(plan.elements // device.lanes, int(_LEAST_BLOCK * share)))
    most = usual * (4 if plan.form.axes is Axes.TERM else 2)  # rows are read again, from the cache
    return min(max(usual, plan.elements // (4 * device.lanes)), most)
