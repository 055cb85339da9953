"""The R of J = L + R."""

import torch
from torch import Tensor

from .inputs import Real
from .options import reduction
from .registry import Terms, loss


@loss(coefficients=Real, reduction=reduction("sum"))
def l1_penalty(coefficients: Tensor) -> Terms:
    """The lasso's penalty, which makes weights sparse.

    |w| per element
    """
    return Terms(coefficients.abs(), coefficients.sign, lambda: torch.zeros_like(coefficients))


@loss(coefficients=Real, reduction=reduction("sum"))
def l2_penalty(coefficients: Tensor) -> Terms:
    """The ridge penalty, or weight decay.

    ½ w² per element
    """
    return Terms(
        0.5 * coefficients * coefficients, lambda: coefficients, lambda: torch.ones_like(coefficients)
    )
