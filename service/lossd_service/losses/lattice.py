"""The alignments of CTC, in float64: in float32 a long sequence's logs leave its gradient no digits."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from .checkpoints import checkpoint

_CELLS = 1 << 18  # worked on between two checkpoints
_LONG = 1 << 20  # cells of a sequence that torch's kernel, which cannot be stopped, takes too long for,
_WIDE = 128  # if it has enough states to be worth a call of torch for each step
_CONFIDENT = 1e-4  # a loss so small is summed from the paths that fail


class Lattice:
    """Steps against states, which are the labels with a blank around each.

    `log` holds each step's log-probabilities, the blank's in column 0. `labels` are columns, padded with 0.
    The paths onward from a cell are summed as those up to it are, with time and labels reversed. That is
    quicker than torch's own backward pass, and gives a masked class no NaN.
    """

    def __init__(self, log: Tensor, labels: Tensor, steps: Tensor, lengths: Tensor) -> None:
        self._log, self._steps, self._lengths = log, steps, lengths
        self._labels = labels[:, : int(lengths.max()) + 1]
        self._states = _states(self._labels)
        self._start = pad(log.new_zeros(len(log), 1), (0, self._states.shape[1] - 1), value=-math.inf)
        self._reaching = self._paths(log, self._labels)

    def value(self, others: Tensor) -> Tensor:
        """−log of the chance of the labels. `others` is each step's chance of a class with no column."""
        rows, to_go = torch.arange(len(others), device=others.device), self._to_go()
        last = self._reaching[rows, (self._steps - 1).clamp(min=0)].where(
            self._steps[:, None] > 0, self._start
        )
        value = -last.where((to_go >= 0) & (to_go < 2), -math.inf).logsumexp(-1)
        if len(sure := (value < _CONFIDENT).nonzero()[:, 0]):
            unfinished = last.where(to_go >= 2, -math.inf)[sure].exp().sum(-1)
            value[sure] = -(-unfinished - self._strayed(sure, others)).log1p()
        return value

    def emitted(self) -> Tensor:
        """For each step, the share of the paths that emit each column."""
        log, mirror = self._log, self._to_go()[:, None]
        back = _backwards(self._steps, log.shape[1]).clamp(min=0)
        rewind = back + log.shape[1] * torch.arange(len(log), device=log.device)[:, None]

        def rewound(cells: Tensor, span: slice) -> Tensor:
            return cells.flatten(0, 1).index_select(0, rewind[:, span].flatten()).unflatten(0, (len(log), -1))

        order = _backwards(self._lengths, self._labels.shape[1]).clamp(min=0)
        onward = self._paths(rewound(log, slice(None)), self._labels.gather(1, order))
        emitted = torch.zeros_like(log)
        for span in self._spans():
            reaching = self._reaching[:, span]
            states = self._states[:, None].expand_as(reaching)
            through = rewound(onward, span).gather(2, mirror.clamp(min=0).expand_as(reaching))
            through.add_(reaching).sub_(log[:, span].gather(2, states))
            shares = through.nan_to_num_(-math.inf).masked_fill_(mirror < 0, -math.inf).softmax(-1)
            emitted[:, span].scatter_add_(2, states, shares)
        return emitted

    def _strayed(self, rows: Tensor, others: Tensor) -> Tensor:
        """The chance that some step emits neither its state's class nor that of one of the next two."""
        states = self._states[rows]
        allowed = pad(states, (0, 2)).unfold(1, 3, 1).mT
        barred = others.new_ones(len(rows), self._log.shape[2], states.shape[1]).scatter_(1, allowed, 0.0)
        exists, total = self._to_go()[rows, None] >= 0, others.new_zeros(len(rows))
        for span in self._spans():
            steps = torch.arange(span.start, span.stop, device=rows.device)
            before = self._reaching[rows[:, None], steps - 1].where(
                steps[:, None] > 0, self._start[rows, None]
            )
            leaving = before.exp() * (self._log[rows, span].exp() @ barred + others[rows, span])
            total += leaving.where(exists & (steps < self._steps[rows, None])[..., None], 0.0).sum((1, 2))
        return total

    def _paths(self, log: Tensor, labels: Tensor) -> Tensor:
        """For each cell, the log of the chance of the paths up to it. Past the lengths, anything."""
        checkpoint()
        steps, width = log.shape[1], self._states.shape[1]
        if steps * width < _LONG or width < _WIDE:
            sizes = self._steps.tolist(), self._lengths.tolist()
            return torch.ops.aten._ctc_loss(log.transpose(0, 1), labels, *sizes, 0)[1]
        states, cells = _states(labels), log.new_empty(len(log), steps, width)
        skip = torch.zeros_like(self._start).masked_fill_(states == pad(states, (2, 0))[:, :-2], -math.inf)
        last = pad(self._start, (2, 0), value=-math.inf)
        same, next_to, over = last[:, 2:], last[:, 1:-1], last[:, :-2]
        for span in self._spans():
            cells[:, span] = log[:, span].gather(2, states[:, None].expand_as(cells[:, span]))
            for step in cells[:, span].unbind(1):
                same.copy_(step.add_(same.logaddexp(next_to).logaddexp(over + skip)))
        return cells

    def _to_go(self) -> Tensor:
        """How many states follow each, and negative numbers past a sequence's last."""
        return _backwards(2 * self._lengths + 1, self._states.shape[1])

    def _spans(self) -> Iterator[slice]:
        steps, length = self._log.shape[1], max(1, _CELLS // self._states.numel())
        for start in range(0, steps, length):
            checkpoint()
            yield slice(start, min(start + length, steps))


def _states(labels: Tensor) -> Tensor:
    """Each state's column. The last label is padding."""
    return torch.stack([torch.zeros_like(labels), labels], -1).flatten(1)[:, :-1]


def _backwards(lengths: Tensor, size: int) -> Tensor:
    """For each length, the positions from its last to its first, and then negative numbers."""
    return lengths[:, None] - 1 - torch.arange(size, device=lengths.device)
