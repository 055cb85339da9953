"""Scores of predicted probabilities that take no logarithm, and so stay bounded."""

import torch
from torch import Tensor

from .extremes import through_softmax
from .inputs import Axes, Distribution, Fraction, Labels, Logits, Probability, Real
from .numerics import Sigmoid, Softmax, indicator, long_sum, one_hot
from .options import number
from .registry import Rule, Terms, Traits, loss
from .regression import squared_error


@loss(probabilities=Probability, target=Fraction)
def brier(probabilities: Tensor, target: Tensor) -> Terms:
    """The Brier score: the squared error of probabilities.

    (q − t)² per element where the shapes agree. With labels, Σ_c (q_c − [c = t])² per row
    """
    return squared_error(probabilities, target)


@brier.form(probabilities=Distribution, target=Labels)
def _brier_of_classes(probabilities: Tensor, target: Tensor) -> Terms:
    residual = probabilities - indicator(one_hot(target, probabilities), probabilities)
    return Terms((residual * residual).sum(-1), lambda: 2 * residual)


@loss(
    Traits(linear=False),
    logits=Real.over(Axes.EXAMPLE),
    probabilities=Probability.over(Axes.EXAMPLE),
    target=Fraction.over(Axes.EXAMPLE),
    smooth=number(1.0, "s: added above and below, so that an empty mask has a score.", ge=0),
)
def dice(logits: Tensor | None, probabilities: Tensor, target: Tensor, smooth: Tensor) -> Terms:
    """The soft Dice loss of segmentation: of a mask and the sigmoid, or of labels and the softmax.

    1 − (2 Σ q t + s) / (Σ q + Σ t + s) per example, where s is `smooth`.
    With labels, the mean of that over the classes
    """
    q, complement = (probabilities, 1 - probabilities) if logits is None else Sigmoid(logits).sides
    no = 1 - target
    value, inside, outside = _dice(long_sum(q * no + complement * target), long_sum(q * target), smooth)

    def gradient() -> Tensor:
        slope = target * inside[..., None] + no * outside[..., None]
        return slope if logits is None else slope * q * complement

    return Terms(value, gradient, rules=[Rule("target", inside == inside, _EMPTY)])


@dice.form(
    logits=Logits.over(Axes.EXAMPLE_CLASSES),
    probabilities=Distribution.over(Axes.EXAMPLE_CLASSES),
    target=Labels,
)
def _dice_of_classes(logits: Tensor | None, probabilities: Tensor, target: Tensor, smooth: Tensor) -> Terms:
    if logits is None:
        q, complement = probabilities, 1 - probabilities
    else:
        model = Softmax(logits)
        q, complement = model.q, model.complement()
    hot, kept = one_hot(target, q), indicator(target >= 0, q)[..., None]

    def over_pixels(parts: Tensor) -> Tensor:
        return parts.sum(tuple(range(1, q.dim() - 1)), keepdim=True, dtype=torch.float64).to(q.dtype)

    missed, shared = torch.where(hot, complement, q) * kept, torch.where(hot, q, 0.0)
    value, inside, outside = _dice(over_pixels(missed), over_pixels(shared), smooth)
    share = 1 / q.new_ones(()).mul(q.shape[-1])

    def gradient() -> Tensor:
        slope = torch.where(hot, inside * share, outside * share) * kept
        return slope if logits is None else through_softmax(q, slope)

    value = value.flatten(1).sum(-1) * share
    return Terms(value, gradient, rules=[Rule("target", value == value, _EMPTY)])


_EMPTY = "has no Dice score, since a mask and its prediction are both empty and `smooth` is 0"


def _dice(missed: Tensor, shared: Tensor, smooth: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, and its derivative by a q whose target is 1 and by one whose target is 0."""
    agreed = 2 * shared + smooth
    total = agreed + missed
    value = missed / total
    return value, -(1 + value) / total, agreed / total / total
