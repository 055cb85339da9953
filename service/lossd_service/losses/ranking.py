"""Losses of which of two scores should be the higher."""

import torch
from torch import Tensor

from .inputs import Real, Sign
from .numerics import Sigmoid, signs, step
from .options import number
from .registry import Terms, Traits, loss


@loss(
    Traits(outputs=("left", "right")),
    left=Real,
    right=Real,
    target=Sign,
    margin=number(0.0, "The lead to be kept."),
)
def margin_ranking(left: Tensor, right: Tensor, target: Tensor, margin: Tensor) -> Terms:
    """The hinge of a pair. The target is 1 where `left` should be the higher.

    max(0, margin − y (left − right)) per element
    """
    y = signs(target)
    gap = margin - y * (left - right)

    def gradient() -> tuple[Tensor, Tensor]:
        slope = y * step(gap)
        return -slope, slope

    return Terms(gap.relu(), gradient, lambda: (torch.zeros_like(gap),) * 2)


@loss(
    Traits(outputs=("chosen", "rejected")),
    chosen=Real,
    rejected=Real,
    reference_chosen=Real,
    reference_rejected=Real,
    beta=number(0.1, "How closely the policy is held to the reference.", gt=0),
)
def dpo(
    chosen: Tensor, rejected: Tensor, reference_chosen: Tensor, reference_rejected: Tensor, beta: Tensor
) -> Terms:
    """Direct preference optimisation, from the log-probabilities of whole answers.

    −log σ(beta ((chosen − reference_chosen) − (rejected − reference_rejected))) per element
    """
    right = Sigmoid(beta * ((chosen - reference_chosen) - (rejected - reference_rejected)))

    def gradient() -> tuple[Tensor, Tensor]:
        slope = beta * right.sides[1]
        return -slope, slope

    return Terms(-right.logs[0], gradient, lambda: (beta * beta * right.sides[0] * right.sides[1],) * 2)
