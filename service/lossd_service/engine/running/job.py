"""A call on its way through the engine."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from lossd.errors import InvalidArgument, LossdError
from lossd.result import Outcome

from ..planning.layout import Shape
from ..planning.plan import Plan


class Observer(Protocol):
    def block(
        self, path: str, device: str, calls: int, elements: int, waited: float, took: float
    ) -> None: ...

    def device_lost(self) -> None: ...


class Route(NamedTuple):
    """A plan, and what running it takes."""

    plan: Plan
    member: Any  # its `joined.Member`, or None if it is cut
    reply_size: int
    size: int  # bytes of reply and scratch


class Job:
    __slots__ = (
        "arrived",
        "done",
        "empty",
        "error",
        "member",
        "options",
        "plan",
        "refs",
        "reply_size",
        "size",
        "tensors",
    )

    done: Callable[[Outcome], object]
    arrived: float

    def __init__(
        self,
        route: Route,
        tensors: Mapping[str, np.ndarray],
        options: Mapping[str, object],
        refs: dict[str, str],
    ) -> None:
        self.plan, self.member, self.reply_size, self.size = route
        self.tensors = tensors
        self.options = options  # as given
        self.refs = refs  # of the tensors that are stored
        self.empty: Callable[[Shape, np.dtype], np.ndarray] = np.empty  # makes the arrays of a cut reply
        self.error: LossdError | None = None

    @property
    def loss(self) -> str:
        return self.plan.loss.name

    def cancel(self, error: LossdError) -> None:
        """Ends the job with `error` before its next block."""
        self.error = self.error or error


def reduced(plan: Plan, total: float, count: float, penalty: float = 0.0) -> float:
    """The call's value."""
    scale = plan.options["scale"]
    if plan.options["reduction"] == "mean":
        total = total / count if count else 0.0
    if plan.loss.traits.finish:
        total = plan.loss.traits.finish(total)[0]
    value = scale * (total + penalty)
    if value != value or count == math.inf:
        raise undefined(plan, count)
    return value


def undefined(plan: Plan, count: float = 0.0) -> InvalidArgument:
    if count == math.inf:
        return InvalidArgument("sample_weight adds up to more than a float64 holds", "sample_weight")
    if not plan.options["scale"]:
        return InvalidArgument("scale is 0 and the loss is infinite, so the result is undefined", "scale")
    name = "features" if plan.linear else plan.form.first
    return InvalidArgument(
        f"{name} gives infinities that cancel, so {plan.loss.name} has no defined result", name
    )
