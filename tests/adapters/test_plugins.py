"""The example plug-in, installed with pip and served."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from servers import PATIENCE, Server

import lossd
from lossd_service.losses import LOSSES, Real, loss

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    install = ["install", "--no-index", "--no-build-isolation", "--target", folder / "site", EXAMPLE]
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *install], check=True)
    environment = {"PYTHONPATH": str(folder / "site")}
    with Server(folder, "--kernel-cache", folder / "kernels", env=environment, compile=True) as server:
        yield server


def get(server, path):
    with urllib.request.urlopen(server.http + path) as reply:
        return json.load(reply)


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_terms_alone_give_a_whole_loss(served, transport):
    with lossd.Client(getattr(served, transport)) as client:
        assert {"cauchy", "expectile"} <= {each["name"] for each in client.losses()}
        fields = {"target": [0, 0, np.nan], "width": 2, "sample_weight": [1, 3, 0]}
        result = client.gradient("cauchy", prediction=[2, 4, 0], hessian=True, **fields)
        assert result.value == pytest.approx((np.log(2) + 3 * np.log(5)) / 4)
        np.testing.assert_allclose(result.gradients["prediction"], [0.5 / 4, 0.4 * 3 / 4, 0])
        np.testing.assert_allclose(result.hessians["prediction"], [0, -0.06 * 3 / 4, 0], atol=1e-15)
        linear = client.gradient("cauchy", features=[[1], [2], [0]], coefficients=[2], **fields)
        np.testing.assert_allclose(linear.gradients["coefficients"], [0.5 / 4 + 2 * 0.3])
        with pytest.raises(lossd.InvalidArgument, match=r"target\[2\] is NaN"):
            client.loss("cauchy", prediction=[2, 4, 0], target=fields["target"])


def test_it_is_in_openapi_and_the_inference_protocol(served):
    assert "/v1/gradient/cauchy" in get(served, "/openapi.json")["paths"]
    assert get(served, "/v2/models/cauchy")["name"] == "cauchy"


@pytest.mark.compiled
def test_it_is_compiled_like_any_other(served):
    residual = np.random.default_rng(0).normal(size=1 << 21)
    fields = {"prediction": residual, "target": 0 * residual, "reduction": "sum"}
    with lossd.Client(served.http) as client:
        client.gradient("cauchy", **fields)
        deadline = time.monotonic() + 3 * PATIENCE
        while (
            not any((state := compiled(served))[it] for it in ("ready", "failed"))
            and time.monotonic() < deadline
        ):
            time.sleep(0.5)
        assert state["ready"] == 1, served.log()
        gradient = client.gradient("cauchy", **fields).gradients["prediction"]
    np.testing.assert_allclose(gradient, 2 * residual / (1 + residual**2), 1e-13)


def compiled(server):
    return get(server, "/v1/info")["engine"]["compiled"]


def test_a_broken_plug_in_stops_the_server_with_its_name(tmp_path):
    metadata = tmp_path / "my_losses-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: my-losses\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[lossd.losses]\nmine = my_losses\n")
    (tmp_path / "my_losses.py").write_text("import a_missing_library\n")
    with pytest.raises(RuntimeError) as failure:
        Server(tmp_path, env={"PYTHONPATH": os.fspath(tmp_path)})
    assert "a_missing_library" in str(failure.value) and "uninstall the package my-losses" in str(
        failure.value
    )
    assert "Traceback" not in str(failure.value)


def test_a_function_that_reduces_its_terms_fails_instead_of_giving_a_wrong_number():
    form = replace(LOSSES["mse"].forms[0], function=lambda prediction, target: (prediction - target).mean())
    with pytest.raises(TypeError, match="one number a term"):
        form.evaluate({"prediction": torch.ones(3), "target": torch.ones(3)})


def mse(prediction, target): ...


def undeclared(prediction, target, delta): ...


@pytest.mark.parametrize(
    ("function", "declarations", "message"),
    [
        (mse, {}, "already registered"),
        (undeclared, {}, "takes delta, which it does not declare"),
        (undeclared, {"delta": 1.0}, "needs an input or an option"),
        (undeclared, {"scale": Real}, "that name is the engine's"),
        (lambda prediction: prediction, {}, "lower case"),
    ],
)
def test_a_wrong_declaration_says_what_is_wrong(function, declarations, message):
    before = dict(LOSSES)
    with pytest.raises((TypeError, ValueError), match=message):
        loss(prediction=Real, target=Real, **declarations)(function)
    assert before == LOSSES
