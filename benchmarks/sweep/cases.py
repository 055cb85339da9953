"""The space that is swept, and a sample of it that covers each dimension evenly."""

import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lossd.cli.bench.inputs import draw_call
from lossd.tensors import DTYPES

MIXED = "mixed"  # stands for a loss: several different ones that arrive together
ELEMENTS = {"tiny": 320, "middling": 65_536, "huge": 4_096_000}
DIMENSIONS = {
    "size": list(ELEMENTS),
    "layout": ["narrow", "wide", "odd", "nchw"],
    "dtype": ["float32", "float64", "float16", "bfloat16"],
    "extra": ["plain", "weights", "ignored"],
    "want": ["gradient", "value"],
}
_DEALS = 20_000  # with no new case among so many, an interface has none left
_MOST_PAIRED = 2048  # rows or classes, where the work or an input grows with their square


class Case(NamedTuple):
    loss: str
    interface: str
    size: str
    layout: str
    dtype: str
    extra: str
    want: str

    @property
    def shape(self) -> tuple[int, ...]:
        elements = ELEMENTS[self.size]
        if self.layout == "nchw":
            side = math.isqrt(elements // 20)
            return 4, 5, side, side
        odd = math.isqrt(elements) | 1
        columns = {"narrow": 10, "wide": min(32_000, elements // 2), "odd": odd}[self.layout]
        return (elements // columns) | (self.layout == "odd"), columns


def sample(choices: dict[str, Sequence[str]], possible: Callable[[Case], object]) -> Iterator[Case]:
    """The interfaces take turns, and the other dimensions deal from shuffled decks, until no case is left."""

    def deck(values: Sequence[str]) -> Iterator[str]:
        while True:
            yield from random.sample(values, len(values))

    decks = {name: deck(values) for name, values in choices.items() if name != "interface"}
    interfaces, seen = deque(choices["interface"]), set()
    while interfaces:
        interface = interfaces.popleft()
        for _ in range(_DEALS):
            case = Case(interface=interface, **{name: next(values) for name, values in decks.items()})
            if case not in seen and possible(case):
                seen.add(case)
                interfaces.append(interface)
                yield case
                break


def exists(case: Case, loss: dict[str, Any]) -> bool:
    """Whether the loss, as the catalogue describes it, takes such a call at a sane cost."""
    kinds = {entry["name"]: entry["kind"] for entry in loss["inputs"]}
    required = [kinds[name] for name in loss["forms"][0]]
    return not (
        (case.want == "gradient" and not loss["differentiable"])
        or (case.extra == "ignored" and not ("label" in required and _has_option(loss, "ignore_index")))
        or (case.layout == "nchw" and (loss["term"] == "call" or _takes_sequences(loss)))
        or (loss["term"] == "call" and case.shape[0] > _MOST_PAIRED)
        or ("shared" in required and case.shape[1] > _MOST_PAIRED)
    )


def draw(case: Case, loss: dict[str, Any]) -> dict[str, Any]:
    """New inputs, with their options."""
    shape, generator = case.shape, np.random.default_rng()
    if _takes_sequences(loss):
        steps = max(8, math.isqrt(shape[0]))
        shape = (max(1, shape[0] // steps), steps, shape[1])
    has_classes = loss["layouts"][0][0][1] == "classes"
    options = {"axis": 1} if case.layout == "nchw" and has_classes else {}
    call = draw_call(loss, shape, DTYPES[case.dtype], options)
    if case.extra == "weights":
        rows = shape[:1] + shape[2:] if options else shape[:-1]
        weights = generator.random({"element": shape, "row": rows}.get(loss["term"], shape[:1]), np.float32)
        call["sample_weight"] = np.where(weights < 0.1, 0, weights)
    elif case.extra == "ignored":
        call["target"] = np.where(generator.random(call["target"].shape) < 0.1, -100, call["target"])
    return call


def _has_option(loss: dict[str, Any], name: str) -> bool:
    return any(option["name"] == name for option in loss["options"])


def _takes_sequences(loss: dict[str, Any]) -> bool:
    return np.ndim(loss["example"][loss["forms"][0][0]]) == 3
