"""Losses of the distances and angles between vectors."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from .extremes import Direction, finite
from .inputs import Axes, Finite, Vector
from .numerics import Sigmoid, indicator, or_zero, step
from .options import MARGIN, flag, temperature
from .registry import Terms, Traits, loss

Embedding = Finite.over(Axes.VECTOR)


@loss(prediction=Embedding, target=Embedding)
def cosine(prediction: Tensor, target: Tensor) -> Terms:
    """The cosine distance. A zero vector is at right angles to every other, and has gradient 0.

    1 − cos(p, t) per row
    """
    ours, theirs = Direction(prediction), Direction(target)
    unit = ours.unit()
    chord = unit - theirs.unit()  # half its square is 1 − cos, with nothing cancelling at small angles
    angled = ours.length.minimum(theirs.length) > 0
    return Terms(
        torch.where(angled[..., 0], 0.5 * (chord * chord).sum(-1), 1.0),
        lambda: _across(unit, chord) * torch.where(angled, finite(ours.inverse), 0.0),
    )


def _across(unit: Tensor, pull: Tensor) -> Tensor:
    """The part of a pull that turns a unit vector."""
    return pull - unit * (unit * pull).sum(-1, keepdim=True)


@loss(
    Traits(outputs=("anchor", "positive", "negative")),
    anchor=Vector,
    positive=Vector,
    negative=Vector,
    margin=MARGIN,
)
def triplet(anchor: Tensor, positive: Tensor, negative: Tensor, margin: Tensor) -> Terms:
    """Keeps an anchor nearer to its positive than to its negative.

    max(0, margin + ‖anchor − positive‖ − ‖anchor − negative‖) per row
    """
    near, far = Direction(anchor - positive), Direction(anchor - negative)
    gap = (margin + (near.length - far.length)).to(anchor.dtype)

    def gradient() -> tuple[Tensor, ...]:
        active = step(gap)
        pull, push = near.unit(active), far.unit(active)
        return pull - push, -pull, push

    return Terms(gap.relu()[..., 0], gradient)


def _pairs(shapes: Mapping[str, tuple[int, ...]]) -> int:
    return 2 * math.prod(shapes["left"][:-1]) ** 2


@loss(
    Traits(outputs=("left", "right"), coupled=True, compiled=False, scratch=_pairs),
    left=Embedding,
    right=Embedding,
    temperature=temperature(0.07, "Divides the cosines."),
    symmetric=flag("Averages both directions, as CLIP does."),
)
def info_nce(
    left: Tensor, right: Tensor, temperature: Tensor, symmetric: bool, counted: Tensor | None
) -> Terms:
    """Each left row must pick its own right row among all of the call's. A row of weight 0 is no candidate.

    −log softmax_j(cos(left_i, right_j) / temperature)_i per row i
    """
    # A bad row sits out too, so that it alone is reported.
    usable = left.abs().amax(-1).maximum(right.abs().amax(-1)) < math.inf
    usable = usable if counted is None else usable & counted
    absent = (~usable).nonzero()[:, 0]
    sides = [Direction(rows.index_fill(0, absent, 0.0)) for rows in (left, right)]
    one, other = (side.unit() for side in sides)
    scores = (one / temperature) @ other.T
    own = scores.diagonal().clone()[:, None]
    scores.fill_diagonal_(-math.inf).index_fill_(0, absent, -math.inf).index_fill_(1, absent, -math.inf)
    choices = [_Choice(scores.clone().T, own)] if symmetric else []
    choices.append(_Choice(scores, own))

    def backward(factor: Tensor) -> tuple[Tensor, ...]:
        factor = (or_zero(factor) * indicator(usable, one))[:, None] / (temperature * len(choices))
        slopes = choices[-1].slopes(factor)
        if symmetric:
            slopes += choices[0].slopes(factor).T
        pulls = slopes @ other, slopes.T @ one
        return tuple(
            _across(unit, pull) * finite(side.inverse)
            for pull, unit, side in zip(pulls, (one, other), sides, strict=True)
        )

    return Terms(torch.stack([choice.value for choice in choices]).mean(0), backward=backward)


class _Choice:
    """Each row's cross-entropy, as a logistic loss of its own score against all its rivals'.

    It works in place on the rivals' scores, which are the only large array.
    """

    def __init__(self, rivals: Tensor, own: Tensor) -> None:
        top = finite(rivals.amax(-1, keepdim=True))
        self.exp = rivals.sub_(top).exp_()
        self.total = self.exp.sum(-1, keepdim=True)
        self.odds = Sigmoid((own - top) - self.total.log())
        self.value = -self.odds.logs[0][:, 0]

    def slopes(self, factor: Tensor) -> Tensor:
        miss = self.odds.sides[1] * factor
        slopes = self.exp.mul_(or_zero(miss / self.total))
        slopes.diagonal().copy_(-miss[:, 0])
        return slopes
