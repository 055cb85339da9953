"""Building blocks that stay exact at the extremes."""

import math
from functools import cached_property

import torch
from torch import Tensor


def or_zero(x: Tensor) -> Tensor:
    """Reads 0·∞, 0/0 and ∞−∞ as 0. The engine reports a NaN among the inputs by itself."""
    return x.nan_to_num(0.0, math.inf, -math.inf)


def step(x: Tensor) -> Tensor:
    """The derivative of max(0, x)."""
    return x.sign().relu()


def signs(target: Tensor) -> Tensor:
    """Sign targets as 1 and −1."""
    return 2 * target.relu() - 1


def one_hot(labels: Tensor, rows: Tensor) -> Tensor:
    """A mask of each row's label. Indices as wide as the rows' numbers share their vector lanes."""
    index = torch.int64 if rows.dtype == torch.float64 else torch.int32
    positions = torch.arange(rows.shape[-1], dtype=index, device=rows.device)
    if rows.dim() > 2 and rows.stride(-2) == 1:  # laid out like the rows, or all that follows is transposed
        return (positions[:, None] == labels.to(index)[..., None, :]).mT
    return positions == labels.to(index)[..., None]


def indicator(mask: Tensor, like: Tensor) -> Tensor:
    return torch.where(mask, like.new_ones(()), like.new_zeros(()))


def pick(rows: Tensor, labels: Tensor) -> Tensor:
    """Each row's entry at its label, keeping the class axis."""
    return rows.gather(-1, labels[..., None])


def first_largest(rows: Tensor) -> Tensor:
    """Each row's argmax. Inductor vectorises a minimum over positions, which it does not do for argmax."""
    index = torch.int64 if rows.dtype == torch.float64 else torch.int32
    positions = torch.arange(rows.shape[-1], dtype=index, device=rows.device)
    return torch.where(rows == rows.amax(-1, keepdim=True), positions, torch.iinfo(torch.int32).max).amin(-1)


def long_sum(rows: Tensor) -> Tensor:
    """A sum over rows that may hold millions of numbers."""
    return rows.sum(-1, dtype=torch.float64).to(rows.dtype)


class Softmax:
    """The distribution of a row of logits.

    Everything is built on `rest`, the normaliser less 1. Adding the 1 first would round away
    the loss and the gradient of a confident row.
    """

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        self.top = logits.amax(-1, keepdim=True)
        self.exp = or_zero(logits - self.top).exp()
        ties = self.exp.floor()
        rest = (self.exp - ties).sum(-1, keepdim=True) + (ties.sum(-1, keepdim=True) - 1)
        # One infinite logit takes all the mass. How two would share it is undefined.
        self.rest = torch.where((self.top == math.inf) & (rest > 0), math.nan, rest)
        self.inverse = 1 / (1 + self.rest)

    @cached_property
    def q(self) -> Tensor:
        return self.exp * self.inverse

    @cached_property
    def log(self) -> Tensor:
        return or_zero(self.logits - self.top) - self.rest.log1p()

    def complement(self) -> Tensor:
        """1 − q."""
        return (self.rest + (1 - self.exp)) * self.inverse

    def at(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """log q and 1 − q of each row's label, keeping the class axis."""
        shifted = or_zero(pick(self.logits, labels) - self.top)
        return shifted - self.rest.log1p(), (self.rest + (1 - shifted.exp())) * self.inverse

    def gradient(self, weights: Tensor) -> Tensor:
        """Of −Σ weights·log q."""
        total = weights.sum(-1, keepdim=True)
        return ((total * self.exp - weights) - weights * self.rest) * self.inverse

    def hessian(self, weights: Tensor) -> Tensor:
        return weights.sum(-1, keepdim=True) * self.q * self.complement()


class Given:
    """Probabilities used as they came, with the interface of `Softmax`."""

    def __init__(self, probabilities: Tensor) -> None:
        self.q = probabilities.abs()  # -0.0 would turn an infinite derivative's sign

    @cached_property
    def log(self) -> Tensor:
        return self.q.log()

    def gradient(self, weights: Tensor) -> Tensor:
        return or_zero(-weights / self.q)

    def hessian(self, weights: Tensor) -> Tensor:
        return or_zero(weights / self.q / self.q)


def categorical(logits: Tensor | None, probabilities: Tensor) -> Softmax | Given:
    return Given(probabilities) if logits is None else Softmax(logits)


def floored(log: Tensor, weights: Tensor, epsilon: Tensor | None) -> tuple[Tensor, Tensor]:
    """A log-probability under a floor, and the weights through which derivatives still pass."""
    if epsilon is None:
        return log, weights
    floor = epsilon.log()
    return log.maximum(floor), torch.where(log < floor, 0.0, weights)


class Sigmoid:
    """q, 1 − q and their logs, each exact in its own tail, from one exponential."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        self.exp = (-logits.abs()).exp()

    @cached_property
    def logs(self) -> tuple[Tensor, Tensor]:
        """log q and log(1 − q)."""
        tail = self.exp.log1p()
        return -(tail + (-self.logits).relu()), -(tail + self.logits.relu())

    @cached_property
    def sides(self) -> tuple[Tensor, Tensor]:
        """q and 1 − q."""
        inverse, sign = 1 / (1 + self.exp), self.logits.sign()
        return self.exp.maximum(sign) * inverse, self.exp.maximum(-sign) * inverse
