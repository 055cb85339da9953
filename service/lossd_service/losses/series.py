"""Power series for the neighbourhood of a perfect fit, where a formula's parts cancel."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

NEAR = 0.25  # they serve up to this log(p / t), or half as much (p − t) / (p + t)


def _polynomial(x: Tensor, coefficients: Sequence[Tensor | float]) -> Tensor:
    total = coefficients[-1] * x
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]


def _length(x: Tensor) -> int:
    """The powers of NEAR that the type can tell from 0, where the n-th comes divided by (n + 2)!."""
    return 12 if x.dtype is torch.float64 else 6


def exp_excess(x: Tensor, order: Tensor | float = 0.0) -> Tensor:
    """Σ_{n≥2} (1 + b + … + b^(n−2)) xⁿ / n!, where b is `order`. At 0 that is e^x − 1 − x."""
    sums: list[Tensor | float] = [1.0]
    while len(sums) < _length(x):
        sums.append(1 + order * sums[-1])
    return _polynomial(x, [it / math.factorial(n) for n, it in enumerate(sums, 2)]) * x * x


def atanh_excess(s: Tensor) -> Tensor:
    """atanh s − s."""
    square = s * s
    return _polynomial(square, [1 / (2 * k + 3) for k in range(_length(s) * 2 // 3)]) * square * s


def split_entropy(s: Tensor) -> Tensor:
    """(1 + s) log(1 + s) + (1 − s) log(1 − s)."""
    square = s * s
    return _polynomial(square, [1 / ((k + 1) * (2 * k + 1)) for k in range(_length(s) * 2 // 3)]) * square


def erf_near_zero(x: Tensor) -> Tensor:
    scale = 2 / math.sqrt(math.pi)
    coefficients = [scale * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(_length(x) * 3 // 4)]
    return _polynomial(x * x, coefficients) * x
