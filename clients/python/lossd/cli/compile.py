"""Build kernels ahead, so that a server's first calls are as quick as its later ones.

For each loss it builds those of the usual form: small and large calls, with and without the gradient,
in float32 and float64. They are for the CPU, and take about a second each.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import NoReturn

from lossd.cli.connection import require_server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser)
    parser.add_argument(
        "--jobs", type=count, metavar="N", help="builds at once (default: one a core, up to 8)"
    )


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("losses", nargs="*", metavar="LOSS", help="default: every loss")
    parser.add_argument(
        "--kernel-cache",
        type=Path,
        metavar="DIR",
        default=os.environ.get("LOSSD_KERNEL_CACHE") or None,
        help="as for `lossd serve` (default: $LOSSD_KERNEL_CACHE, else the user cache)",
    )


def run(args: argparse.Namespace) -> int:
    become("compile", args)


def become(command: str, args: argparse.Namespace) -> NoReturn:
    """Hands this process over to one of the service's commands."""
    require_server()
    os.execv(sys.executable, [sys.executable, "-P", "-m", "lossd_service.commands", command, *args.argv])


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number from 1, not {text!r}")
    return int(text)
