"""What stands in for a Hessian that would stall or derail a booster."""

import numpy as np


def per_row(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    return values[:, None] if values.ndim < like.ndim else values


def log_link_curvature(
    target: np.ndarray, log: np.ndarray, gradient: np.ndarray, hessian: np.ndarray
) -> np.ndarray:
    """Far from its target, Newton's step along an exponential leaps or crawls. This makes it log(t / p)."""
    way = np.abs(np.log(target, out=log.copy(), where=target > 0) - log)
    return np.where((way > 1.5) | (hessian <= 0), np.abs(gradient) / np.maximum(way, 1), hessian)


def secant_curvature(terms: np.ndarray, gradient: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The curvature whose Newton step goes to where a term's tangent reaches 0: 1 / |p − t| for `mae`.

    Rows that are nearly there would pin their leaves, so distances have a floor.
    """
    slope = np.abs(gradient)
    steepest = slope.max(1) if terms.ndim < slope.ndim else slope
    sloped = steepest > 0
    distance = np.abs(terms) / np.where(sloped, steepest, 1)
    floor = np.median(distance[sloped]) / 4 if sloped.any() else 1.0
    secant = slope / per_row(np.maximum(distance, floor or 1.0), slope)
    # A row with nothing to gain holds its leaf lightly.
    return np.where(secant > 0, secant, weight * (0.1 * secant.sum() / weight.sum() if secant.any() else 1.0))
