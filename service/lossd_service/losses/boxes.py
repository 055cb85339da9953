"""Losses of bounding boxes, each given as x₁, y₁, x₂, y₂."""

from dataclasses import replace

import torch
from torch import Tensor

from .inputs import Axes, Finite
from .numerics import or_zero, step
from .registry import Rule, Terms, Traits, loss

Box = replace(
    Finite,
    axes=Axes.VECTOR,
    length=4,
    draw=lambda x: torch.cat([x[..., :2] - x[..., 2:].abs(), x[..., :2] + 1.5 * x[..., 2:].abs()], -1),
)
_EXAMPLE = {"prediction": [[0, 0, 2, 2], [1, 1, 2, 3]], "target": [[1, 1, 3, 3], [3, 0, 4, 2]]}
_INSIDE_OUT = "is inside out: a box is x1, y1, x2, y2, with x1 ≤ x2 and y1 ≤ y2"


class _Spans:
    """Two boxes along one axis. Lengths are shares of their hull's, so that no area can overflow."""

    def __init__(self, prediction: Tensor, target: Tensor, axis: int) -> None:
        p1, p2, t1, t2 = (box[..., at].double() for box in (prediction, target) for at in (axis, axis + 2))
        self.ordered, self.juts = (p1 <= p2, t1 <= t2), (t1 - p1, p2 - t2)
        hull = p2.maximum(t2) - p1.minimum(t1)
        self.unit = (1 / hull).where(hull > 0, 0.0)
        self.ours, self.theirs = (p2 - p1) * self.unit, (t2 - t1) * self.unit
        self.shared = (p2.minimum(t2) - p1.maximum(t1)).relu() * self.unit
        # What only one box covers comes from the ends, since near a fit the lengths would cancel.
        self.only_ours = self.ours.minimum((self.juts[0].relu() + self.juts[1].relu()) * self.unit)
        self.only_theirs = self.theirs.minimum(((-self.juts[0]).relu() + (-self.juts[1]).relu()) * self.unit)


@loss(Traits(linear=False, example=_EXAMPLE), prediction=Box, target=Box)
def giou(prediction: Tensor, target: Tensor) -> Terms:
    """The generalised intersection over union of boxes x1, y1, x2, y2. Boxes of no area have an IoU of 0.

    1 − IoU + (hull − union) / hull per row, where the hull is the smallest box around both
    """
    x, y = _Spans(prediction, target, 0), _Spans(prediction, target, 1)
    shared = x.shared * y.shared
    apart = x.only_ours * y.ours + x.only_theirs * y.theirs + x.shared * (y.only_ours + y.only_theirs)
    union = shared + apart
    inverse, missed = (1 / union).where(union > 0, 0.0), (apart / union).where(union > 0, 1.0)
    value = missed + torch.where(x.unit.minimum(y.unit) > 0, (1 - union).relu(), 0.0)

    def outward(along: _Spans, across: _Spans, end: int) -> Tensor:
        """The derivative by moving one side out. Where it lies on the target's, the mean of both ways."""
        outer = 0.5 + 0.5 * along.juts[end].sign()
        more_shared = across.shared * step(along.shared) * (1 - outer)
        by_union = (shared * inverse * inverse - 1) * (across.ours - more_shared)
        return or_zero((by_union - more_shared * inverse + union * outer) * along.unit).to(prediction.dtype)

    def gradient() -> Tensor:
        return torch.stack([-outward(x, y, 0), -outward(y, x, 0), outward(x, y, 1), outward(y, x, 1)], -1)

    rules = [
        Rule(name, x.ordered[at] & y.ordered[at], _INSIDE_OUT)
        for at, name in enumerate(("prediction", "target"))
    ]
    return Terms(value.to(prediction.dtype), gradient, rules=rules)
