"""The server and its losses as the protocol describes them."""

from functools import cache
from importlib import metadata
from typing import Any

import numpy as np

from lossd.errors import NotFound
from lossd.tensors import DTYPES
from lossd_service.engine import catalogue

VERSION = "1"
TOTALS = ("value", "sum", "count")
DATATYPES = {name.upper().replace("BFLOAT", "BF").replace("FLOAT", "FP"): it for name, it in DTYPES.items()}
DATATYPE_NAMES = {dtype: name for name, dtype in DATATYPES.items()}


def find_model(name: str, version: str) -> dict[str, Any]:
    """The catalogue's entry."""
    loss = catalogue.describe(name)
    if version not in ("", VERSION):
        raise NotFound(f"{name} has no version {version[:40]!r}; its only one is {VERSION!r}")
    return loss


@cache
def server_metadata() -> dict[str, Any]:
    extensions = ["binary_tensor_data", "model_configuration", "parameters"]
    return {"name": "lossd", "version": metadata.version("lossd"), "extensions": extensions}


def model_metadata(name: str, version: str) -> dict[str, Any]:
    """The usual call, with its gradients.

    The protocol cannot say "one of" or "any rank", and load tools send and ask for all that is listed.
    """
    loss = find_model(name, version)
    differentiable = {entry["name"] for entry in loss["inputs"] if entry["differentiable"]}
    inputs = [
        _tensor(name, np.array(loss["example"][name], float if name in differentiable else None))
        for name in loss["forms"][0]
    ]
    outputs = [{"name": name, "datatype": "FP64", "shape": [1]} for name in TOTALS]
    outputs += [it | {"name": f"gradients.{it['name']}"} for it in inputs if it["name"] in differentiable]
    return {"name": name, "versions": [VERSION], "platform": "lossd", "inputs": inputs, "outputs": outputs}


def model_config(name: str, version: str) -> dict[str, Any]:
    def configured(tensor: dict[str, Any]) -> dict[str, Any]:
        return {"name": tensor["name"], "data_type": f"TYPE_{tensor['datatype']}", "dims": tensor["shape"]}

    model = model_metadata(name, version)
    return {
        "name": name,
        "platform": model["platform"],
        "max_batch_size": 0,  # the batch axis is part of each shape
        "input": [configured(tensor) | {"optional": False} for tensor in model["inputs"]],
        "output": [configured(tensor) for tensor in model["outputs"]],
    }


def _tensor(name: str, example: np.ndarray) -> dict[str, Any]:
    datatype = "FP32" if example.dtype.kind == "f" else "INT64"
    return {"name": name, "datatype": datatype, "shape": [-1] * example.ndim or [1]}
