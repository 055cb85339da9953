"""Losses of the residual p − t."""

import math

import torch
from torch import Tensor

from .inputs import Real
from .options import reduction
from .registry import Terms, Traits, loss


def squared_error(prediction: Tensor, target: Tensor) -> Terms:
    residual = prediction - target
    return Terms(residual * residual, lambda: 2 * residual, lambda: torch.full_like(residual, 2))


@loss(prediction=Real, target=Real)
def mse(prediction: Tensor, target: Tensor) -> Terms:
    """Mean squared error. With `sum`, the squared loss of linear regression.

    (p − t)² per element
    """
    return squared_error(prediction, target)


def _root(mean: float) -> tuple[float, float, float]:
    root = math.sqrt(mean)
    if root == 0:
        return 0.0, 0.0, 0.0
    slope = 0.5 / root if root < math.inf else math.nan
    return root, slope, -0.5 * slope / mean


@loss(Traits(finish=_root), prediction=Real, target=Real, reduction=reduction("mean", "mean"))
def rmse(prediction: Tensor, target: Tensor) -> Terms:
    """Root mean squared error.

    √(sum / count) of (p − t)² per element
    """
    return squared_error(prediction, target)


@loss(prediction=Real, target=Real)
def mae(prediction: Tensor, target: Tensor) -> Terms:
    """Mean absolute error.

    |p − t| per element
    """
    residual = prediction - target
    return Terms(residual.abs(), residual.sign, lambda: torch.zeros_like(residual))
