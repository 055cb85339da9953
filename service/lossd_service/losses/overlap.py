"""Scores of predicted probabilities that take no logarithm, and so stay bounded."""

from collections.abc import Callable

import torch
from torch import Tensor

from .extremes import through_softmax
from .inputs import Axes, Distribution, Fraction, Labels, Logits, Probability, Real, TargetDistribution
from .numerics import Sigmoid, Softmax, indicator, long_sum, one_hot
from .options import ELEMENTWISE, IGNORE_INDEX, number
from .registry import Rule, Terms, Traits, loss
from .regression import squared_error


@loss(probabilities=Fraction, target=Fraction, elementwise=ELEMENTWISE)
def brier(probabilities: Tensor, target: Tensor) -> Terms:
    """The Brier score: the squared error of probabilities.

    (q − t)² per element. With labels, or one-hot rows along `axis`, the sum of that per row
    """
    return squared_error(probabilities, target)


def _as_rows(target: Tensor, q: Tensor) -> Tensor:
    return target if target.is_floating_point() else indicator(one_hot(target, q), q)


@brier.form(probabilities=TargetDistribution, target=(Labels, TargetDistribution))
def _brier_of_classes(probabilities: Tensor, target: Tensor) -> Terms:
    residual = probabilities - _as_rows(target, probabilities)
    return Terms((residual * residual).sum(-1), lambda: 2 * residual)


@loss(
    Traits(linear=False),
    logits=Real.over(Axes.EXAMPLE),
    probabilities=Probability.over(Axes.EXAMPLE),
    target=Fraction.over(Axes.EXAMPLE).ignorable(),
    smooth=number(1.0, "s: added above and below, so that an empty mask has a score.", ge=0),
    ignore_index=IGNORE_INDEX,
)
def dice(
    logits: Tensor | None, probabilities: Tensor, target: Tensor, smooth: Tensor, kept: Tensor | None
) -> Terms:
    """The soft Dice loss of segmentation: of a mask and the sigmoid, or of classes and the softmax.

    1 − (2 Σ q t + s) / (Σ q + Σ t + s) per example, where s is `smooth`.
    With labels, or one-hot rows along `axis`, the mean of that over the classes
    """
    q, complement = (probabilities, 1 - probabilities) if logits is None else Sigmoid(logits).sides
    value, by_q = _dice(q, complement, target, kept, smooth, lambda parts: long_sum(parts)[..., None])
    return Terms(
        value[..., 0],
        lambda: by_q() if logits is None else by_q() * q * complement,
        rules=[Rule("target", (value == value)[..., 0], _EMPTY)],
    )


@dice.form(
    logits=Logits.over(Axes.EXAMPLE_CLASSES),
    probabilities=Distribution.over(Axes.EXAMPLE_CLASSES),
    target=(Labels, TargetDistribution.over(Axes.EXAMPLE_CLASSES)),
)
def _dice_of_classes(
    logits: Tensor | None, probabilities: Tensor, target: Tensor, smooth: Tensor, kept: Tensor | None
) -> Terms:
    if logits is None:
        q, complement = probabilities, 1 - probabilities
    else:
        model = Softmax(logits)
        q, complement = model.q, model.complement()

    def over_pixels(parts: Tensor) -> Tensor:
        return parts.sum(tuple(range(1, q.dim() - 1)), keepdim=True, dtype=torch.float64).to(q.dtype)

    kept = None if kept is None else kept[..., None]
    value, by_q = _dice(q, complement, _as_rows(target, q), kept, smooth, over_pixels)
    share = 1 / q.new_ones(()).mul(q.shape[-1])
    value = value.flatten(1).sum(-1) * share
    return Terms(
        value,
        lambda: by_q() * share if logits is None else through_softmax(q, by_q() * share),
        rules=[Rule("target", value == value, _EMPTY)],
    )


_EMPTY = "has no Dice score, since a mask and its prediction are both empty and `smooth` is 0"


def _dice(
    q: Tensor,
    complement: Tensor,
    target: Tensor,
    kept: Tensor | None,
    smooth: Tensor,
    over_pixels: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Callable[[], Tensor]]:
    """The loss, and its derivative by q. The target is 0 wherever a pixel is not kept."""
    no = 1 - target if kept is None else (1 - target) * indicator(kept, q)
    missed, agreed = over_pixels(q * no + complement * target), 2 * over_pixels(q * target) + smooth
    total = agreed + missed
    value = missed / total
    return value, lambda: no * (agreed / total / total) - target * ((1 + value) / total)
