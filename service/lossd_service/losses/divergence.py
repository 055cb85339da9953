"""Divergences between two distributions, beside `kl_divergence`."""

import torch
from torch import Tensor

from .extremes import finite, through_softmax
from .inputs import Distribution, Logits, TargetDistribution
from .numerics import Comparison, Softmax, or_zero
from .options import temperature
from .registry import Terms, loss
from .series import NEAR, exp_excess, split_entropy


@loss(logits=Logits, probabilities=Distribution, target=TargetDistribution)
def js_divergence(logits: Tensor | None, probabilities: Tensor, target: Tensor) -> Terms:
    """The Jensen-Shannon divergence, which is symmetric and at most log 2.

    ½ KL(q‖m) + ½ KL(t‖m) per row, where m = ½ (q + t)
    """
    pair = Comparison(logits, probabilities, target)
    q, both = pair.q, pair.q + target
    ours, theirs = (2 * q / both).where(both > 0, 2.0), or_zero(1 - pair.spread)  # q / m and t / m
    spread, near, log = pair.spread, pair.near, ours.log()
    parts = torch.where(near, split_entropy(spread), ours * finite(log) + theirs * finite(theirs.log()))
    log = torch.where(near, log + (spread - (ours - 1)), log)  # what the rounding of 1 + spread lost
    value = 0.25 * (both * parts).sum(-1)
    if logits is None:
        return Terms(value, lambda: 0.5 * log)
    return Terms(value, lambda: through_softmax(q, 0.5 * log.where(q > 0, 0.0)))


@loss(logits=Logits, teacher_logits=Logits, temperature=temperature(1.0, "T: divides both sets of logits."))
def distillation(logits: Tensor, teacher_logits: Tensor, temperature: Tensor) -> Terms:
    """Teaches a student a teacher's softened distribution.

    T² KL(softmax(teacher_logits / T) ‖ softmax(z / T)) per row, where T is `temperature`
    """
    cooled = 1 / temperature
    student, teacher = Softmax(logits, cooled), Softmax(teacher_logits, cooled)
    ours, theirs = (or_zero(it.logits.double() - it.top.double()) for it in (student, teacher))
    lead = or_zero((ours - theirs).to(logits.dtype)) * cooled
    value, difference = _relative_entropy(teacher, student, lead)
    return Terms(temperature * temperature * value, lambda: temperature * difference)


def _relative_entropy(teacher: Softmax, student: Softmax, lead: Tensor) -> tuple[Tensor, Tensor]:
    """KL(t‖q) and q − t, given the log of `student.exp / teacher.exp`.

    Where q is near t, all is taken from that log, since the rounded exponentials have lost their difference.
    """
    gain = torch.where(lead.abs() < NEAR, teacher.exp * (lead + exp_excess(lead)), student.exp - teacher.exp)
    growth = gain.sum(-1, keepdim=True) * teacher.inverse  # of the normaliser
    apart = student.rest.log1p() - teacher.rest.log1p()
    log = lead - torch.where(growth.abs() < NEAR, growth.log1p(), apart)  # of q / t
    near, excess = log.abs() < NEAR, teacher.q * exp_excess(log)
    difference = torch.where(near, teacher.q * log + excess, student.q - teacher.q)
    # With q − t added, each class's part is at least 0, and none cancels another.
    return torch.where(near, excess, difference - or_zero(teacher.q * log)).sum(-1), difference
