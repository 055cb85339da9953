"""A linear model as the source of a loss's input. Its output exists only a block at a time."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossd.errors import InvalidArgument
from lossd.result import Result
from lossd_service.losses import checkpoint
from lossd_service.losses.inputs import Finite, Real

from ..devices.arrays import torch_dtype
from ..devices.cache import TensorCache
from ..devices.device import Device, Transfer
from ..faults import check_input, check_whole, explain
from ..large.block import BlockRun
from ..large.grid import Grid
from ..large.source import Source
from ..planning.fields import SPARSE_INPUTS
from ..planning.outputs import Combine
from ..planning.partition import Block
from ..planning.plan import Plan
from . import one_output
from .features import STRIPE, DenseFeatures, SparseFeatures, product, rows_per_step
from .gradients import Gradients


class LinearModel(Source):
    def __init__(self, grid: Grid, result: Result, facts: TensorCache) -> None:
        super().__init__(grid, result, facts)
        plan, job, device = self.plan, grid.job, self.device
        self.lanes = device.lanes if device.is_host else 1
        self._operand = plan.compute
        if not plan.options["dtype"]:
            self._operand = device.operand_dtype(
                plan.dtypes["features"], plan.dtypes["coefficients"], plan.compute
            )
        check_input(job, "coefficients", Finite, facts)
        coefficients = device.whole(job.tensors["coefficients"], self._operand, "coefficients" in job.refs)
        self._coefficients = coefficients.view(-1, coefficients.shape[-1])
        self._intercept = None
        if "intercept" in job.tensors:
            check_input(job, "intercept", Real, facts)
            self._intercept = device.whole(
                job.tensors["intercept"], plan.compute, "intercept" in job.refs
            ).view(-1)

        self._transposed = self._coefficients.T.contiguous() if plan.sparse else self._coefficients.T
        self._features = (SparseFeatures if plan.sparse else DenseFeatures)(job, device, facts)
        self._step = rows_per_step(plan, device, grid.tile, self._features.is_resident)
        self._spare: list[Tensor] = []  # earlier blocks' outputs: a large hole in a heap soon gets split
        self._careful = False  # features are inspected, which only a NaN in a gradient calls for
        replies = {
            it.input: result.outputs[name] for name, it in plan.outputs.items() if it.combine is Combine.MODEL
        }
        self._gradients = Gradients(replies, self._coefficients, device, -(-plan.layout.rows // self._step))

    @staticmethod
    def memory(plan: Plan, device: Device) -> tuple[int, int]:
        held, scratch = Source.memory(plan, device)
        coefficients, size = math.prod(plan.shapes["coefficients"]), plan.compute.itemsize
        copies = (plan.dtypes["coefficients"] != plan.compute) + 2 * (coefficients <= STRIPE) + plan.sparse
        if it := plan.outputs.get("gradients.coefficients"):
            copies += it.dtype != plan.compute
        share = min(1, device.lanes * rows_per_step(plan, device) / max(plan.layout.rows, 1))
        output = plan.elements * (share if plan.partition.independent else 1)
        return (
            held + int(copies * coefficients + output) * size,
            scratch
            + int(plan.entries * (3 if plan.sparse else share) + plan.sparse * device.lanes * coefficients)
            * size,
        )

    @staticmethod
    def whole_elements(plan: Plan) -> int:
        names = ["coefficients", *["features"] * ("gradients.features" in plan.outputs)]
        names += [name for name in SPARSE_INPUTS[:2] if plan.sparse]
        return Source.whole_elements(plan) + sum(math.prod(plan.shapes[name]) for name in names)

    def blocks(self) -> Iterator[Block]:
        return self.plan.partition.blocks(self._step * self.plan.layout.inner)

    def feed(self, run: BlockRun, block: Block) -> None:
        """A block is one step of features, unless its rows interact and so must all be there at once."""
        starts = range(block.rows.start, block.rows.stop, self._step)
        steps = [slice(start, min(start + self._step, block.rows.stop)) for start in starts]
        adds = run.differentiates and not run.searching
        try:
            if adds and one_output.applies(self.plan, self.device):
                features, offset = (
                    self._send(run.transfer, block.rows),
                    self._offset(run.transfer, block.rows),
                )
                sums = one_output.run_in_steps(
                    run, block, features, self._coefficients, self._intercept, offset
                )
                self._gradients.add_sums(starts[0] // self._step, sums)
                return
            output = self._new_output(block)
            for step in steps:
                checkpoint()
                features = self._multiply(run.transfer, step, self._rows(output, block, step))
            slopes = self._run_loss(run, block, output)
            for step in steps if adds else ():
                checkpoint()
                features = features if len(steps) == 1 else self._send(run.transfer, step)
                first_row = step.start * len(features) // (step.stop - step.start)
                self._gradients.add(
                    step.start // self._step, first_row, features, self._rows(slopes, block, step)
                )
            self._spare.append(output)
        finally:
            if adds:
                self._gradients.passed(starts[-1] // self._step)

    def explain(self, term: int) -> InvalidArgument:
        plan = self.plan
        row, inner = divmod(term, plan.layout.inner)
        self._features.check(row)
        if plan.has_offset:
            offset = self.grid.job.tensors["offset"]
            part = offset.reshape(plan.layout.rows, -1)[row]
            own = part.size // plan.layout.inner
            check_whole("offset", Real, part[inner * own :][:own], term * own, offset.shape)
        with self.device.transfer() as transfer:
            output = self._new_output(Block(slice(row, row + 1), slice(0, plan.layout.inner)))
            self._multiply(transfer, slice(row, row + 1), output)
            error = explain(
                plan, self.grid.job.tensors, term, output.view(plan.layout.inner, -1)[inner].cpu()
            )
        if error.field != plan.form.first:
            return error
        blamed = error.reworded(f"{error.message} ({error.field} is features · coefficientsᵀ)", "features")
        blamed.index = (error.index and error.index[: len(plan.shapes["features"]) - 1]) or None
        return blamed

    def needs_another_pass(self) -> bool:
        """A NaN in a gradient but in no term comes from the features, perhaps those of an ignored row."""
        if not self._gradients.spoilt():
            return False
        if self._careful:
            raise self.plan.reduction.undefined()
        self._careful = True
        self._gradients.clear()
        return True

    def finish(self) -> float:
        reduction = self.plan.reduction
        penalty = self._gradients.penalise(
            self.grid.job.tensors["coefficients"], reduction.penalties, reduction.scale
        )
        self._gradients.deliver()
        return penalty

    def _run_loss(self, run: BlockRun, block: Block, output: Tensor) -> Tensor:
        """Runs the loss on a block's output, in parts that stay in cache, and returns its gradient."""
        grid, first = self.grid, self.plan.form.first
        is_whole = not (self.device.is_host or run.searching) and grid.formula(block) in run.kernels.compiled
        parts = list(grid.blocks(output.numel() if is_whole else self.device.resident_elements, block.rows))
        in_place = len(parts) > 1 and output.dtype == self._coefficients.dtype  # to spare a large array
        slopes = output if in_place else torch.empty_like(output, dtype=self._coefficients.dtype)
        for part in parts:
            own, shape = grid.shaped(first, self._rows(output, block, part.rows), part)
            target, _ = grid.shaped(first, self._rows(slopes, block, part.rows), part)
            arguments = {first: run.transfer.send(own, shape, self.plan.compute), **run.arguments(part)}
            direct = not in_place and target.is_contiguous() and target.data_ptr() % 16 == 0
            if run.differentiates:
                arguments[f"gradients.{first}"] = target.view(shape) if direct else slopes.new_empty(shape)
            run.launch(part, arguments)
            if run.differentiates and not direct:
                target.copy_(arguments[f"gradients.{first}"].view(target.shape))
        return slopes

    def _rows(self, output: Tensor, block: Block, rows: slice) -> Tensor:
        """The part of a block's output that belongs to some rows of the grid."""
        each = len(output) // (block.rows.stop - block.rows.start)
        return output[(rows.start - block.rows.start) * each : (rows.stop - block.rows.start) * each]

    def _send(self, transfer: Transfer, rows: slice) -> Any:
        counted = None
        if self._careful:
            weight = self.grid.inputs(Block(rows, slice(0, self.plan.layout.inner)))[1]
            counted = np.ones(rows.stop - rows.start, bool) if weight is None else (weight != 0).any(-1)
        return self._features.send(transfer, rows, self._operand, counted)

    def _offset(self, transfer: Transfer, rows: slice) -> Tensor | None:
        if not self.plan.has_offset:
            return None
        offset = self.grid.job.tensors["offset"].reshape(self.plan.layout.rows, -1)[rows]
        return transfer.send(offset, (-1, len(self._coefficients)), self.plan.compute)

    def _new_output(self, block: Block) -> Tensor:
        each = math.prod(self.plan.shapes["features"][:-1]) // self.plan.layout.rows
        rows = (block.rows.stop - block.rows.start) * each
        with contextlib.suppress(IndexError):
            if len(spare := self._spare.pop()) >= rows:
                return spare[:rows]
        return self._coefficients.new_empty(
            (rows, len(self._coefficients)), dtype=torch_dtype(self.plan.compute)
        )

    def _multiply(self, transfer: Transfer, rows: slice, output: Tensor) -> Any:
        """Fills in the output of some rows, and returns their features."""
        features = self._send(transfer, rows)
        product(self.device, features, self._transposed, output)
        for addend in self._intercept, self._offset(transfer, rows):
            if addend is not None:
                output += addend
        return features
