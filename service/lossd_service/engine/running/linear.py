"""A linear model in front of any loss. Its output exists only a block at a time."""

import math
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossd_service.losses import LOSSES, Axes
from lossd_service.losses.inputs import Finite, Real

from ..devices.cpu import Cpu, Transfer, as_tensor, torch_dtype
from ..planning.layout import Block, cut
from ..planning.plan import FLOAT64, Plan
from .cut import Cut
from .faults import Term, check_whole
from .job import undefined

_STRIPE = 1 << 20  # coefficients up to this many are summed in float64; more are summed a stripe at a time


class Turns:
    """Lets blocks add to each stripe of one accumulator in their order, so that rounding is the same every time."""

    def __init__(self) -> None:
        self._passed: dict[int, float] = {-1: math.inf}
        self._change = threading.Condition()

    def wait(self, block: int, stripe: int) -> None:
        self.passed(block, stripe)
        with self._change:
            self._change.wait_for(lambda: self._passed.get(block - 1, 0) > stripe)

    def passed(self, block: int, stripes: float) -> None:
        with self._change:
            self._passed[block] = stripes
            self._change.notify_all()


class Linear(Cut):
    careful = False  # features are inspected, which only a NaN in a gradient calls for

    @staticmethod
    def scratch(plan: Plan, device: Cpu) -> int:
        coefficients = math.prod(plan.shapes["coefficients"])
        copies = (plan.dtypes["coefficients"] != plan.compute) + 2 * (
            plan.penalised or coefficients <= _STRIPE
        )
        if it := plan.derivatives.get("gradients.coefficients"):
            copies += it.dtype != plan.compute
        numbers = math.prod(plan.shapes["features"]) + plan.elements
        held = numbers * min(1, device.lanes * _rows_per_block(plan, device) / max(plan.layout.rows, 1))
        return Cut.scratch(plan, device) + int(copies * coefficients + held) * plan.compute.itemsize

    def should_turn(self) -> bool:
        return self.plan.form.axes is Axes.CLASSES and super().should_turn()

    def lay_out(self) -> None:
        super().lay_out()
        plan, job, device = self.plan, self.job, self.device
        self.operand = device.operand_dtype(
            plan.dtypes["features"], plan.dtypes["coefficients"], plan.compute
        )
        self.checked("coefficients", Finite)
        coefficients = device.whole(job.tensors["coefficients"], self.operand, "coefficients" in job.refs)
        self.coefficients = coefficients.view(-1, coefficients.shape[-1])
        self.intercept = None
        if "intercept" in job.tensors:
            self.checked("intercept", Real)
            self.intercept = device.whole(
                job.tensors["intercept"], plan.compute, "intercept" in job.refs
            ).view(-1)
        self.sums = {
            name: self._accumulator(name)
            for name in self.result.gradients
            if name in ("coefficients", "intercept")
        }
        self.features_gradient = None
        if plan.elements:
            grid = (plan.layout.rows, -1, coefficients.shape[-1])
            features = job.tensors["features"]
            self.features = (device.resident(features) if "features" in job.refs else features).reshape(grid)
            if "features" in self.result.gradients:
                self.features_gradient = self.result.gradients["features"].reshape(grid)
        elif "features" in self.result.gradients:
            self.result.gradients["features"].fill(0)

    def blocks(self) -> list[Block]:
        self.step = _rows_per_block(self.plan, self.device)
        return self._cut_rows(0, self.plan.layout.rows, self.step) if self.plan.elements else []

    async def sweep(self, blocks: list[Block], numbers: dict[str, float]) -> tuple[float, float]:
        self.turns = Turns()
        totals = await super().sweep(blocks, numbers)
        if "factor" in numbers and (await self.each(lambda _: self._spoilt(), [None], self._few_sums()))[0]:
            if self.careful:
                raise undefined(self.plan)
            self.careful = True
            return await self.sweep(blocks, numbers)
        return totals

    def compute(
        self, block: Block, numbers: dict[str, float], terms: np.ndarray | None = None
    ) -> tuple[Any, ...]:
        rows = block[self.turned]
        backward = (
            "factor" in numbers and terms is None and bool(self.sums or self.features_gradient is not None)
        )
        flag = np.zeros(())
        try:
            with self.device.transfer() as transfer:
                features = self._send_features(transfer, block)
                output = self._forward(features)
                if terms is not None:
                    self.failed_outputs = {**getattr(self, "failed_outputs", {}), rows.start: output.clone()}
                slopes, totals, count, path = self._terms(transfer, block, output, numbers, terms)
                if backward:
                    self._backward(transfer, rows, features, slopes, flag)
        finally:
            self.turns.passed(rows.start // self.step, math.inf)
        total = float(totals.sum())
        if flag != flag and total == total:
            raise undefined(self.plan)
        return total, count, path

    async def finish(self) -> float:
        return (await self.each(lambda _: self._finish(), [None], self._few_sums()))[0]

    def fault(self, block: Block, bad: np.ndarray) -> Exception:
        plan, rows = self.plan, block[self.turned]
        output = getattr(self, "failed_outputs", {}).get(rows.start)
        positions = self.positions(block, bad)
        if output is None or not len(positions):
            return super().fault(block, bad)
        position = int(positions[0])
        self._check_features(position // plan.layout.inner)
        own = output.reshape(len(bad), -1)[position - rows.start * plan.layout.inner].cpu()
        term = Term(plan, self.job.tensors, position, own)
        error = term.fault() or term.undefined()
        if error.field == plan.form.first:
            return type(error)(f"{error.message} ({error.field} is features · coefficientsᵀ)", "features")
        return error

    def _cut_rows(self, start: int, stop: int, step: int) -> list[Block]:
        across = slice(0, self.plan.layout.inner)
        pieces = [slice(start + rows.start, start + rows.stop) for rows, _ in cut(stop - start, 1, step)]
        return [(across, rows) if self.turned else (rows, across) for rows in pieces]

    def _few_sums(self) -> bool:
        return self.device.name == "cpu" and self.coefficients.numel() <= 1 << 15

    def _accumulator(self, name: str) -> Tensor:
        reply, like = self.result.gradients[name], self.coefficients
        shape = like.shape if name == "coefficients" else like.shape[:1]
        if reply.size <= _STRIPE or name == "intercept":
            return like.new_zeros(shape, dtype=torch.float64)
        if like.is_cpu and reply.dtype == self.operand:
            return as_tensor(reply).view(shape).zero_()
        return torch.zeros_like(like)

    def _send_features(self, transfer: Transfer, block: Block) -> Tensor:
        rows = block[self.turned]
        count = rows.stop - rows.start
        features = transfer.send(self.features[rows], self.operand, (count, -1))
        if self.careful:
            weight = self.weighed(block)[1]
            if weight is not None:  # what an ignored row holds must not reach a gradient
                counted = transfer.send((weight != 0).reshape(count, -1).any(1), np.dtype(bool), (count, 1))
                features = torch.where(counted, features, 0.0)
            for row in (~features.isfinite()).any(1).nonzero()[:1, 0].tolist():
                self._check_features(rows.start + row)
        return features.view(-1, self.coefficients.shape[1])

    def _check_features(self, row: int) -> None:
        features = self.job.tensors["features"]
        part = features.reshape(self.plan.layout.rows, -1)[row]
        check_whole("features", Finite, part, row * part.size, features.shape)

    def _forward(self, features: Tensor) -> Tensor:
        """The model's output, (rows, C). For a turned kernel it lies in memory as (C, rows)."""
        left, right = (self.coefficients, features) if self.turned else (features, self.coefficients)
        output = features.new_empty((len(left), len(right)), dtype=torch_dtype(self.plan.compute))
        self.device.product(left, right.T, output)
        output = output.T if self.turned else output
        return output if self.intercept is None else output.add_(self.intercept)

    def _terms(
        self,
        transfer: Transfer,
        block: Block,
        output: Tensor,
        numbers: dict[str, float],
        terms: np.ndarray | None,
    ) -> tuple[Tensor, np.ndarray, float, str]:
        """Runs the loss on the output in cache-sized parts. Its gradient comes back in the output's shape."""
        plan, rows, first = self.plan, block[self.turned], self.plan.form.first
        step = max(1, self.device.block_elements // (plan.layout.width * plan.layout.inner))
        parts = [block] if self.turned else self._cut_rows(rows.start, rows.stop, step)
        grid = output.T if self.turned else output.view(rows.stop - rows.start, -1)
        totals, count, slopes, path = np.empty(len(parts)), 0.0, output, ""
        for index, part in enumerate(parts):
            within = slice(None) if self.turned else slice(index * step, (index + 1) * step)
            own = None if terms is None else terms.reshape(len(grid) ** (not self.turned), -1)[within]
            arguments, part_count = self.arguments(transfer, part, numbers, own)
            arguments = {first: grid[within].view(self.kernel_shape(first, part)), **arguments}
            arguments["sum"] = transfer.receive(totals[index : index + 1], ())
            if "factor" in numbers:
                slope = torch.empty_like(arguments[first], dtype=self.coefficients.dtype)
                arguments[f"gradients.{first}"] = slope
            path, count = self.launch(arguments, eager=terms is not None), count + part_count
            if "factor" in numbers and len(parts) == 1:
                slopes = slope.view(grid.shape).T if self.turned else slope.view(output.shape)
            elif "factor" in numbers:
                grid[within] = slope.view(-1, grid.shape[1])
        return slopes, totals, count, path

    def _backward(
        self, transfer: Transfer, rows: slice, features: Tensor, slopes: Tensor, flag: np.ndarray
    ) -> None:
        product, turn = self.device.product, rows.start // self.step
        slopes = slopes.to(features.dtype)
        if self.features_gradient is not None:
            target = transfer.receive(self.features_gradient[rows], tuple(features.shape))
            gradient = target if target.dtype == features.dtype else torch.empty_like(features)
            target.copy_(product(slopes, self.coefficients, gradient))
            transfer.receive(flag, ()).copy_(gradient.amax())
        if "intercept" in self.sums:
            part = slopes.sum(0, dtype=torch_dtype(self.plan.compute))
            self.turns.wait(turn, 0)
            self.sums["intercept"] += part
        if "coefficients" in self.sums:
            total = self.sums["coefficients"]
            stripe = max(1, _STRIPE // total.shape[1])
            for index, start in enumerate(range(0, len(total), stripe)):
                own = total[start : start + stripe]
                part = product(slopes[:, start : start + stripe].T, features, features.new_empty(own.shape))
                self.turns.wait(turn, 1 + index)
                own += part

    def _spoilt(self) -> bool:
        """Whether a sum holds a NaN. If so, all start afresh."""
        spoilt = any(math.isnan(total.amax()) for total in self.sums.values())
        for total in self.sums.values() if spoilt else ():
            total.zero_()
        return spoilt

    def _finish(self) -> float:
        """Adds the penalties, and puts the sums into the reply."""
        plan, penalty = self.plan, 0.0
        if plan.options["l1"] or plan.options["l2"]:
            penalty = self._penalise()
        if plan.penalised:
            self.result.penalty = plan.options["scale"] * penalty
        with self.device.transfer() as transfer:
            for name, total in self.sums.items():
                reply = self.result.gradients[name]
                total = total if total.numel() == reply.size else total.sum()
                transfer.receive(reply, tuple(total.shape)).copy_(total)
        return penalty

    def _penalise(self) -> float:
        coefficients, options, penalty = self.job.tensors["coefficients"].reshape(-1), self.plan.options, 0.0
        for start in range(0, len(coefficients), _STRIPE):
            stripe = self.device.whole(coefficients[start : start + _STRIPE], FLOAT64, False)
            for name in filter(options.get, ("l1", "l2")):
                value, gradient, *_ = LOSSES[f"{name}_penalty"].forms[0].evaluate({"coefficients": stripe})
                penalty += options[name] * value.sum().item()
                if gradient and "coefficients" in self.sums:
                    own = self.sums["coefficients"].view(-1)[start : start + _STRIPE]
                    own += options["scale"] * options[name] * gradient()
        return penalty


def _rows_per_block(plan: Plan, device: Cpu) -> int:
    """Few enough for the features to stay in cache, unless reading the coefficients is the greater cost."""
    rows, size = max(plan.layout.rows, 1), plan.compute.itemsize
    features = max(math.prod(plan.shapes["features"]) // rows, 1) * size
    output = max(plan.elements // rows, 1) * size
    if math.prod(plan.shapes["coefficients"]) <= _STRIPE // 16:
        return max(1, min(device.feature_bytes // features, device.block_elements * size // output))
    most = max(1, device.output_bytes // (features + output))
    blocks = -(-rows // most)
    if rows >= 64 * device.lanes:  # as many blocks for each lane
        blocks = -(-blocks // device.lanes) * device.lanes
    return -(-rows // blocks)
