"""Losses of a distribution over classes."""

import math

import torch
from torch import Tensor

from .inputs import ClassWeight, Distribution, Labels, Logits, SoftLabels, TargetDistribution
from .numerics import (
    Comparison,
    Given,
    Softmax,
    floored,
    indicator,
    one_hot,
    or_zero,
    pick,
)
from .options import EPSILON, number
from .registry import Terms, Traits, loss
from .series import atanh_excess


def weighted_log_loss(model: Softmax | Given, weights: Tensor, epsilon: Tensor | None = None) -> Terms:
    """−Σ weights·log q."""
    log, live = floored(model.log, weights, epsilon)
    return Terms(-or_zero(weights * log).sum(-1), lambda: model.gradient(live), lambda: model.hessian(live))


def label_log_loss(
    model: Softmax | Given, labels: Tensor, epsilon: Tensor | None = None, class_weight: Tensor | None = None
) -> Terms:
    """`weighted_log_loss` of one-hot weights, without making them."""
    if isinstance(model, Given):
        rows, label = model.q, Given(pick(model.q, labels))
        log = label.log
    else:
        rows, (log, miss) = model.logits, model.at(labels)
    weight = torch.ones_like(log) if class_weight is None else class_weight[labels][..., None]
    log, live = floored(log, weight, epsilon)

    def gradient() -> Tensor:
        if isinstance(model, Given):
            return torch.where(one_hot(labels, rows), label.gradient(live), 0.0)
        return torch.where(one_hot(labels, rows), -live * miss, model.exp * (live * model.inverse))

    def hessian() -> Tensor:
        if isinstance(model, Given):
            return torch.where(one_hot(labels, rows), label.hessian(live), 0.0)
        return model.hessian(live)

    value = -log if class_weight is None else -or_zero(weight * log)
    return Terms(value[..., 0], gradient, hessian)


@loss(logits=Logits, probabilities=Distribution)
def entropy(logits: Tensor | None, probabilities: Tensor) -> Terms:
    """Shannon's entropy, in nats.

    −Σ q log q per row
    """
    if logits is None:
        given = Given(probabilities)
        return Terms(-or_zero(given.q * given.log).sum(-1), lambda: -1 - given.log)
    # The log of the normaliser stays out of the gradient, in which it would cancel.
    model = Softmax(logits)
    mean = or_zero(model.exp * model.shifted).sum(-1, keepdim=True) * model.inverse
    return Terms((model.rest.log1p() - mean)[..., 0], lambda: or_zero(model.q * (mean - model.shifted)))


@loss(
    Traits(arrays=32), logits=Logits, probabilities=Distribution, target=TargetDistribution, epsilon=EPSILON
)
def kl_divergence(
    logits: Tensor | None, probabilities: Tensor, target: Tensor, epsilon: Tensor | None
) -> Terms:
    """The Kullback-Leibler divergence KL(t‖q), averaged over rows.

    Σ t log(t / q) per row, and 0 where sums that miss 1 would make that negative
    """
    pair = Comparison(logits, probabilities, target)
    log, live = floored(pair.log, target, epsilon)
    log_target, _ = floored(target.log(), target, epsilon)
    near = pair.near if epsilon is None else pair.near & (pair.q.minimum(target) >= epsilon)
    # Near its target a class's part is t − q and little more, and those differences cancel over the row.
    little = pair.difference.to(target.dtype) * pair.spread - 2 * target * atanh_excess(pair.spread)
    parts = torch.where(near, little, or_zero(target * (log_target - log))).double()
    value = (parts - pair.difference.where(near, 0.0)).sum(-1)
    # Only a floor may take it below 0, and not the rounding of probabilities that should sum to 1.
    value = value.relu() if epsilon is None else value.where((log != pair.log).any(-1), value.relu())
    return Terms(value.to(target.dtype), lambda: pair.gradient(live))


@loss(
    Traits(hessian=True),
    logits=Logits,
    probabilities=Distribution,
    target=(Labels, SoftLabels),
    class_weight=ClassWeight,
    label_smoothing=number(0.0, "The share of the target spread over all classes.", neutral=True, ge=0, le=1),
    epsilon=EPSILON,
    logit_scale=number(1.0, "Multiplies the logits first.", neutral=True, needs="logits", gt=0),
    softcap=number(None, "s: the scaled logits become s·tanh(z / s).", needs="logits", gt=0),
    z_loss=number(0.0, "Adds this times logsumexp(z)², after any cap.", neutral=True, needs="logits", ge=0),
)
def cross_entropy(
    logits: Tensor | None,
    probabilities: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    label_smoothing: Tensor | None,
    epsilon: Tensor | None,
    logit_scale: Tensor | None,
    softcap: Tensor | None,
    z_loss: Tensor | None,
) -> Terms:
    """Cross-entropy against labels, or against weights shaped like the model's output.

    −Σ t log q per row
    """

    def of(model: Softmax, rows: Tensor) -> Terms:
        terms = log_loss(model, rows)
        return terms if z_loss is None else _with_z_loss(terms, model, z_loss)

    def log_loss(model: Softmax | Given, rows: Tensor) -> Terms:
        labelled = not target.is_floating_point()
        if labelled and label_smoothing is None:
            return label_log_loss(model, target, epsilon, class_weight)
        weights = indicator(one_hot(target, rows), rows) if labelled else target
        if label_smoothing is not None:
            weights = weights * (1 - label_smoothing) + label_smoothing / rows.shape[-1]
        return weighted_log_loss(model, weights if class_weight is None else weights * class_weight, epsilon)

    if logits is None:
        return log_loss(Given(probabilities), probabilities)
    if softcap is None:
        value, gradient, hessian, *_ = plain = of(Softmax(logits, logit_scale), logits)
        if logit_scale is None:
            return plain
        slope, bend = logit_scale, logits.new_zeros(())
    else:
        capped, slope, bend = _capped(logits, logit_scale, softcap)
        value, gradient, hessian, *_ = of(Softmax(capped), logits)
    assert gradient and hessian
    return Terms(value, lambda: slope * gradient(), lambda: slope * (slope * hessian() + bend * gradient()))


def _with_z_loss(terms: Terms, model: Softmax, strength: Tensor) -> Terms:
    log, (value, gradient, hessian, *_) = model.log_normaliser(), terms
    assert gradient and hessian
    return Terms(
        value + (strength * log * log)[..., 0],
        lambda: gradient() + or_zero(2 * strength * log * model.q),
        lambda: hessian() + 2 * strength * (model.q * model.q + or_zero(log * model.q * model.complement())),
    )


def _capped(logits: Tensor, scale: Tensor | None, cap: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Scaled and capped logits, their derivative, and the second derivative over the first."""
    scale = logits.new_ones(()) if scale is None else scale
    inner = logits * (scale / cap)
    tanh, decay = inner.tanh(), (-2 * inner.abs()).exp()
    capped = torch.where(logits == -math.inf, logits, cap * tanh)  # a masked class stays masked
    return capped, 4 * scale * decay / (1 + decay).square(), -2 * scale / cap * tanh
