"""`lossd check`, as a user runs it."""

import os
import re
import subprocess
import sys

import pytest

# The server is right in float64, as the reference is, and wrong in float32.
SPOILT = """
import torch
from lossd_service.losses import Real, loss

@loss(prediction=Real, target=Real)
def spoilt(prediction, target):
    return (prediction - target).square() * (1.01 if prediction.dtype is torch.float32 else 1)
"""


def check(*arguments, **variables):
    command = [sys.executable, "-m", "lossd", "check", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_a_difference_is_named_and_fails_the_check(tmp_path):
    (metadata := tmp_path / "spoilt-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: spoilt\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[lossd.losses]\nspoilt = spoilt\n")
    (tmp_path / "spoilt.py").write_text(SPOILT)
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    done = check("spoilt", "mae", "--no-compile", "--device", "cpu", PYTHONPATH=paths)
    assert done.returncode == 1, done.stderr
    assert re.search(r"^mae +ok +eager on cpu$", done.stdout, re.M)
    for transport in ("REST", "gRPC"):
        assert f"eager, {transport}, float32: `gradients.prediction` has" in done.stdout
    assert "float64:" not in done.stdout and done.stdout.endswith("Wrong: spoilt.\n")


@pytest.mark.compiled
def test_it_checks_both_kinds_of_kernel(kernel_cache):
    done = check("mae", "--device", "cpu", "--kernel-cache", kernel_cache)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^mae +ok +eager on cpu; then compiled on cpu$", done.stdout, re.M)
