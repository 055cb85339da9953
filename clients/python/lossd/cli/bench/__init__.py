"""Load-test a running server, and check its replies.

  lossd bench                                      64 callers send cross_entropy on 32x10 logits
  lossd bench mse:1000x1000 --callers 4            another loss and shape
  lossd bench cross_entropy@9 mae:500x2000@1       a mix: nine small calls to each large one
  lossd bench --rate 1000 2000 4000 --plot p.png   fixed rates; latency counts from when a call was due

Inputs are random. Each is first sent alone, and every reply under load must equal that one. The exit status
is 1 if a reply was wrong, if a call failed for any reason but overload, or if none was answered.
"""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Part(NamedTuple):
    """One kind of call in the mix."""

    loss: str
    shape: tuple[int, ...] | None
    weight: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("mix", nargs="*", type=_part, metavar="LOSS[:SHAPE][@WEIGHT]", help="default: cross_entropy")
    add("--url", help="http://, https://, grpc:// or grpcs:// (default: $LOSSD_URL, then localhost)")
    add("--api-key", metavar="KEY", help="default: $LOSSD_API_KEY")
    add("--shape", type=_shape, default=(32, 10), help="of the model's output (default: 32x10)")
    add("--dtype", choices=("float32", "float64", "float16", "bfloat16"), default="float32")
    add("--value-only", action="store_true", help="do not ask for gradients")
    add("--option", type=_option, action="append", default=[], metavar="NAME=VALUE", help="for every call")
    load = parser.add_mutually_exclusive_group().add_argument
    load("--callers", type=_positive(int), nargs="+", metavar="N", help="each awaits its reply (default: 64)")
    load(
        "--rate",
        type=_positive(float),
        nargs="+",
        metavar="N",
        help="calls a second, whatever the replies do",
    )
    add(
        "--clients", type=_positive(int), default=4, metavar="N", help="each packs its own calls (default: 4)"
    )
    add("--duration", type=_positive(float), default=10, metavar="SECONDS", help="of each step (default: 10)")
    add("--timeout", type=_positive(float), default=30, metavar="SECONDS", help="for one call (default: 30)")
    add("--json", type=Path, metavar="FILE", help="write the figures here")
    add("--plot", type=Path, metavar="FILE", help="draw latency against rate here: .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    from lossd.cli.bench.command import bench

    args.mix = args.mix or [_part("cross_entropy")]
    return bench(args)


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
        return kind(text)

    return number


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]*([x×,][1-9][0-9]*)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 32x10")
    return tuple(map(int, re.split("[x×,]", text)))


def _part(text: str) -> Part:
    match = re.fullmatch(r"([^:@]+)(?::([^@]*))?(?:@([0-9]*\.?[0-9]+))?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not like mse, mse:32x10 or mse:32x10@9")
    loss, shape, weight = match.groups()
    return Part(loss, None if shape is None else _shape(shape), _positive(float)(weight or "1"))


def _option(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not like reduction=sum")
    return name, value
