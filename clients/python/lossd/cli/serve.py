"""Run the loss service, with REST and gRPC. The playground is at the REST address."""

import argparse
import os
import sys
from importlib.util import find_spec

from lossd.cli import serve_flags
from lossd.cli.terminal import CommandError

# The heaviest of the extra's packages stand for all of them.
_SERVER_PACKAGES = ("torch", "fastapi", "uvicorn", "simdjson")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    serve_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Become the service, so that signals and the exit status are its own."""
    if missing := [name for name in _SERVER_PACKAGES if find_spec(name) is None]:
        raise CommandError(
            f"the server needs {', '.join(missing)}: run `pip install '.[server]'` in lossd's repository"
        )
    os.execv(sys.executable, [sys.executable, "-P", "-m", "lossd_service", *args.argv])
