"""Imports point one way: no modules, and no packages, import each other."""

import ast
import graphlib
from collections import defaultdict
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def imports_under(folder):
    """Pairs of modules, each as its path's parts. Imports in functions or only for types count too."""
    modules = {path.relative_to(folder.parent).with_suffix("").parts: path for path in folder.rglob("*.py")}

    def module_of(name):
        parts = tuple(name.split("."))
        return next((it for it in (parts, (*parts, "__init__")) if it in modules), None)

    for module, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found = [module_of(alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                origin = resolve_name("." * node.level + (node.module or ""), ".".join(module[:-1]))
                found = [module_of(f"{origin}.{alias.name}") or module_of(origin) for alias in node.names]
            else:
                continue
            yield from ((module, other) for other in found if other and other != module)


def find_cycle(folder):
    """Each import links two siblings: the files or folders at which the modules' paths part."""
    links = defaultdict(set)
    for module, other in imports_under(folder):
        depth = next(i for i, (one, two) in enumerate(zip(module, other, strict=False), 1) if one != two)
        links[".".join(module[:depth])].add(".".join(other[:depth]))
    try:
        graphlib.TopologicalSorter(links).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


@pytest.mark.parametrize("package", ["service/lossd_service", "clients/python/lossd"])
def test_there_is_no_import_cycle(package):
    assert find_cycle(ROOT / package) is None


@pytest.mark.parametrize(
    ("files", "cycle"),
    [
        ({"a.py": "from . import b", "b.py": "def f():\n import top.a"}, {"top.a", "top.b"}),
        (
            {"a/x.py": "from ..b.y import z", "b/y.py": "", "b/w.py": "from top.a import x"},
            {"top.a", "top.b"},
        ),
        ({"__init__.py": "from .a import f", "a.py": "from top import g"}, {"top.__init__", "top.a"}),
    ],
)
def test_a_cycle_is_found(tmp_path, files, cycle):
    for name, text in files.items():
        (tmp_path / "top" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "top" / name).write_text(text)
    assert set(find_cycle(tmp_path / "top")) == cycle
