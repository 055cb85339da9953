"""Cross-entropies that turn down the examples that a model already gets right."""

from torch import Tensor

from .binary import sigmoid_log_loss
from .categorical import label_log_loss
from .extremes import power
from .inputs import ClassWeight, Fraction, Labels, Logits, Real
from .numerics import Sigmoid, Softmax, or_zero
from .options import number
from .registry import Terms, loss

GAMMA = number(2.0, "How strongly easy examples are turned down. 0 is cross-entropy.", ge=0, le=100)


@loss(
    logits=Real,
    target=Fraction,
    gamma=GAMMA,
    alpha=number(None, "The weight of positives. Negatives then get 1 − alpha.", ge=0, le=1),
)
def focal(logits: Tensor, target: Tensor, gamma: Tensor, alpha: Tensor | None) -> Terms:
    """The focal loss of yes-or-no outcomes, from RetinaNet.

    m^gamma times `binary_cross_entropy` per element, where m = t (1 − q) + (1 − t) q
    """
    model, no = Sigmoid(logits), 1 - target
    plain = sigmoid_log_loss(model, target, no)
    q, complement = model.sides
    miss = target * complement + no * q
    weight = power(miss, gamma)
    if alpha is not None:
        weight = weight * (alpha * target + (1 - alpha) * no)

    def rate() -> Tensor:
        """The derivative of log m, which stays within ±1 where that of m^gamma would overflow."""
        return or_zero((no - target) * q * complement / miss)

    def hessian() -> Tensor:
        own = rate()
        bend = or_zero(gamma * own * ((gamma - 1) * own + (complement - q)) * plain.value)
        return weight * (q * complement + 2 * gamma * own * plain.slope() + bend)

    return Terms(
        or_zero(weight * plain.value),
        lambda: weight * (plain.slope() + or_zero(gamma * rate() * plain.value)),
        hessian,
    )


@loss(logits=Logits, target=Labels, class_weight=ClassWeight, gamma=GAMMA)
def multiclass_focal(logits: Tensor, target: Tensor, class_weight: Tensor | None, gamma: Tensor) -> Terms:
    """The focal loss over classes. `class_weight` acts and counts as in `cross_entropy`.

    −(1 − q_t)^gamma log q_t per row
    """
    model = Softmax(logits)
    plain = label_log_loss(model, target, class_weight=class_weight)
    log, miss = model.at(target)
    weight = power(miss, gamma)
    return Terms(
        weight[..., 0] * plain.value,
        lambda: weight * (1 - gamma * or_zero(log.exp() * log / miss)) * plain.slope(),
    )
