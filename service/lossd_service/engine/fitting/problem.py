"""What a solver is given: the checked data, the penalty, and the loss and its gradient at the start."""

import math

import numpy as np

from lossd.errors import InvalidArgument
from lossd.result import Fit
from lossd_service.losses import Finite

from ..faults import check_whole
from ..job import Job
from .design import Design
from .objective import OutputLoss, Point
from .request import FitRequest
from .search import Penalty


class Problem:
    def __init__(self, job: Job, request: FitRequest, design: Design, loss: OutputLoss) -> None:
        self.request, self.design, self.loss, plan = request, design, loss, job.plan
        self.start = start = np.zeros((design.width + 1, math.prod(plan.shapes["coefficients"][:-1])))
        for name, part in ("coefficients", start[:-1].T), ("intercept", start[-1]):
            if name in job.tensors:
                check_whole(name, Finite, job.tensors[name])
                part[...] = job.tensors[name].reshape(part.shape if name == "coefficients" else -1)
        self.offset = np.zeros((design.rows, start.shape[1]))
        if plan.has_offset:
            self.offset[...] = job.tensors["offset"].reshape(self.offset.shape)
        is_coefficient = np.ones_like(start)
        is_coefficient[-1] = 0
        self.penalty = Penalty(
            *(is_coefficient * plan.reduction.penalties.get(it, 0.0) for it in Penalty._fields)
        )

        self.point = self._first_point()
        self.gradient = self._first_gradient()
        design.measure()  # from here on, the intercept is that of centred columns
        start[-1] += design.mean @ start[:-1]
        self.gradient[:-1] -= np.outer(design.mean, self.gradient[-1])
        ignorant = (start.any() and loss.try_at(self.offset)) or self.point
        self.pull = max(self.point.pull, ignorant.pull) or 1.0  # stands for the target's scale

        # Which rows of parameters stay as they are, and which keep the mean of their columns.
        self.fixed = np.append(
            (design.scale[:-1] == math.inf) & ~start[:-1].any(1), not request.fit_intercept
        )
        self.level: np.ndarray = ~np.asarray(self.penalty.l1.any(1)) & self._is_level()
        start[self.level] -= start[self.level].mean(1, keepdims=True)

    def reply(self, parameters: np.ndarray, point: Point, iterations: int) -> Fit:
        plan, coefficients, penalty = self.request.plan, parameters[:-1], self.penalty(parameters)
        intercept = parameters[-1] - self.design.mean @ coefficients
        intercept -= intercept.mean() if self.level[-1] else 0
        shape, dtype = plan.shapes["coefficients"], plan.options["dtype"] or float
        return Fit(
            np.ascontiguousarray(coefficients.T, dtype).reshape(shape),
            intercept.astype(dtype).reshape(shape[:-1]),
            plan.reduction.value(point.sum, point.count, penalty),
            plan.reduction.scale * penalty,
            iterations,
        )

    def _first_point(self) -> Point:
        plan, design, loss = self.request.plan, self.design, self.loss
        output = self.offset + design.times(self.start) if self.start.any() else self.offset
        if self.start.any() and not np.isfinite(output).all():
            design.tidy(loss.counted(design.rows))
            output = self.offset + design.times(self.start)
        try:
            point = loss.at(output, loss.is_elementwise)
        except InvalidArgument as error:
            if error.field != plan.form.first:
                raise
            field = "offset" if plan.has_offset else "coefficients"
            message = f"at the start, {error.message} (it is the model's output); change `{field}`"
            raise error.reworded(message, field) from None
        if not point.count:
            raise InvalidArgument("no row counts, so there is nothing to fit", "sample_weight")
        if not math.isfinite(point.value):
            message = f"{plan.loss.name} is infinite at the start; look for an infinite target or offset"
            raise InvalidArgument(message, "target")
        if plan.reduction.finish and not any(plan.reduction.penalties.values()):
            loss.skip_last_step(point)
            return loss.at(output, loss.is_elementwise)
        return point

    def _first_gradient(self) -> np.ndarray:
        """Any feature that is not finite shows in it, so sound ones need no pass of their own."""
        if np.isfinite(gradient := self.design.transposed_times(self.point.slopes)).all():
            return gradient
        self.design.tidy(self.loss.counted(self.design.rows))
        if np.isfinite(gradient := self.design.transposed_times(self.point.slopes)).all():
            return gradient
        raise InvalidArgument("the gradient at the start is not finite; scale the data down", "features")

    def _is_level(self) -> bool:
        """Whether adding one number to all of a row's outputs changes nothing, as behind a softmax."""
        slopes = self.point.slopes
        rounding = 1e-12 * np.abs(slopes).max()
        if slopes.shape[1] == 1 or self.loss.is_elementwise or np.abs(slopes.sum(1)).max() > rounding:
            return False
        shifted = self.loss.try_at(self.point.output + 1)
        return shifted is not None and bool(np.abs(shifted.slopes - slopes).max() <= rounding)
