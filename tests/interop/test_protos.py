"""The protos are well formed, the code made from them is current, and reflection serves them."""

import json
import subprocess
from pathlib import Path

import pytest
from servers import PATIENCE

pytestmark = pytest.mark.external

ROOT = Path(__file__).parents[2]


def run(*command, **more):
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **more)


def grpcurl(server, *words, request=None):
    data = () if request is None else ("-d", json.dumps(request))
    return run("grpcurl", "-plaintext", *data, server.grpc.partition("//")[2], *words)


@pytest.mark.parametrize("check", ["lint", "format --diff --exit-code"])
def test_buf_accepts_the_protos(check):
    checked = run("buf", *check.split(), cwd=ROOT / "protos")
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_the_generated_code_is_current(tmp_path):
    run(ROOT / "protos/generate", tmp_path).check_returncode()
    made = [path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file()]
    assert {"lossd_pb2.py", "inference.binpb"} <= {path.name for path in made}
    for path in made:
        assert (ROOT / path).read_bytes() == (tmp_path / path).read_bytes(), f"{path}: run protos/generate"


def test_reflection_describes_every_service(server):
    services = grpcurl(server, "list").stdout.split()
    assert {"lossd.v1.LossService", "inference.GRPCInferenceService", "grpc.health.v1.Health"} <= {*services}
    for service in services:
        assert "rpc " in grpcurl(server, "describe", service).stdout


def test_grpcurl_calls_lossd(server):
    inputs = {"prediction": {"values": [1, 2]}, "target": {"values": [3, 5]}}
    request = {"loss": "mse", "inputs": inputs, "options": {"reduction": "sum"}}
    result = json.loads(grpcurl(server, "lossd.v1.LossService/Gradient", request=request).stdout)["result"]
    assert (result["value"], result["gradients"]["prediction"]["values"]) == (13, [-4, -6])

    failed = grpcurl(server, "lossd.v1.LossService/Loss", request=request | {"loss": "msee"})
    assert "NotFound" in failed.stderr and "did you mean `mse`" in failed.stderr


def test_grpcurl_calls_the_open_inference_protocol(server):
    asked = grpcurl(server, "inference.GRPCInferenceService/ModelMetadata", request={"name": "mse"})
    assert [tensor["name"] for tensor in json.loads(asked.stdout)["inputs"]] == ["prediction", "target"]
