"""Every `python` and `sh` block of the README and the manual runs, page by page, against a live server."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEED_LARGE_PACKAGES = {"training.md"}


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def as_python(language, code):
    """A page's blocks make one program. A shell block must not print an error of the service either."""
    if language == "python":
        return code
    return f"run_shell({code!r})\n"


PRELUDE = """
import subprocess
def run_shell(code):
    said = subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True, stdout=subprocess.PIPE).stdout
    assert b'{"error":' not in said or "# an error" in code, said
"""


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.external] * (page.name in NEED_LARGE_PACKAGES))
        for page in PAGES
        if blocks(page)
    ],
)
def test_the_examples_run(page, server, tmp_path):
    program = PRELUDE + "".join(as_python(*block) for block in blocks(page))
    for usual, port in (8000, server.http_port), (50051, server.grpc_port):
        program = re.sub(rf"(localhost|127\.0\.0\.1):{usual}", f"127.0.0.1:{port}", program)
    (tmp_path / "page.py").write_text(program)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"LOSSD_URL": server.http, "PATH": path}
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
