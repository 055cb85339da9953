"""Losses of whole sequences."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from .inputs import Axes, Input, Real
from .options import class_index
from .registry import Rule, Terms, Traits, loss

Length = Input("a whole number from 0", torch.ones_like, lambda x: (x >= 0) & (x == x.floor()))
# Padding may hold any number, so the loss's own rules test the labels.
Transcript = replace(Real, domain="a class's index, or padding", ceiling=None, axes=Axes.LIST)


class _Lattice:
    """Steps against states, which are the labels with a blank around each.

    torch's kernel sums the paths up to each cell. The paths onward are the same sums with time and labels
    reversed, which is quicker than its own backward pass, and gives a masked class no NaN.
    """

    def __init__(self, log: Tensor, labels: Tensor, steps: Tensor, lengths: Tensor) -> None:
        """`log` has a column for the blank, and then one for each of a sequence's labels."""
        columns = torch.arange(1, labels.shape[1] + 1, device=labels.device)
        is_repeat = (labels == labels.roll(1, 1)) & (columns > 1)
        self.labels = torch.where(is_repeat, 0, columns).cummax(1).values  # a repeat must still look like one
        self.log, self.steps, self.lengths = log, steps, lengths
        self.value, self.reaching = self._paths(log, self.labels)

    def emitted(self) -> Tensor:
        """For each step, the share of the paths that emit each column."""
        log, (count, steps, width) = self.log, self.reaching.shape
        back = _backwards(self.steps, steps)
        rewind = (back.clamp(min=0) + steps * torch.arange(count, device=log.device)[:, None]).flatten()

        def rewound(cells: Tensor) -> Tensor:
            return cells.flatten(0, 1).index_select(0, rewind).view(cells.shape)

        mirror = _backwards(2 * self.lengths + 1, width)[:, None]
        reversed_labels = self.labels.gather(1, _backwards(self.lengths, self.labels.shape[1]).clamp(min=0))
        onward = rewound(self._paths(rewound(log), reversed_labels)[1])

        through = onward.gather(2, mirror.clamp(min=0).expand_as(onward)).add_(self.reaching)
        through[..., 0::2] -= log[..., :1]
        through[..., 1::2] -= log[..., 1 : 1 + width // 2]
        shares = through.nan_to_num_(-math.inf).masked_fill_(mirror < 0, -math.inf).softmax(-1)
        return torch.cat([shares[..., 0::2].sum(-1, keepdim=True), shares[..., 1::2]], -1)

    def _paths(self, log: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        sizes = self.steps.tolist(), self.lengths.tolist()
        return torch.ops.aten._ctc_loss(log.transpose(0, 1), labels, *sizes, 0)


def _backwards(lengths: Tensor, size: int) -> Tensor:
    """For each length, the positions from its last to its first, and then negative numbers."""
    return lengths[:, None] - 1 - torch.arange(size, device=lengths.device)


def _lattices(shapes: Mapping[str, tuple[int, ...]]) -> int:
    return 7 * math.prod(shapes["logits"][:-1]) * (2 * math.prod(shapes["target"][-1:]) + 1)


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
    # Only the classes in a transcript enter its lattice, however many others there are.
    own = torch.nn.functional.pad(labels, (1, 0), value=blank)[:, None].expand(-1, steps, -1)
    q = logits.softmax(-1)
    log = logits.gather(2, own).sub_(top[..., None]).add_(q.amax(-1, keepdim=True).log())
    lattice = _Lattice(log, labels, in_use.sum(-1), (~padding).sum(-1))

    def backward(factor: Tensor) -> Tensor:
        """q, less the share of the paths that emit each class at each step."""
        factor, emitted = factor[:, None, None], lattice.emitted()
        gradient = q.mul_(factor).scatter_add_(2, own[..., : emitted.shape[2]], emitted.mul_(-factor))
        gradient[(~in_use).nonzero(as_tuple=True)] = 0
        return gradient

    return Terms(
        lattice.value.relu(),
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
            Rule("target", lattice.value < math.inf, _IMPOSSIBLE),
        ],
    )


_IMPOSSIBLE = (
    "has no possible alignment: within input_lengths it needs a step for each label "
    "and a blank between repeats, none of them masked"
)
