"""Newton's method with a line search, which stops only at a minimum."""

import logging
import math
import time

import numpy as np

from lossd.errors import InvalidArgument

from .hessian import Hessian
from .lasso import proximal_step, subgradient
from .objective import root_mean_square
from .problem import Problem
from .search import Line

log = logging.getLogger("lossd.fit")

_LOG_EVERY = 5.0  # seconds
_PATIENCE = (
    6  # steps that stay long, although the gradient is gone, before the minimum counts as infinitely far
)


class Newton:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._request, self._design, self._loss = (
            problem,
            problem.request,
            problem.design,
            problem.loss,
        )
        self._penalty, self._hessian = problem.penalty, Hessian(problem)
        self._has_l1, self._is_penalised = self._penalty.l1.any(), any(map(np.any, self._penalty))
        self.parameters, self.point, self.iterations = problem.start, problem.point, 0
        if self._hessian.needs_bends and self.point.bends is None:
            self.point = self._loss.at(self.point.output, True)
        self._width = 0.0  # above 0 once the loss has proved too flat for its curvature to guide a step

    def minimise(self) -> None:
        request, design, first_pull, gradient = (
            self._request,
            self._design,
            self._problem.pull,
            self._problem.gradient,
        )
        errors: list[float] = []
        long_steps: list[float] = []
        logged = time.monotonic()
        while True:
            gradient += self._penalty.l2 * self.parameters
            smallest = subgradient(self.parameters, gradient, self._penalty.l1) if self._has_l1 else gradient
            steepness, pull = float((np.abs(smallest).max(1) / design.scale).max()), self.point.pull
            errors.append(error := steepness / min(max(100 * pull, 1e-6 * first_pull), first_pull))
            if len(errors) > 3 and error > max(0.5 * errors[-2], request.tolerance):
                self._hessian.use_more_rows()

            reach = (
                abs(self.point.value) / pull if pull else 0
            ) or 1.0  # an output's distance from a loss of 0
            step, move, is_convex = self._direction(gradient, reach, error, errors[0])
            if pull < 1e-3 * first_pull and self._falls_for_ever(step, move):
                raise self._failure(self._unbounded())
            length = float((np.abs(step).max(1) * design.peak).max())
            has_moved = self._advance(step, move, extends=min(error, 0.1 * pull / first_pull) > 1e-3)
            if length <= self._negligible(reach) and (error <= request.tolerance or not has_moved):
                if is_convex:
                    return
                raise self._failure("it stands at a saddle or a maximum; start from other `coefficients`")

            long_steps = [*long_steps, length] if steepness <= 1e-6 * pull else []
            patience = _PATIENCE * (8 if self._is_penalised else 1)
            if len(long_steps) > patience and length > 0.5 * long_steps[-1 - patience]:
                raise self._failure(self._unbounded())
            if not (has_moved or self._hessian.use_more_rows()):
                raise self._failure(
                    "no step lowers the loss, which may have a kink; use a smooth loss, or add `l2`"
                )
            if self.iterations >= request.max_iterations:
                advice = (
                    f"its gradient is still {error:.2g}; raise `max_iterations` or `tolerance`, or add `l2`"
                )
                raise self._failure(self._unbounded() if long_steps[1:] else advice, "max_iterations")
            if time.monotonic() - logged > _LOG_EVERY:
                logged, progress = time.monotonic(), (self.iterations, self.point.value, error)
                log.info("fitting %s: step %d, loss %.8g, gradient %.2g", request.plan.loss.name, *progress)
            gradient = design.transposed_times(self.point.slopes)

    def _direction(
        self, gradient: np.ndarray, reach: float, error: float, first_error: float
    ) -> tuple[np.ndarray, np.ndarray, bool]:
        """The Newton step, what it adds to the output, and whether J curves upwards all round."""
        tolerance, level = self._request.tolerance, self._problem.level
        accuracy = min(0.3, max(math.sqrt(error / (first_error or 1)), 0.3 * tolerance / (error or 1)))
        for _ in range(20):
            curvature = self._hessian.at(self.point, reach, self._width)
            if self._has_l1:
                effort = (1e-4, 50 + gradient.size) if self._hessian.is_matrix else (accuracy, 4)
                start, slopes, l1 = (it.ravel() for it in (self.parameters, gradient, self._penalty.l1))
                step = proximal_step(curvature, start, slopes, l1, *effort).reshape(gradient.shape)
            else:
                step = curvature.solve(-gradient.ravel(), accuracy).reshape(gradient.shape)
            step[level] -= step[level].mean(1, keepdims=True)
            move = self._design.times(step)
            is_guided = curvature.unsolved < 0.5 and root_mean_square(move) <= 100 * reach
            if is_guided or error <= tolerance or self._width >= reach:
                break
            if not self._hessian.use_more_rows():
                self._width = 4 * self._width or reach
        return step, move, curvature.is_convex

    def _advance(self, step: np.ndarray, move: np.ndarray, extends: bool) -> bool:
        """False if no part of the step lowers J."""
        self.iterations += 1
        line = Line(self._loss, self._penalty, self.parameters, self.point, step, move)
        trial = (
            line.lowest()
            if self._width and not self._has_l1
            else line.backtrack(extends and not self._has_l1)
        )
        if trial is None or trial.point is None:
            return False
        self.parameters, self.point = self.parameters + trial.length * step, trial.point
        if self._width:
            self._width = max(trial.length * root_mean_square(move), self._width / 2)
        return True

    def _negligible(self, reach: float) -> float:
        """The length of a step, in units of the output, that no longer matters."""
        effects = np.abs(self.parameters).max(1) * self._design.peak
        return min(100 * self._request.tolerance, 1e-3) * max(effects[:-1].max(), reach) + 1e-13 * effects[-1]

    def _falls_for_ever(self, step: np.ndarray, move: np.ndarray) -> bool:
        """Whether J is lower, and not rising, far along the step or far out from the origin."""
        output, value = self.point.output, self.point.value
        if self._is_penalised:  # only the intercept can go that far
            rays = 100 * step[-1], 1e6 * self.parameters[-1]
        else:
            rays = 100 * move, 1e6 * (output - self._problem.offset)
        for ray in rays:
            far = self._loss.try_at(output + ray)
            if far and far.value < value - 1e-3 * abs(value):
                farther = self._loss.try_at(output + 2 * ray)
                if farther and farther.value <= far.value + 1e-9 * (value - far.value):
                    return True
        return False

    def _unbounded(self) -> str:
        if self._is_penalised:
            return "no penalty holds the intercept, which grows for ever; drop any class that has no rows"
        return "the loss falls for ever as coefficients grow, as with separable classes; add the penalty `l2`"

    def _failure(self, why: str, field: str = "l2") -> InvalidArgument:
        name = self._request.plan.loss.name
        return InvalidArgument(
            f"the fit of {name} does not converge after {self.iterations} steps: {why}", field
        )
