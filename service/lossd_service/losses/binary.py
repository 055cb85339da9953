"""Losses of a probability per element."""

from torch import Tensor

from .inputs import Axes, Fraction, NonNegative, Probability, Real
from .numerics import Given, Sigmoid, floored, or_zero
from .options import EPSILON
from .registry import Terms, loss


def sigmoid_log_loss(model: Sigmoid, yes: Tensor, no: Tensor, epsilon: Tensor | None = None) -> Terms:
    """−yes·log q − no·log(1 − q), where q is the sigmoid."""
    log_yes, live_yes = floored(model.logs[0], yes, epsilon)
    log_no, live_no = floored(model.logs[1], no, epsilon)
    return Terms(
        -(or_zero(yes * log_yes) + or_zero(no * log_no)),
        lambda: live_no * model.sides[0] - live_yes * model.sides[1],
        lambda: (live_yes + live_no) * model.sides[0] * model.sides[1],
    )


@loss(
    logits=Real,
    probabilities=Probability,
    target=Fraction,
    pos_weight=NonNegative.over(Axes.COLUMN).optional(),
    epsilon=EPSILON,
)
def binary_cross_entropy(
    logits: Tensor | None,
    probabilities: Tensor,
    target: Tensor,
    pos_weight: Tensor | None,
    epsilon: Tensor | None,
) -> Terms:
    """The log loss of yes-or-no outcomes.

    −(k t log q + (1 − t) log(1 − q)) per element, where k is `pos_weight`
    """
    yes, no = target if pos_weight is None else pos_weight * target, 1 - target
    if logits is not None:
        return sigmoid_log_loss(Sigmoid(logits), yes, no, epsilon)
    q, complement = Given(probabilities), Given(1 - probabilities)
    log_yes, live_yes = floored(q.log, yes, epsilon)
    log_no, live_no = floored((-probabilities).log1p(), no, epsilon)
    return Terms(
        -(or_zero(yes * log_yes) + or_zero(no * log_no)),
        lambda: q.gradient(live_yes) - complement.gradient(live_no),
        lambda: q.hessian(live_yes) + complement.hessian(live_no),
    )
