"""Losses of the distances and angles between vectors."""

import math

import torch
from torch import Tensor

from .extremes import Direction
from .inputs import Axes, Finite, Vector
from .numerics import indicator, or_zero, step
from .options import MARGIN, flag, temperature
from .pairs import Choice, Scores
from .registry import Shapes, Terms, Traits, loss

Embedding = Finite.over(Axes.VECTOR)


@loss(prediction=Embedding, target=Embedding)
def cosine(prediction: Tensor, target: Tensor) -> Terms:
    """The cosine distance. A zero vector is at right angles to every other, and has gradient 0.

    1 − cos(p, t) per row
    """
    ours, theirs = Direction(prediction), Direction(target)
    chord = ours.chord(theirs)  # half its square is 1 − cos, with nothing cancelling at small angles
    angled = ours.length.minimum(theirs.length) > 0
    return Terms(
        torch.where(angled[..., 0], 0.5 * (chord * chord).sum(-1), 1.0),
        lambda: _across(ours.unit(), chord) * torch.where(angled, ours.inverse, 0.0),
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
    near, far = Direction(anchor, positive), Direction(anchor, negative)
    gap = (margin + (near.length - far.length)).to(anchor.dtype)

    def gradient() -> tuple[Tensor, ...]:
        active = step(gap)
        pull, push = near.unit(active), far.unit(active)
        return pull - push, -pull, push

    return Terms(gap.relu()[..., 0], gradient)


def _scores_made(shapes: Shapes) -> int:
    return 2 * math.prod(shapes["left"][:-1]) ** 2


def _scores_held(shapes: Shapes) -> int:
    return Scores.most_held(math.prod(shapes["left"][:-1]))


@loss(
    Traits(outputs=("left", "right"), coupled=True, compiled=False, scratch=_scores_held, work=_scores_made),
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
    scores = Scores(one / temperature, other, absent)
    by_row, by_column = Choice(scores.own), Choice(scores.own)
    for rows, strip in scores:
        by_row.add(rows, strip)
        if symmetric:
            by_column.add(slice(None), strip.T)
    choices = [by_row, by_column][: 1 + symmetric]

    def backward(factor: Tensor) -> tuple[Tensor, ...]:
        factor = (or_zero(factor) * indicator(usable, one))[:, None] / (temperature * len(choices))
        misses = [choice.odds().sides[1] * factor for choice in choices]
        pulls = -sum(misses) * other, -sum(misses) * one
        for rows, strip in scores:
            slopes = by_row.shares(rows, strip, misses[0])
            if symmetric:
                slopes += by_column.shares(slice(None), strip.T, misses[1]).T
            pulls[0][rows].addmm_(slopes, other)
            pulls[1].addmm_(slopes.T, one[rows])
        return tuple(
            _across(unit, pull) * side.inverse
            for pull, unit, side in zip(pulls, (one, other), sides, strict=True)
        )

    return Terms(-torch.cat([choice.odds().logs[0] for choice in choices], 1).mean(1), backward=backward)
