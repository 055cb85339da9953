"""A linear model in front of any loss. Its output exists only a block at a time."""

import math

import numpy as np
import torch
from torch import Tensor

from lossd.errors import InvalidArgument
from lossd_service.losses.inputs import Finite, Real

from ..devices.arrays import torch_dtype
from ..devices.device import Device, Transfer
from ..kernels.formula import Dot
from ..planning.fields import LINEAR_INPUTS
from ..planning.layout import Block
from ..planning.plan import Plan
from .cut import Cut, Numbers, Partial
from .dot import in_steps, is_dot
from .faults import Term, check_whole
from .grid import terms_in
from .job import undefined
from .sums import STRIPE, Sums


class Linear(Cut):
    careful = False  # features are inspected, which only a NaN in a gradient calls for

    @staticmethod
    def scratch(plan: Plan, device: Device) -> int:
        coefficients = math.prod(plan.shapes["coefficients"])
        copies = (plan.dtypes["coefficients"] != plan.compute) + 2 * (coefficients <= STRIPE)
        if it := plan.derivatives.get("gradients.coefficients"):
            copies += it.dtype != plan.compute
        share = min(1, device.lanes * _rows_per_block(plan, device) / max(plan.layout.rows, 1))
        held = (math.prod(plan.shapes["features"]) + plan.elements) * share
        return Cut.scratch(plan, device) + int(copies * coefficients + held) * plan.compute.itemsize

    def whole_elements(self) -> int:
        gradient = self.plan.derivatives.get("gradients.features")
        return (
            super().whole_elements()
            + self.job.tensors["coefficients"].size
            + (math.prod(gradient.shape) if gradient else 0)
        )

    def lay_out(self) -> None:
        super().lay_out()
        plan, job, device = self.plan, self.job, self.device
        self.lanes = device.lanes if device.is_host else 1
        self.operand = plan.compute
        if not plan.options["dtype"]:
            self.operand = device.operand_dtype(
                plan.dtypes["features"], plan.dtypes["coefficients"], plan.compute
            )
        self.check("coefficients", Finite)
        coefficients = device.whole(job.tensors["coefficients"], self.operand, "coefficients" in job.refs)
        self.coefficients = coefficients.view(-1, coefficients.shape[-1])
        self.intercept = None
        if "intercept" in job.tensors:
            self.check("intercept", Real)
            self.intercept = device.whole(
                job.tensors["intercept"], plan.compute, "intercept" in job.refs
            ).view(-1)
        self.step = _rows_per_block(plan, device)
        self._spare: list[Tensor] = []
        if plan.elements:
            features = job.tensors["features"]
            placed = device.resident(features) if "features" in job.refs else features
            self.features = placed.reshape(plan.layout.rows, -1)
            if self.grid.tile and self.step > self.grid.tile:
                self.step -= self.step % self.grid.tile
            if not (device.is_host or isinstance(placed, Tensor) or self.coefficients.numel() > STRIPE):
                self.step = min(self.step, max(1, 8 * device.block_elements // self.features.shape[1]))
        replies = {name: array for name, array in self.result.gradients.items() if name in LINEAR_INPUTS}
        self.sums = Sums(replies, self.coefficients, device, -(-plan.layout.rows // self.step))

    def blocks(self) -> list[Block]:
        layout = self.plan.layout
        starts = range(0, layout.rows, self.step)
        return [
            (slice(start, min(start + self.step, layout.rows)), slice(0, layout.inner)) for start in starts
        ]

    async def sweep(self, numbers: dict[str, float]) -> tuple[float, float]:
        totals = await super().sweep(numbers)
        if "factor" not in numbers or not await self.once(self.sums.spoilt, self.whole_elements()):
            return totals
        if self.careful:
            raise undefined(self.plan)
        self.careful = True
        await self.once(self.sums.clear, self.whole_elements())
        return await self.sweep(numbers)

    def compute(self, block: Block, numbers: Numbers, terms: np.ndarray | None = None) -> Partial:
        rows, index = block[0], block[0].start // self.step
        try:
            with self.device.transfer() as transfer:
                features = self._send_features(transfer, block)
                if fused := terms is None and self._dot(transfer, block, features, numbers):
                    totals, count, path = fused
                else:
                    output = self._output(features)
                    slopes, totals, count, path = self._loss(transfer, block, output, numbers, terms)
                    if "factor" in numbers and terms is None:
                        first_row = rows.start * len(features) // (rows.stop - rows.start)
                        self.sums.add(index, first_row, features, slopes)
                    self._spare.append(output)
        finally:
            if "factor" in numbers:
                self.sums.passed(index)
        return Partial(float(totals.sum()), count, path)

    def fault(self, block: Block, numbers: Numbers) -> Exception:
        plan, terms = self.plan, np.empty(terms_in(block))
        self.compute(block, numbers, terms)
        for position in self.grid.positions(block, np.isnan(terms))[:1].tolist():
            row, inner = divmod(position, plan.layout.inner)
            self._check_features(row)
            with self.device.transfer() as transfer:
                output = self._output(self._send_features(transfer, (slice(row, row + 1), block[1])))
                term = Term(plan, self.job.tensors, position, output.view(plan.layout.inner, -1)[inner].cpu())
            error = term.fault() or term.undefined()
            if error.field != plan.form.first:
                return error
            return InvalidArgument(f"{error.message} ({error.field} is features · coefficientsᵀ)", "features")
        return undefined(plan)

    async def finish(self) -> float:
        options = self.plan.options
        strengths = {f"{name}_penalty": options[name] for name in ("l1", "l2") if options[name]}

        def work() -> float:
            penalty = self.sums.penalise(self.job.tensors["coefficients"], strengths, options["scale"])
            self.sums.deliver()
            return penalty

        penalty = await self.once(work, self.whole_elements())
        if self.plan.penalised:
            self.result.penalty = options["scale"] * penalty
        return penalty

    def _send_features(self, transfer: Transfer, block: Block) -> Tensor:
        rows = block[0]
        count = rows.stop - rows.start
        features = transfer.send(self.features[rows], (count, -1), self.operand)
        if self.careful:
            weight = self.grid.weighed(block)[1]
            if weight is not None:  # what an ignored row holds must not reach a gradient
                counted = transfer.send((weight != 0).reshape(count, -1).any(1), (count, 1), np.dtype(bool))
                features = torch.where(counted, features, 0.0)
            for row in (~features.isfinite()).any(1).nonzero()[:1, 0].tolist():
                self._check_features(rows.start + row)
        return features.view(-1, self.coefficients.shape[1])

    def _check_features(self, row: int) -> None:
        features = self.job.tensors["features"]
        part = features.reshape(self.plan.layout.rows, -1)[row]
        check_whole("features", Finite, part, row * part.size, features.shape)

    def _output(self, features: Tensor) -> Tensor:
        """In an earlier block's memory if there is some: a large hole in a heap soon gets split."""
        try:
            output = self._spare.pop()
        except IndexError:
            output = features.new_empty(0, dtype=torch_dtype(self.plan.compute))
        output = (
            output[: len(features)]
            if len(output) >= len(features)
            else output.new_empty((len(features), len(self.coefficients)))
        )
        self.device.product(features, self.coefficients.T, output)
        return output if self.intercept is None else output.add_(self.intercept)

    def _loss(
        self, transfer: Transfer, block: Block, output: Tensor, numbers: Numbers, terms: np.ndarray | None
    ) -> tuple[Tensor, np.ndarray, float, str]:
        """Runs the loss on the output, a part at a time. Returns its gradient, sums, count and path."""
        grid, rows, first = self.grid, block[0], self.plan.form.first
        quick = terms is None and not self.provisional and not self.device.is_host
        parts = grid.cut(output.numel() if quick else self.device.resident_elements, rows)
        slopes = (
            output
            if output.dtype == self.coefficients.dtype
            else torch.empty_like(output, dtype=self.coefficients.dtype)
        )
        totals, count, paths = np.empty(len(parts)), 0.0, []
        for index, part in enumerate(parts):
            within = slice(part[0].start - rows.start, part[0].stop - rows.start)
            (own, shape), (target, _) = (
                grid.shaped(first, whole.view(rows.stop - rows.start, -1)[within], part)
                for whole in (output, slopes)
            )
            own_terms = None if terms is None else terms.reshape(rows.stop - rows.start, -1)[within]
            arguments, own_count = grid.arguments(transfer, part, numbers, own_terms)
            arguments = {first: transfer.send(own, shape, self.plan.compute), **arguments}
            arguments["sum"] = transfer.receive(totals[index : index + 1], ())
            direct = slopes is not output and target.is_contiguous() and target.data_ptr() % 16 == 0
            if "factor" in numbers:
                arguments[f"gradients.{first}"] = slope = (
                    target.view(shape) if direct else slopes.new_empty(shape)
                )
            paths.append(self.launch(part, arguments, terms is not None))
            count += own_count
            if "factor" in numbers and len(parts) == 1 and target.is_contiguous():
                slopes = slope.view(output.shape)
            elif "factor" in numbers and not direct:
                target.copy_(slope.view(target.shape))
        return slopes, totals, count, paths[0]

    def _dot(
        self, transfer: Transfer, block: Block, features: Tensor, numbers: Numbers
    ) -> tuple[np.ndarray, float, str] | None:
        """The quick way for a model with one output. On a GPU it is None until its kernel is there."""
        plan, on_host = self.plan, self.device.is_host
        if not (is_dot(plan) and "factor" in numbers and (on_host or Dot.fits(features))):
            return None
        arguments, count = self.grid.arguments(transfer, block, numbers)
        total, sums = np.empty(()), features.new_empty(features.shape[1] + 1, dtype=torch.float64)
        intercept = features.new_zeros(()) if self.intercept is None else self.intercept[0]
        model = {"features": features, "coefficients": self.coefficients[0], "intercept": intercept}
        others = {name: tensor.view(-1) if tensor.dim() else tensor for name, tensor in arguments.items()}
        outputs = {"gradients.coefficients": sums[:-1], "gradients.intercept": sums[-1]}
        outputs["sum"] = transfer.receive(total, ())
        if on_host:
            path = in_steps(
                plan.form.first, model, others, outputs, lambda own: self.launch(block, own, False)
            )
        else:
            arguments = model | others | outputs
            kernel = self.workshop.kernels.find(Dot(plan.formula), arguments, features.numel() > STRIPE)
            self.provisional |= kernel.building
            if not kernel.compiled:
                return None
            path = kernel(arguments)
        self.sums.add_ready(block[0].start // self.step, outputs)
        return total, count, path


def _rows_per_block(plan: Plan, device: Device) -> int:
    """Few enough for the features to stay in cache, unless reading the coefficients is the greater cost."""
    rows, size = max(plan.layout.rows, 1), plan.compute.itemsize
    features = max(math.prod(plan.shapes["features"]) // rows, 1) * size
    output = max(plan.elements // rows, 1) * size
    if math.prod(plan.shapes["coefficients"]) <= STRIPE // 16:
        converted = plan.dtypes["features"] != plan.compute
        most = min(device.feature_bytes, device.output_bytes) if converted else device.feature_bytes
        if device.is_host and is_dot(plan) and not converted:  # it takes its own steps through the cache
            most = max(most, min(8 * most, rows * features // (2 * device.lanes)))
        return max(1, min(most // features, device.resident_elements * size // output))
    blocks = -(-rows // max(1, device.output_bytes // (features + output)))
    if device.is_host and rows >= 64 * device.lanes:  # as many blocks for each lane
        blocks = -(-blocks // device.lanes) * device.lanes
    even = -(-rows // blocks)
    return even if even < 512 else -(-even // 128) * 128  # whole tiles of the matrix products
