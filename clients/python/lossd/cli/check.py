"""Test every loss on this machine.

It starts a private server, calls each loss over REST and gRPC, eager and compiled, and compares the replies
with float64 on the CPU. It prints what ran where, and exits with 1 on any difference.
"""

import argparse
import os

from lossd.cli.compile import add_shared_arguments, become, count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser)
    parser.add_argument(
        "--device",
        default=os.environ.get("LOSSD_DEVICE") or "auto",
        help="auto, cpu, cuda or cuda:N (default: $LOSSD_DEVICE, else auto)",
    )
    parser.add_argument("--workers", type=count, default=1, metavar="N", help="of the server (default: 1)")
    parser.add_argument("--no-compile", action="store_true", help="check the eager kernels only")


def run(args: argparse.Namespace) -> int:
    become("check", args)
