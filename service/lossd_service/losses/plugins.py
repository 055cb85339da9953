"""An operator's own losses: installed packages that name a module in the `lossd.losses` entry point."""

import importlib
from importlib.metadata import entry_points

GROUP = "lossd.losses"


class PluginError(ImportError):
    """Serving on without a loss that the operator installed would fail only later, and less clearly."""


def load_plugins() -> None:
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name):
        try:
            importlib.import_module(entry.module)
        except Exception as error:
            package = entry.dist.name if entry.dist else entry.module
            raise PluginError(
                f"the loss plug-in `{entry.name} = {entry.value}` does not load "
                f"({type(error).__name__}: {error}); fix or uninstall the package {package}"
            ) from error
