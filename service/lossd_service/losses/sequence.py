"""Losses of whole sequences."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from .inputs import Axes, Input, Real
from .numerics import or_zero
from .options import class_index
from .registry import Rule, Terms, Traits, loss

Length = Input("a whole number from 0", torch.ones_like, lambda x: (x >= 0) & (x == x.floor()))
# Padding may hold any number, so the loss's own rules test the labels.
Transcript = replace(Real, domain="a class's index, or padding", ceiling=None, axes=Axes.LIST)


def _lattices(shapes: Mapping[str, tuple[int, ...]]) -> int:
    return 2 * math.prod(shapes["logits"][:-1]) * (2 * math.prod(shapes["target"][-1:]) + 1)


_EXAMPLE = {
    "logits": [
        [[0.1, 2.0, 0.3], [1.5, 0.2, 0.1], [0.3, 0.1, 2.2]],
        [[0.2, 0.4, 1.8], [2.0, 0.1, 0.3], [0, 0, 0]],
    ],
    "target": [[1, 2], [2, 0]],
    "input_lengths": [3, 2],
    "target_lengths": [2, 1],
}


@loss(
    Traits(linear=False, compiled=False, scratch=_lattices, example=_EXAMPLE),
    logits=Real.over(Axes.SEQUENCE),
    target=Transcript,
    input_lengths=Length,
    target_lengths=Length,
    blank=class_index(0, "The class that stands for no label."),
)
def ctc(logits: Tensor, target: Tensor, input_lengths: Tensor, target_lengths: Tensor, blank: int) -> Terms:
    """Connectionist temporal classification, for transcripts that come with no alignment.

    −log Σ over alignments of Π q per sequence, not divided by its length
    """
    _, steps, classes = logits.shape
    padding = torch.arange(target.shape[1], device=target.device) >= target_lengths[:, None]
    is_class = (target >= 0) & (target < classes) & (target == target.floor())
    in_use = torch.arange(steps, device=logits.device) < input_lengths[:, None]
    top = logits.amax(-1)

    # Bad and ignored rows get here too, and torch's kernel trusts every index.
    labels = torch.where(is_class & ~padding, target, blank).long()
    labels = torch.nn.functional.pad(labels, (0, 1), value=blank)  # it refuses an empty tensor
    lengths = in_use.sum(-1).tolist(), (~padding).sum(-1).tolist()
    with torch.enable_grad():
        log = logits.log_softmax(-1).requires_grad_()
        value = torch.ctc_loss(log.transpose(0, 1), labels, *lengths, blank, reduction=0)

    def backward(factor: Tensor) -> Tensor:
        # torch returns the gradient by the logits here, but with NaN for a masked class.
        return or_zero(torch.autograd.grad(value, log, factor)[0])

    return Terms(
        value.detach().relu(),
        backward=backward,
        rules=[
            Rule("input_lengths", input_lengths <= steps, f"but logits has {steps} steps"),
            Rule(
                "target_lengths",
                target_lengths <= target.shape[1],
                f"but target has {target.shape[1]} columns",
            ),
            Rule(
                "target",
                is_class | (padding & (target == target)),
                f"but there are {classes} classes (0 to {classes - 1})",
            ),
            Rule("target", (target != blank) | padding, "which is the blank; only padding may be"),
            Rule("logits", (top > -math.inf) | ~in_use, "masks every class: all its values are -Infinity"),
            Rule("logits", (top < math.inf) | ~in_use, "holds Infinity, so ctc has no defined result"),
            Rule("target", value.detach() < math.inf, _IMPOSSIBLE),
        ],
    )


_IMPOSSIBLE = (
    "has no possible alignment: within input_lengths it needs a step for each label "
    "and a blank between repeats, none of them masked"
)
