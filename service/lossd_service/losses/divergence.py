"""Divergences between two distributions, beside `kl_divergence`."""

from torch import Tensor

from .extremes import finite, through_softmax
from .inputs import Distribution, Logits, TargetDistribution
from .numerics import Softmax, categorical, or_zero
from .options import temperature
from .registry import Terms, loss


@loss(logits=Logits, probabilities=Distribution, target=TargetDistribution)
def js_divergence(logits: Tensor | None, probabilities: Tensor, target: Tensor) -> Terms:
    """The Jensen-Shannon divergence, which is symmetric and at most log 2.

    ½ KL(q‖m) + ½ KL(t‖m) per row, where m = ½ (q + t)
    """
    q = categorical(logits, probabilities).q
    both = q + target
    ours, theirs = (2 * q / both).where(both > 0, 2.0), or_zero(2 * target / both)
    log = ours.log()
    # The two (ratio − 1) add up to 0, but take the ratios' rounding with them.
    excess = (ours * finite(log) - (ours - 1)) + (theirs * finite(theirs.log()) - (theirs - 1))
    value = 0.25 * (both * excess).sum(-1).relu()
    if logits is None:
        return Terms(value, lambda: 0.5 * log)
    return Terms(value, lambda: through_softmax(q, 0.5 * log.where(q > 0, 0.0)))


@loss(logits=Logits, teacher_logits=Logits, temperature=temperature(1.0, "T: divides both sets of logits."))
def distillation(logits: Tensor, teacher_logits: Tensor, temperature: Tensor) -> Terms:
    """Teaches a student a teacher's softened distribution.

    T² KL(softmax(teacher_logits / T) ‖ softmax(z / T)) per row
    """
    # Shifting first keeps large logits from being rounded by the division.
    student, teacher = (
        Softmax((rows - finite(rows.amax(-1, keepdim=True))) * (1 / temperature))
        for rows in (logits, teacher_logits)
    )
    # The sum of the logs' differences, with the normalisers taken out of it.
    lead = or_zero(teacher.exp * (_shifted(teacher) - _shifted(student))).sum(-1, keepdim=True)
    value = lead * teacher.inverse + (student.rest.log1p() - teacher.rest.log1p())

    def gradient() -> Tensor:
        """Of student.q − teacher.q, in a form that keeps the difference of two confident rows."""
        gap = (student.exp - teacher.exp) + (student.exp * teacher.rest - teacher.exp * student.rest)
        return gap * (temperature * student.inverse * teacher.inverse)

    return Terms(temperature * temperature * value.relu()[..., 0], gradient)


def _shifted(model: Softmax) -> Tensor:
    return or_zero(model.logits - model.top)
