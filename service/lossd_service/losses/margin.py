"""Losses of the margin y·p."""

import torch
from torch import Tensor

from .inputs import Distribution, Labels, Logits, Probability, Real, Scores, Sign
from .numerics import Sigmoid, first_largest, indicator, signs, step
from .options import MARGIN, flag
from .registry import Terms, Traits, loss

SQUARED = flag("Squares each max(0, ·).")


def shortfall(gap: Tensor, squared: bool) -> tuple[Tensor, Tensor]:
    """max(0, gap) or its square, and the derivative."""
    short = gap.relu()
    return (short * short, 2 * short) if squared else (short, step(gap))


@loss(
    Traits(no_gradient="it is flat wherever it is continuous; train with `hinge` or `logistic`"),
    prediction=Real,
    logits=Real,
    probabilities=Probability,
    target=Sign,
)
def zero_one(
    prediction: Tensor | None, logits: Tensor | None, probabilities: Tensor, target: Tensor
) -> Tensor:
    """The error rate: of signs where the shapes agree, and of the first largest class against labels.

    1 if wrong, else 0
    """
    scores = prediction if logits is None else logits
    return (step(probabilities - 0.5 if scores is None else scores) - target.relu()).abs()


@zero_one.form(prediction=Scores, logits=Logits, probabilities=Distribution, target=Labels)
def _wrong_class(
    prediction: Tensor | None, logits: Tensor | None, probabilities: Tensor, target: Tensor
) -> Tensor:
    scores = next(rows for rows in (prediction, logits, probabilities) if rows is not None)
    return indicator(first_largest(scores) != target, scores)


@loss(prediction=Real, target=Sign, margin=MARGIN, squared=SQUARED)
def hinge(prediction: Tensor, target: Tensor, margin: Tensor, squared: bool) -> Terms:
    """The loss of the support vector machine.

    max(0, margin − y p) per element
    """
    y = signs(target)
    gap = margin - y * prediction
    value, slope = shortfall(gap, squared)
    return Terms(value, lambda: -y * slope, lambda: 2 * step(gap) if squared else torch.zeros_like(gap))


@loss(
    Traits(hints={"probabilities": "`binary_cross_entropy` takes probabilities"}),
    logits=Real,
    target=Sign,
)
def logistic(logits: Tensor, target: Tensor) -> Terms:
    """The loss of logistic regression.

    log(1 + e^(−y z)) per element
    """
    y = signs(target)
    right = Sigmoid(y * logits)
    return Terms(-right.logs[0], lambda: -y * right.sides[1], lambda: right.sides[0] * right.sides[1])


@loss(prediction=Real, target=Sign)
def exponential(prediction: Tensor, target: Tensor) -> Terms:
    """The loss that AdaBoost minimises.

    e^(−y p) per element
    """
    y = signs(target)
    value = torch.exp(-y * prediction)
    return Terms(value, lambda: -y * value, lambda: value)
