"""Deviances and log-likelihoods of the distributions behind generalised linear models."""

import math

import torch
from torch import Tensor

from .extremes import log_ratio
from .inputs import Finite, NonNegative, Positive, Real
from .numerics import or_zero
from .options import number
from .registry import Rule, Terms, Traits, loss


def _mean_and_gap(prediction: Tensor, log_prediction: Tensor | None, target: Tensor) -> tuple[Tensor, Tensor]:
    """p and log(t / p)."""
    if log_prediction is None:
        return prediction, log_ratio(target, prediction, target - prediction)
    return log_prediction.exp(), target.log() - log_prediction


def _near_target(half: Tensor, gap: Tensor, size: Tensor | float, order: Tensor | float) -> Tensor:
    """Mends half a deviance where its parts cancel, by its series in the gap v = log(t / p).

    With b = `order` = 2 − power and `size` = p^b, that is p^b Σ_{n≥2} (1 + b + … + b^(n−2)) vⁿ / n!.
    """
    sums: list[Tensor | float] = [1.0]
    for _ in range(11 if gap.dtype is torch.float64 else 5):
        sums.append(1 + order * sums[-1])
    series = torch.zeros_like(gap)
    for n, factor in reversed(list(enumerate(sums, 2))):
        series = (series + factor / math.factorial(n)) * gap
    reach = 0.25 / order.abs().clamp(min=1) if isinstance(order, Tensor) else 0.25
    return torch.where(gap.abs() < reach, series * gap * size, half)


@loss(prediction=Positive, log_prediction=Real, target=NonNegative)
def poisson(prediction: Tensor, log_prediction: Tensor | None, target: Tensor) -> Terms:
    """The Poisson deviance, for counts.

    2 (t log(t / p) − t + p) per element
    """
    mean, gap = _mean_and_gap(prediction, log_prediction, target)
    residual = mean - target
    # An infinite p outgrows its log.
    product = or_zero(target * gap).clamp(min=-torch.finfo(gap.dtype).max)
    value = 2 * _near_target(product + residual, gap, mean, 1.0)
    if log_prediction is None:
        return Terms(value, lambda: 2 * (residual / mean), lambda: 2 * (target / mean / mean))
    return Terms(value, lambda: 2 * residual, lambda: 2 * mean)


@loss(prediction=Positive, log_prediction=Real, target=Positive)
def gamma(prediction: Tensor, log_prediction: Tensor | None, target: Tensor) -> Terms:
    """The gamma deviance, for positive amounts whose errors grow with them.

    2 (log(p / t) + t / p − 1) per element
    """
    if log_prediction is None:
        gap = log_ratio(target, prediction, target - prediction)
        excess = (target - prediction) / prediction
    else:
        gap = target.log() - log_prediction
        excess = gap.expm1()
    value = 2 * _near_target(excess - gap.clamp(max=1e4), gap, 1.0, 0.0)
    if log_prediction is None:
        return Terms(
            value, lambda: -2 * excess / prediction, lambda: (2 + 4 * excess) / prediction / prediction
        )
    return Terms(value, lambda: -2 * excess, lambda: 2 * gap.exp())


_Amount = Finite.drawn_as(Positive)


@loss(
    prediction=_Amount,
    log_prediction=Real,
    target=_Amount,
    power=number(
        1.5,
        "0 is `mse`, 1 `poisson`, 2 `gamma`, 3 the inverse Gaussian. Between 1 and 2, targets may be 0.",
        gap=(0, 1),
        ge=-100,
        le=100,
    ),
)
def tweedie(prediction: Tensor, log_prediction: Tensor | None, target: Tensor, power: Tensor) -> Terms:
    """The Tweedie deviance, whose variance grows as a power of the mean: insurance claims, rainfall.

    2 (max(0, t)^b / (a b) − t p^a / a + p^b / b) per element, where a = 1 − power and b = 2 − power
    """
    a, b, normal = 1 - power, 2 - power, power == 0
    mean, gap = _mean_and_gap(prediction, log_prediction, target.relu())
    residual = mean - target
    weight = torch.where(
        normal, mean, or_zero(a * (mean.log() if log_prediction is None else log_prediction)).exp()
    )

    # With E(c) = (e^(c·gap) − 1) / c, half the deviance is p^a (t E(a) + p − t) / b, and also
    # p^a (p E(b) + p − t) / a. One or the other is sound at every power, 1 and 2 included.
    low = power < 1.5
    order, other = torch.where(low, a, b), torch.where(low, b, a)
    order = torch.where(order == 0, -1e-20, order)
    spread = or_zero(torch.where(low, target, mean) * (order * gap).expm1() * (1 / order))
    half = _near_target((spread + residual) * (1 / other), gap, mean, b)
    value = torch.where(normal, residual * residual, 2 * _weighted(weight, half))

    rules = [
        Rule("target", (target >= 0) | (power < 1), "but must be at least 0 unless power is 0 or less"),
        Rule("target", (target > 0) | (power < 2), "but must be above 0 where power is 2 or more"),
    ]
    if log_prediction is None:
        return Terms(
            value,
            lambda: 2 * torch.where(normal, residual, _weighted(weight, residual / mean)),
            lambda: 2 * torch.where(normal, 1.0, _weighted(weight, (a + power * (target / mean)) / mean)),
            [*rules, Rule("prediction", (mean > 0) | normal, "but must be above 0 unless power is 0")],
        )
    return Terms(
        value,
        lambda: 2 * _weighted(weight, residual),
        lambda: 2 * _weighted(weight, b * mean - a * target),
        [*rules, Rule("log_prediction", mean < math.inf, "but its exponential overflows")],
    )


def _weighted(weight: Tensor, part: Tensor) -> Tensor:
    """Where t is 0 and p vanishes, p^a may be infinite, but p vanishes faster."""
    return torch.where(part == 0, part, weight * part)


@loss(Traits(outputs=("prediction", "variance")), prediction=Real, variance=Positive, target=Real)
def gaussian_nll(prediction: Tensor, variance: Tensor, target: Tensor) -> Terms:
    """The negative log-likelihood of a normal distribution whose mean and variance are both predicted.

    ½ (log(2π variance) + (p − t)² / variance) per element
    """
    residual = prediction - target
    slope = residual / variance
    surprise = slope * residual
    return Terms(
        0.5 * (variance.log() + math.log(2 * math.pi) + surprise),
        lambda: (slope, 0.5 * (1 - surprise) / variance),
        lambda: (1 / variance, (surprise - 0.5) / variance / variance),
    )
