"""More building blocks that stay exact where the plain formula overflows or cancels."""

import math

import torch
from torch import Tensor

from .numerics import or_zero


def finite(x: Tensor) -> Tensor:
    """Infinities as the largest numbers, for a part that another infinity outgrows."""
    largest = torch.finfo(x.dtype).max
    return x.clamp(-largest, largest)


def log_ratio(top: Tensor, bottom: Tensor, difference: Tensor) -> Tensor:
    """log(top / bottom), given top − bottom. The roots keep the ratio from overflowing."""
    one, other = top.sqrt(), bottom.sqrt()
    return 2 * difference.sign() * (difference.abs() / (one + other) / one.minimum(other)).log1p()


def power(base: Tensor, exponent: Tensor) -> Tensor:
    """With 0⁰ = 1, and several times quicker than `pow`."""
    return or_zero(exponent * base.log()).exp()


def times_exp(factor: Tensor, exponent: Tensor) -> Tensor:
    """factor·e^exponent, which may fit the type although e^exponent does not."""
    root = (0.5 * exponent).exp()
    return or_zero(factor * root * root)


def through_softmax(q: Tensor, slope: Tensor) -> Tensor:
    """A gradient with respect to q, as one with respect to its logits."""
    for _ in range(2):  # the second round restores what rounding took from a confident class
        slope = slope - (q * slope).sum(-1, keepdim=True)
    return q * slope


def _zoom(size: Tensor) -> Tensor:
    """A power of two that brings an extreme size to where its square fits, and rounds nothing."""
    bits = math.frexp(torch.finfo(size.dtype).max)[1]
    limit, shift = 2.0 ** (bits * 5 // 16), 2.0 ** (bits * 45 // 64)
    return torch.ones_like(size).masked_fill(size > limit, 1 / shift).masked_fill(size < 1 / limit, shift)


class Direction:
    """The length and the unit vector of each row, from `origin`. A zero row's unit and inverse length are 0.

    The length is float64, since two long ones may differ by little, or one by little from a margin.
    """

    def __init__(self, rows: Tensor, origin: Tensor | None = None) -> None:
        self._dtype, wide = rows.dtype, rows.double() if origin is None else rows.double() - origin.double()
        if rows.dtype is torch.float64:
            zoom = _zoom(wide.abs().amax(-1, keepdim=True))
            self._rows = wide * zoom
        else:  # any square fits a float64
            zoom, self._rows = wide.new_ones(()), wide
        zoomed = self._rows.square().sum(-1, keepdim=True).sqrt()
        self.length, self._inverse = zoomed / zoom, (1 / zoomed).nan_to_num(math.nan, 0.0)
        self.inverse = finite((self._inverse * zoom).to(rows.dtype))

    def unit(self, times: Tensor | None = None) -> Tensor:
        if times is None:
            return (self._rows * self._inverse).to(self._dtype)
        return torch.where(times == 0, 0.0, (self._rows * (self._inverse * times)).to(self._dtype))

    def chord(self, other: "Direction") -> Tensor:
        """The difference of the unit vectors, taken before they are rounded."""
        # The clamp keeps a compiler from fusing one product into the difference, so equal rows give 0.
        ours, theirs = ((it._rows * it._inverse).clamp(max=1) for it in (self, other))
        return (ours - theirs).to(self._dtype)
