"""`python -m lossd_service.commands NAME …` is `lossd NAME …`."""

import argparse
import sys
from importlib import import_module

import platformdirs

from lossd.cli.terminal import CommandError
from lossd.errors import LossdError


def main(name: str, *argv: str) -> int:
    """0 if the command finds all well, 1 if not, and 2 if it cannot tell."""
    import_module(f"lossd.cli.{name}").add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_intermixed_args(argv)
    args.kernel_cache = (args.kernel_cache or platformdirs.user_cache_path("lossd") / "kernels").expanduser()
    try:
        from lossd_service.engine import catalogue  # and with it the plug-ins, which may not load

        args.losses = [catalogue.describe(loss)["name"] for loss in args.losses or catalogue.names()]
        return 0 if import_module(f"{__package__}.{name}").main(args) else 1
    except (CommandError, LossdError, ImportError, OSError) as error:
        print(f"lossd {name}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
