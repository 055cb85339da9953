"""Run the loss service, with REST and gRPC. The playground is at the REST address."""

import argparse
import os
import sys

from lossd.cli import serve_flags
from lossd.cli.connection import require_server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    serve_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Become the service, so that signals and the exit status are its own."""
    require_server()
    os.execv(sys.executable, [sys.executable, "-P", "-m", "lossd_service", *args.argv])
