"""The examples in examples/node run, one of them through types generated from the OpenAPI document."""

import json
import subprocess
from pathlib import Path

import pytest
from scipy.special import log_softmax, softmax
from servers import PATIENCE

pytestmark = pytest.mark.external

EXAMPLES = Path(__file__).parents[2] / "examples/node"
LOGITS = [0.68, -0.8, 0.75]


def run(*command):
    done = subprocess.run(command, cwd=EXAMPLES, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check(output):
    printed = json.loads(output)
    assert printed["value"] == pytest.approx(-log_softmax(LOGITS)[2])
    assert printed["gradient"] == pytest.approx(softmax(LOGITS) - [0, 0, 1])


def test_rest(server):
    check(run("node", "rest.js", server.http))


def test_grpc(server):
    check(run("node", "grpc.js", server.grpc.partition("//")[2]))


def test_a_generated_client_compiles_and_runs(server):
    run("npm", "run", "types", "--", f"{server.http}/openapi.json")
    check(run("npm", "run", "--silent", "typed", "--", server.http))
