"""A kernel's file name, which changes with whatever would make it stale, or illegal on this processor."""

import ast
import functools
import hashlib
import importlib.util
import platform
import sys
from collections.abc import Iterable
from pathlib import Path

import torch

from lossd_service import losses

from .variant import Variant

_OURS = "lossd_service"
_NO_HELPERS = {_OURS, "lossd", "torch", "numpy", *sys.stdlib_module_names}


def instruction_sets() -> list[str]:
    """Those whose kernels run here, the best first."""
    best = torch.backends.cpu.get_cpu_capability().lower()
    return [best, "avx2"] if best == "avx512" else [best]


def file_name(variant: Variant, instruction_set: str | None = None) -> str:
    package = _package(variant.formula.form)
    digest = _digest([repr(variant).encode(), _sources(_OURS), _sources(package)]).hex()[:24]
    return f"{variant.formula.loss}-{instruction_set or instruction_sets()[0]}-{digest}.so"


def fingerprint() -> str:
    """Processes with the same one build the same kernels. Sources are read once, so call it at the start."""
    packages = sorted({_package(form) for loss in losses.LOSSES.values() for form in loss.forms})
    return _digest([instruction_sets()[0].encode(), *map(_sources, packages)]).hex()[:16]


def _package(form: losses.Form) -> str:
    return form.function.__module__.partition(".")[0]


@functools.cache
def _sources(package: str) -> bytes:
    """For a plug-in: every file of its package, and the Python of the other packages that it imports."""
    if package == _OURS:
        files = [*_files(losses.__name__), *_files(__name__.rpartition(".")[0])]
    else:
        files = _files(package)
        for name in sorted(_imports(files) - _NO_HELPERS - {package}):
            files += [path for path in _files(name) if path.suffix == ".py"]
    system = f"{torch.__version__} {sys.platform} {platform.machine()}"
    return _digest([system.encode(), *(path.read_bytes() for path in files)])


def _files(name: str) -> list[Path]:
    spec = sys.modules[name].__spec__ if name in sys.modules else importlib.util.find_spec(name)
    if spec is None:
        return []
    folders = spec.submodule_search_locations
    paths = (
        [it for folder in folders for it in Path(folder).rglob("*")] if folders else [Path(spec.origin or "")]
    )
    return sorted(path for path in paths if path.is_file() and "__pycache__" not in path.parts)


def _imports(files: list[Path]) -> set[str]:
    names = set()
    for path in files:
        try:
            nodes = ast.walk(ast.parse(path.read_bytes() if path.suffix == ".py" else ""))
        except SyntaxError:  # a template, which nothing imports
            continue
        for node in nodes:
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.add(node.module)
    return {name.partition(".")[0] for name in names}


def _digest(parts: Iterable[bytes]) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()
