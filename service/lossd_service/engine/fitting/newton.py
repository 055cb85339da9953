"""Newton's method with a line search, which stops only at a minimum."""

import logging
import math
import time

import numpy as np

from lossd.errors import InvalidArgument

from .design import Design
from .hessian import Hessian
from .lasso import proximal_step, subgradient
from .objective import OutputLoss, Point
from .request import FitRequest

log = logging.getLogger("lossd.fit")

_LOG_EVERY = 5.0  # seconds
_PATIENCE = 6  # steps that stay long, although the gradient is gone, before the minimum counts as infinitely far


class Newton:
    def __init__(self, request: FitRequest, design: Design, loss: OutputLoss, start: np.ndarray, point: Point, gradient: np.ndarray, is_level: bool, unit: float) -> None:
        """`unit` is the size of the loss's slopes, summed, at a model that knows nothing.

        Where the loss `is_level`, adding one number to all of a row's outputs changes nothing.
        """
        self._request, self._design, self._loss, self._unit = request, design, loss, unit
        self.parameters, self.point, self._gradient, self.iterations = start, point, gradient, 0
        is_coefficient = np.ones_like(start)
        is_coefficient[-1] = 0
        self._l1, self._l2 = (is_coefficient * request.plan.reduction.penalties.get(it, 0.0) for it in ("l1", "l2"))
        self._has_l1, self._has_l2 = self._l1.any(), self._l2.any()
        self._level = np.append(np.full(design.width, not self._has_l1), True) & is_level
        fixed = np.append((design.scale[:-1] == math.inf) & ~start[:-1].any(1), not request.fit_intercept)
        self._hessian = Hessian(design, loss, self._l2, np.broadcast_to(fixed[:, None], start.shape), self._level & ~fixed)
        self._width = 0.0  # above 0 once the loss has proved too flat here for its curvature to guide a step

    def penalty(self, parameters: np.ndarray) -> float:
        return float(np.vdot(self._l1, np.abs(parameters)) + 0.5 * np.vdot(self._l2 * parameters, parameters))

    def minimise(self) -> None:
        request, logged = self._request, time.monotonic()
        history: list[float] = []
        long_steps: list[float] = []
        if self._hessian.needs_bends and self.point.bends is None:
            self.point = self._loss.at(self.point.output, True)
        while True:
            gradient = self._gradient + self._l2 * self.parameters
            smallest = subgradient(self.parameters, gradient, self._l1) if self._has_l1 else gradient
            history.append(error := float((np.abs(smallest).max(1) / self._design.scale).max()) / self._unit)
            if len(history) > 3 and error > max(0.5 * history[-2], request.tolerance):
                self._hessian.use_more_rows()
            step, move, is_convex = self._direction(gradient, error, history[0])
            length = float((np.abs(step).max(1) * self._design.peak).max())
            is_negligible = length <= self._negligible()
            has_moved = self._search(step, move, gradient, extends=error > 1e-3)
            self.iterations += 1
            if is_negligible and (error <= request.tolerance or not has_moved):
                if is_convex:
                    return
                raise self._failure("it stands at a saddle or a maximum; start from other `coefficients`")

            long_steps = [*long_steps, length] if error <= max(request.tolerance, 1e-6) else []
            patience = _PATIENCE * (8 if self._has_l1 or self._has_l2 else 1)
            if len(long_steps) > patience and length > 0.5 * long_steps[-1 - patience]:
                raise self._failure(self._unbounded())
            if not (has_moved or self._hessian.use_more_rows()):
                raise self._failure("no step lowers the loss, which may have a kink; use a smooth loss, or add `l2`")
            if self.iterations >= request.max_iterations:
                advice = f"its gradient is still {error:.2g}; raise `max_iterations` or `tolerance`, or add `l2`"
                raise self._failure(self._unbounded() if long_steps[1:] else advice, "max_iterations")
            if time.monotonic() - logged > _LOG_EVERY:
                logged = time.monotonic()
                log.info("fitting %s: step %d, loss %.8g, gradient %.2g", request.plan.loss.name, self.iterations, self.point.value, error)
            self._gradient = self._design.transposed_times(self.point.slopes)

    def _reach(self) -> float:
        """How far the outputs would have to move, at their present slopes, for the loss to be gone."""
        reach = abs(self.point.value) / (np.abs(self.point.slopes).sum() or math.inf)
        return float(reach) or 1.0

    def _negligible(self) -> float:
        """The length of a step, in units of the output, that no longer matters."""
        effects = np.abs(self.parameters).max(1) * self._design.peak
        return min(100 * self._request.tolerance, 1e-3) * max(effects[:-1].max(), self._typical) + 1e-13 * effects[-1]

    def _direction(self, gradient: np.ndarray, error: float, first_error: float) -> tuple[np.ndarray, np.ndarray, bool]:
        """The Newton step, what it adds to the output, and whether J curves upwards all round."""
        tolerance = self._request.tolerance
        reach = self._typical = self._reach()
        accuracy = min(0.3, max(math.sqrt(error / (first_error or 1)), 0.3 * tolerance / (error or 1)))
        size = reach if self._loss.is_elementwise else max(reach, _root_mean_square(self.point.output))
        for widening in range(8):
            curvature = self._hessian.at(self.point, size, self._width)
            if not self._has_l1:
                step = curvature.solve(-gradient.ravel(), accuracy)
            else:
                effort = (1e-4, 50 + gradient.size) if self._hessian.is_matrix else (accuracy, 4)
                step = proximal_step(curvature, self.parameters.ravel(), gradient.ravel(), self._l1.ravel(), *effort)
            step = step.reshape(gradient.shape)
            step[self._level] -= step[self._level].mean(1, keepdims=True)
            move = self._design.times(step)
            if error <= tolerance or (curvature.unsolved < 0.5 and _root_mean_square(move) <= 100 * reach):
                break
            if not self._hessian.use_more_rows():
                self._width = max(4 * self._width, reach * (not widening))
        return step, move, curvature.is_convex

    def _search(self, step: np.ndarray, move: np.ndarray, gradient: np.ndarray, extends: bool) -> bool:
        """Moves along the step, as far as lowers J. False if no length does."""
        start, bends = self.parameters, self._hessian.needs_bends
        value = self.point.value + self.penalty(start)
        slope = float(np.vdot(gradient, step) + np.vdot(self._l1, np.abs(start + step) - np.abs(start)))
        length, best, best_value = 1.0, None, value
        for _ in range(60 if slope < 0 else 0):
            parameters = start + length * step
            point = self._loss.try_at(self.point.output + (move if length == 1 else length * move), bends)
            reached = point.value + self.penalty(parameters) if point else math.inf
            if point and reached <= best_value + 1e-13 * abs(value):  # or else rounding hides the last gains
                onward = slope + np.vdot(point.slopes, move) - np.vdot(self.point.slopes, move)
                onward += length * np.vdot(self._l2 * step, step)
                if reached <= value + 1e-4 * length * slope or onward <= -0.9 * slope:
                    best, best_value = (length, parameters, point), reached
                    if not (extends and 1 <= length < 4 and onward < 0.25 * slope) or self._has_l1:
                        break
                    length *= 2
                    continue
            if best:
                break
            curve = (reached - value - length * slope) / length**2
            length = min(max(-slope / (2 * curve) if curve > 0 else 0, 0.1 * length), 0.5 * length)
        if best:
            length, self.parameters, self.point = best
            self._width = length * _root_mean_square(move) if self._width else 0.0
        return best is not None

    def _unbounded(self) -> str:
        if self._has_l1 or self._has_l2:
            return "the intercept grows without bound, as when a class has no rows; drop that class, or raise the penalty"
        return "the loss only falls as the coefficients grow, as with separable classes; add a penalty, `l2` or `l1`"

    def _failure(self, why: str, field: str = "l2") -> InvalidArgument:
        name = self._request.plan.loss.name
        return InvalidArgument(f"the fit of {name} does not converge after {self.iterations} steps: {why}", field)


def _root_mean_square(array: np.ndarray) -> float:
    return math.sqrt(np.vdot(array, array) / array.size)
