"""The words of `lossd bench`, as values."""

import argparse
import math
import re
from collections.abc import Callable
from typing import NamedTuple


class Part(NamedTuple):
    """One kind of call in the mix."""

    loss: str
    shape: tuple[int, ...] | None
    weight: float


def parse_positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
        return kind(text)

    return number


def parse_shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]*([x×,][1-9][0-9]*)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 32x10")
    return tuple(map(int, re.split("[x×,]", text)))


def parse_part(text: str) -> Part:
    match = re.fullmatch(r"([^:@]+)(?::([^@]*))?(?:@([0-9]*\.?[0-9]+))?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not like mse, mse:32x10 or mse:32x10@9")
    loss, shape, weight = match.groups()
    return Part(loss, None if shape is None else parse_shape(shape), parse_positive(float)(weight or "1"))


def parse_option(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not like reduction=sum")
    return name, value
