"""Load-test a running server, and check its replies.

  lossd bench                                      64 callers send cross_entropy on 32x10 logits
  lossd bench mse:1000x1000 --callers 4            another loss and shape
  lossd bench cross_entropy@9 mae:500x2000@1       a mix: nine small calls to each large one
  lossd bench --rate 1000 2000 4000 --plot p.png   fixed rates; latency counts from when a call was due

Inputs are random. Each is first sent alone, and every reply under load must equal that one. The exit status
is 1 if a reply was wrong, if a call failed for any reason but overload, or if none was answered.
"""

import argparse
from pathlib import Path

from lossd.cli.bench.arguments import parse_option, parse_part, parse_positive, parse_shape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("mix", nargs="*", type=parse_part, metavar="LOSS[:SHAPE][@WEIGHT]", help="default: cross_entropy")
    add("--url", help="http://, https://, grpc:// or grpcs:// (default: $LOSSD_URL, then localhost)")
    add("--api-key", metavar="KEY", help="default: $LOSSD_API_KEY")
    add("--shape", type=parse_shape, help="of the model's output (default: 32x10)")
    add("--dtype", choices=("float32", "float64", "float16", "bfloat16"), default="float32")
    add("--value-only", action="store_true", help="do not ask for gradients")
    add(
        "--option",
        type=parse_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="for every call",
    )
    load = parser.add_mutually_exclusive_group().add_argument
    load(
        "--callers",
        type=parse_positive(int),
        nargs="+",
        action="extend",
        metavar="N",
        help="each awaits its reply (default: 64)",
    )
    load(
        "--rate",
        type=parse_positive(float),
        nargs="+",
        action="extend",
        metavar="N",
        help="calls a second, whatever the replies do",
    )
    add("--clients", type=parse_positive(int), metavar="N", help="each packs its own calls (default: 4)")
    add(
        "--duration",
        type=parse_positive(float),
        default=10,
        metavar="SECONDS",
        help="of each step (default: 10)",
    )
    add(
        "--timeout",
        type=parse_positive(float),
        default=30,
        metavar="SECONDS",
        help="for one call (default: 30)",
    )
    add("--json", type=Path, metavar="FILE", help="write the figures here")
    add("--plot", type=Path, metavar="FILE", help="draw latency against rate here: .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    from lossd.cli.bench.command import bench

    args.mix = args.mix or [parse_part("cross_entropy")]
    return bench(args)
