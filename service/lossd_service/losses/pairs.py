"""The scores of all pairs of two sets of rows, a strip at a time, so that they never exist at once."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .checkpoints import checkpoint
from .extremes import finite
from .numerics import Sigmoid, or_zero

_STRIP = 1 << 21  # scores at a time,
_FEWEST_ROWS = 64  # unless a strip would be too thin for a quick matrix product
_KEPT = 1 << 24  # scores that wait for a second pass; the others are worked out again


def _height(width: int) -> int:
    return max(_FEWEST_ROWS, _STRIP // max(width, 1))


class Scores:
    """`left @ right.T`. A pass yields strips of rivals: own and absent pairs are −∞ there."""

    def __init__(self, left: Tensor, right: Tensor, absent: Tensor) -> None:
        self._left, self._right, self._absent = left, right, absent
        self._kept: dict[int, Tensor] = {}
        self.own = (left * right[: len(left)]).sum(-1, keepdim=True)

    @staticmethod
    def most_held(count: int, width: int) -> int:
        """With the strips that a pass makes of its own."""
        return min(count * width, _KEPT) + 4 * width * min(count, _height(width))

    def __iter__(self) -> Iterator[tuple[slice, Tensor]]:
        count, width = len(self._left), len(self._right)
        for start in range(0, count, _height(width)):
            checkpoint()
            rows = slice(start, min(start + _height(width), count))
            strip = self._kept[start] if start in self._kept else self._strip(rows)
            if rows.stop * width <= _KEPT:
                self._kept[start] = strip
            yield rows, strip

    def _strip(self, rows: slice) -> Tensor:
        strip, absent = self._left[rows] @ self._right.T, self._absent
        strip.diagonal(rows.start).fill_(-math.inf)
        within = absent[(absent >= rows.start) & (absent < rows.stop)] - rows.start
        return strip.index_fill_(0, within, -math.inf).index_fill_(1, absent, -math.inf)


class Choice:
    """Each row's cross-entropy, as a logistic loss of its own score against all its rivals'."""

    def __init__(self, own: Tensor) -> None:
        self._own, self._top, self._total = (
            own,
            finite(torch.full_like(own, -math.inf)),
            torch.zeros_like(own),
        )

    def add(self, rows: slice, rivals: Tensor) -> None:
        top = self._top[rows].maximum(rivals.amax(-1, keepdim=True))
        earlier = self._total[rows] * (self._top[rows] - top).exp()
        self._top[rows], self._total[rows] = top, earlier + (rivals - top).exp_().sum(-1, keepdim=True)

    def odds(self) -> Sigmoid:
        return Sigmoid((self._own - self._top) - self._total.log())

    def shares(self, rows: slice, rivals: Tensor, amount: Tensor) -> Tensor:
        """These rivals' parts of an amount that each row spreads over all of its own, by their softmax."""
        return (rivals - self._top[rows]).exp_().mul_(or_zero(amount[rows] / self._total[rows]))
