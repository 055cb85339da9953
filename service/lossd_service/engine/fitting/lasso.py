"""The Newton step under an L1 penalty: the minimum of a quadratic plus Σ strength·|x|, with exact zeros."""

import numpy as np

from .curvature import Curvature

_LEAST_ENTERING = 16


def subgradient(point: np.ndarray, gradient: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """The smallest one."""
    return np.where(
        point == 0, gradient - gradient.clip(-strengths, strengths), gradient + strengths * np.sign(point)
    )


def proximal_step(
    curvature: Curvature,
    start: np.ndarray,
    gradient: np.ndarray,
    strengths: np.ndarray,
    accuracy: float,
    rounds: int,
) -> np.ndarray:
    """Each round fixes the signs, which leaves a quadratic, and stops at 0 whatever would change sign."""
    point, gradient, is_penalised = start.copy(), gradient.copy(), strengths > 0
    unit, goal = np.sqrt(np.where(curvature.diagonal > 0, curvature.diagonal, 1)), None
    for _ in range(rounds):
        pull = -subgradient(point, gradient, strengths)
        urge = np.abs(pull) / unit
        goal = accuracy * urge.max() if goal is None else goal
        if urge.max() <= goal:
            break
        signs, free = np.sign(np.where(point == 0, pull, point)), (point != 0) | ~is_penalised
        waiting = np.flatnonzero(~free & (urge > 0))
        free[waiting[np.argsort(-urge[waiting])[: max(_LEAST_ENTERING, free.sum())]]] = True
        step = curvature.solve(pull, accuracy, free)
        if (backwards := is_penalised & (point == 0) & (step * signs < 0)).any():
            step = curvature.solve(pull, accuracy, free & ~backwards)

        leaving = is_penalised & (step * signs < 0)
        reach = np.where(leaving, -point / np.where(leaving, step, 1), np.inf)  # the length at which it is 0
        length, first = 1.0, reach[reach > 0].min(initial=1)
        while True:
            move = np.where(reach <= length, -point, length * step)
            bend = curvature.times(move)
            if (gain := move @ (pull - 0.5 * bend)) > 0 or length < 1e-14 * first:
                break
            length = max(length / 4, first) if length > first else length / 4
        if gain <= 0:
            break
        point += move
        gradient += bend
    return point - start
