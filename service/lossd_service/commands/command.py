"""What the commands share: their losses, their kernel cache and their exit status."""

import argparse
import sys
from collections.abc import Callable
from typing import NoReturn

import platformdirs

from lossd.cli.terminal import CommandError
from lossd.errors import LossdError
from lossd_service.engine import catalogue


def run(
    name: str,
    add_arguments: Callable[[argparse.ArgumentParser], None],
    main: Callable[[argparse.Namespace], bool],
) -> NoReturn:
    """Exits with 0 if `main` finds all well, 1 if not, and 2 if it cannot tell."""
    add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_intermixed_args()
    args.kernel_cache = (args.kernel_cache or platformdirs.user_cache_path("lossd") / "kernels").expanduser()
    try:
        args.losses = [catalogue.describe(loss)["name"] for loss in args.losses or catalogue.names()]
        sys.exit(0 if main(args) else 1)
    except (CommandError, LossdError, OSError) as error:
        print(f"lossd {name}: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
