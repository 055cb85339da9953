"""How far to go along a step. The output moves in proportion, so no trial touches the features."""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from .objective import OutputLoss, Point


class Penalty(NamedTuple):
    """Each parameter's strengths."""

    l1: np.ndarray
    l2: np.ndarray

    def __call__(self, parameters: np.ndarray) -> float:
        return float(np.vdot(self.l1, np.abs(parameters)) + 0.5 * np.vdot(self.l2 * parameters, parameters))


class Trial(NamedTuple):
    length: float
    point: Point | None  # None outside the loss's domain
    value: float  # of J
    slope: float  # of J along the step, with L1's taken over the whole of it


class Line:
    def __init__(
        self,
        loss: OutputLoss,
        penalty: Penalty,
        parameters: np.ndarray,
        point: Point,
        step: np.ndarray,
        move: np.ndarray,
    ) -> None:
        """`move` is what the step adds to the output."""
        self._loss, self._penalty, self._parameters, self._step, self._move = (
            loss,
            penalty,
            parameters,
            step,
            move,
        )
        self._l1_slope = float(np.vdot(penalty.l1, np.abs(parameters + step) - np.abs(parameters)))
        self._output, self._bends = point.output, point.bends is not None
        self.start = self._trial(0.0, point)

    def backtrack(self, extends: bool) -> Trial | None:
        """The whole step, or as much of it as lowers J. If it `extends`, up to four while J falls steeply."""
        start, length = self.start, 1.0
        for _ in range(60 if start.slope < 0 else 0):
            trial = self._at(length)
            if self._improves(trial):
                while extends and 1 <= trial.length < 4 and trial.slope < 0.25 * start.slope:
                    if not (longer := self._at(2 * trial.length)).value < trial.value:
                        break
                    trial = longer
                return trial
            curve = (trial.value - start.value - length * start.slope) / length**2
            length = min(max(-start.slope / (2 * curve) if curve > 0 else 0, 0.1 * length), 0.5 * length)
        return None

    def lowest(self) -> Trial | None:
        """The minimum along the line, for a loss whose curvature is confined to a few narrow places."""
        low, high = self.start, self._at(1.0)
        while high.slope < 0 and high.length < 1000:
            low, high = high, self._at(4 * high.length)
        if low.slope < 0 < high.slope < math.inf:
            slopes = {low.length: low.slope, high.length: high.slope}

            def slope(length: float) -> float:
                nonlocal high
                if length in slopes:
                    return slopes[length]
                high = self._at(length)
                return high.slope if abs(high.slope) > 1e-3 * -self.start.slope else 0.0

            brentq(slope, *slopes, xtol=1e-300, rtol=1e-10, maxiter=60, disp=False)
        return high if self._improves(high) else self.backtrack(False)

    def _improves(self, trial: Trial) -> bool:
        """Enough of a fall; or, where rounding hides it, a slope that has flattened."""
        start = self.start
        if trial.value <= start.value + 1e-4 * trial.length * start.slope:
            return True
        return trial.value <= start.value + 1e-13 * abs(start.value) and trial.slope <= -0.9 * start.slope

    def _at(self, length: float) -> Trial:
        move = self._move if length == 1 else length * self._move
        return self._trial(length, self._loss.try_at(self._output + move, self._bends))

    def _trial(self, length: float, point: Point | None) -> Trial:
        if point is None:
            return Trial(length, None, math.inf, math.inf)
        parameters = self._parameters + length * self._step
        slope = np.vdot(point.slopes, self._move) + np.vdot(self._penalty.l2 * parameters, self._step)
        return Trial(length, point, point.value + self._penalty(parameters), float(slope) + self._l1_slope)
