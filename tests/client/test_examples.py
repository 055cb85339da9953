"""Each example checks its own numbers against another library's, and fails if they differ."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.external


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, which starves a small machine
    return lambda name, *urls: subprocess.check_output(
        [sys.executable, EXAMPLES / name, *urls], cwd=tmp_path, text=True
    )


def test_fits_find_scikit_learns_coefficients(run, server, tmp_path):
    lasso = next(
        line for line in run("linear_models.py", server.http).splitlines() if line.startswith("Lasso")
    )
    assert int(lasso.split()[-1]) > 0
    assert (tmp_path / "penalties.png").stat().st_size > 10_000


def test_perplexity_equals_transformers(run, server):
    assert run("perplexity.py", server.grpc).count("perplexity") == 2


@pytest.mark.compiled
def test_a_language_models_gradient_on_the_compiled_path(run, start_server):
    server = start_server("--device", "cpu", compile=True)
    assert run("language_model_gradient.py", server.http, server.grpc).count("compiled") == 2
