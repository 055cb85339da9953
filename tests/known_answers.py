"""The calls with known answers in tests/vectors, and the check of a reply against one."""

import json
from pathlib import Path

import numpy as np
import pytest

from lossd.errors import LossdError
from lossd.result import Result

FOLDER = Path(__file__).parent / "vectors"


def load(*files):
    """The vectors of these files, such as "core", or of all."""
    paths = [FOLDER / f"{name}.jsonl" for name in files] or sorted(FOLDER.glob("*.jsonl"))
    return [
        {**json.loads(line), "file": path.stem}
        for path in paths
        for line in path.read_text().splitlines()
        if line
    ]


def params(*files):
    """The same, for `pytest.mark.parametrize`."""
    return [pytest.param(vector, id=f"{vector['file']}: {vector['name']}") for vector in load(*files)]


def wants_gradient(vector):
    return "gradients" in vector.get("expect", ())


def as_array(value):
    """JSON's numbers as float64. NumPy reads None as NaN, and "Infinity" as it should."""
    return np.array(value, np.float64)


def split(vector):
    """A request's lists as arrays, and its other fields. Raises ValueError for a ragged list."""
    request = vector["request"]
    tensors = {
        name: as_array(value) for name, value in request.items() if isinstance(value, list) and name != "wrt"
    }
    return tensors, {name: value for name, value in request.items() if name not in tensors}


def check(vector, reply):
    """Asserts that a reply is right. It may be parsed JSON, a `Result` or a `LossdError`."""
    if isinstance(reply, LossdError):
        reply = {"error": {"code": reply.code, "message": reply.message}}
    elif isinstance(reply, Result):
        reply = {name: getattr(reply, name) for name in Result.__slots__}
    if "error" in vector:
        assert "error" in reply, f"{vector['name']}: expected an error, got {reply}"
        assert reply["error"]["code"] == vector["error"]["code"], reply
        assert vector["error"]["mentions"] in reply["error"]["message"], reply
    else:
        assert "error" not in reply, f"{vector['name']}: {reply}"
        _check_fields(vector["expect"], reply, vector["rtol"], vector["name"])


def _check_fields(expected, actual, rtol, where):
    for name, want in expected.items():
        assert actual.get(name) is not None, f"{where}: no {name} in {actual}"
        if isinstance(want, dict):
            _check_fields(want, actual[name], rtol, f"{where}: {name}")
            continue
        want, got = as_array(want), as_array(actual[name])
        assert got.shape == want.shape, f"{where}: {name} has the shape {got.shape}, not {want.shape}"
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        tolerance = rtol * largest if largest else 1e-12
        np.testing.assert_allclose(got, want, 0, tolerance, equal_nan=False, err_msg=f"{where}: {name}")
