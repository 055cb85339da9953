"""An inference over REST: JSON, and after it any raw tensors (the binary tensor data extension)."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import orjson

from lossd.errors import InvalidArgument, LossdError
from lossd.result import Outcome
from lossd.tensors import BFLOAT16, Buffer, check_size, coalesced, converted, from_bytes, to_bytes
from lossd_service.api.calls import Calls, Codec, only
from lossd_service.api.codecs import json, oip_json_requests
from lossd_service.api.codecs.json_replies import encode_array
from lossd_service.api.limits import too_large
from lossd_service.api.oip import inference, models
from lossd_service.api.ticket import Ticket

_JSON_SIZE = b"inference-header-content-length"
_MAX_SKELETON_SIZE = 2048  # since it is remembered
_REPLY = b'{"model_name":"%%b","model_version":"%b","id":%%b,"outputs":[%%b]}' % models.VERSION.encode()


class _Layout(NamedTuple):
    """What a request's JSON says."""

    inference: inference.Inference
    listed: list[tuple[str, np.dtype, tuple[int, ...], np.ndarray]]  # the tensors in it, with their data
    raw: list[tuple[str, np.dtype, tuple[int, ...], int]]  # and those after it, each with its offset
    raw_size: int
    raw_outputs: list[bool]
    id: bytes  # as JSON


class Infer(Codec):
    takes_compressed = True

    def __init__(self, loss: str, version: str, ticket: Ticket, query: bytes) -> None:
        headers, limits = ticket.headers, ticket.gateway.limits
        if query:
            raise InvalidArgument("an inference takes no query; options go in its `parameters`")
        self._loss, self._version = loss, version
        self._json_size = _length(headers[_JSON_SIZE]) if _JSON_SIZE in headers else None
        if self._json_size is None:
            self.is_json, self.request_cost = True, json.REQUEST_COST
        else:
            self.data_start = self._json_size
        if (self._json_size or int(headers.get(b"content-length", 0))) > limits.max_json_size:
            advice = "send the tensors as binary data, as tritonclient does by default"
            raise too_large("the JSON", limits.max_json_size, "--max-json-size", advice)

    def decode(self, body: Buffer) -> Calls:
        size = len(body) if self._json_size is None else self._json_size
        if size > len(body):
            message = f"Inference-Header-Content-Length is {size}, but the body has only {len(body)} bytes"
            raise InvalidArgument(message)
        text, id = oip_json_requests.without_id(bytes(body[:size]))
        try:
            layout, tensors = _read_quickly(self._loss, self._version, text)
        except (LossdError, ValueError, TypeError, RuntimeError):  # the thorough way words the errors
            layout = _read_layout(self._loss, self._version, text)
            tensors = {listed[0]: _listed_tensor(*listed) for listed in layout.listed}
        self._layout, self._id = layout, id or layout.id
        if size + layout.raw_size != len(body):
            raise InvalidArgument(
                f"{len(body) - size} bytes follow the JSON, "
                f"but the inputs' binary_data_size add up to {layout.raw_size}"
            )
        for name, dtype, shape, offset in layout.raw:
            tensors[name] = from_bytes(dtype, shape, body, size + offset)
        self.timeout = layout.inference.timeout
        self.request_cost = 1 + round((json.REQUEST_COST - 1) * size / len(body))
        if not all(layout.raw_outputs):
            self.reply_cost = json.REPLY_COST
        return (layout.inference.call(tensors),)

    def encode(self, outcomes: list[Outcome]) -> list[Buffer]:
        layout, described, raw = self._layout, [], []
        arrays = layout.inference.arrays(only(outcomes))
        for name, is_raw, array in zip(layout.inference.outputs, layout.raw_outputs, arrays, strict=True):
            if is_raw:
                described.append(_describe_raw(name, array.dtype, array.shape, array.nbytes))
                raw.append(to_bytes(array))
            else:
                described.append(
                    _describe_listed(name, array.dtype, array.shape) % encode_array(array.ravel())
                )
        text = _REPLY % (self._loss.encode(), self._id, b",".join(described))
        if raw:
            self.content_type, self.headers = "application/octet-stream", ((_JSON_SIZE, b"%d" % len(text)),)
        return coalesced([text, *raw])


def encode_error(error: LossdError) -> bytes:
    """The protocol's clients need `error` to be the message itself."""
    described = error.describe()
    return orjson.dumps({"error": described.pop("message"), **described})


def _length(text: bytes) -> int:
    if not text.strip().isdigit() or len(text) > 18:
        raise InvalidArgument("the header Inference-Header-Content-Length must be a number of bytes")
    return int(text)


def _read_layout(loss: str, version: str, text: bytes) -> _Layout:
    models.find_model(loss, version)
    request = oip_json_requests.parse_request(text)
    parameters, outputs = request.get("parameters") or {}, request.get("outputs") or ()
    planned = inference.plan_inference(loss, version, parameters, [output["name"] for output in outputs])

    listed, raw, offset, names = [], [], 0, set[str]()
    for tensor in request["inputs"]:
        name, own = tensor["name"], tensor.get("parameters") or {}
        inference.check_input(name, names, own)
        names.add(name)
        dtype, shape = inference.checked_type(name, tensor["datatype"], tuple(tensor["shape"]))
        size = own.get("binary_data_size")
        if size is None and "data" in tensor:
            listed.append((name, dtype, shape, tensor["data"]))
        elif type(size) is int and "data" not in tensor:
            check_size(dtype, shape, size, name)
            raw.append((name, dtype, shape, offset))
            offset += size
        else:
            raise InvalidArgument(f"{name} needs either `data` or a whole number as `binary_data_size`", name)

    by_default = _flag(parameters, "binary_data_output", False)
    raw_outputs = [] if outputs else [by_default] * len(planned.outputs)
    for output in outputs:
        own = output.get("parameters") or {}
        inference.refuse_other_extensions(output["name"], own)
        raw_outputs.append(_flag(own, "binary_data", by_default))
    return _Layout(planned, listed, raw, offset, raw_outputs, orjson.dumps(request.get("id") or ""))


def _read_quickly(loss: str, version: str, text: bytes) -> tuple[_Layout, dict[str, Any]]:
    skeleton, lists = oip_json_requests.without_data(text)
    if len(skeleton) > _MAX_SKELETON_SIZE:
        raise ValueError
    layout, tensors = _read_skeleton(loss, version, skeleton), {}
    for (name, dtype, shape, _), data in zip(layout.listed, lists, strict=True):
        tensors[name] = converted(oip_json_requests.parse_numbers(data, dtype).reshape(shape), dtype, name)
    return layout, tensors


@lru_cache(maxsize=1024)
def _read_skeleton(loss: str, version: str, skeleton: bytes) -> _Layout:
    layout = _read_layout(loss, version, skeleton)
    if any(data.tolist() != [index] for index, (*_, data) in enumerate(layout.listed)):
        raise ValueError  # what was taken out was not the inputs' data
    return layout


def _listed_tensor(name: str, dtype: np.dtype, shape: tuple[int, ...], data: np.ndarray) -> np.ndarray:
    if data.ndim > 1 and data.size and data.shape != shape:
        raise InvalidArgument(f"{name} has the shape {shape}, but its data is nested as {data.shape}", name)
    return converted(inference.shaped(data, shape, name), dtype, name)


def _flag(parameters: Mapping[str, Any], name: str, default: bool) -> bool:
    value = parameters.get(name)
    if value not in (None, True, False):
        raise InvalidArgument(f"the parameter {name} must be true or false", name)
    return default if value is None else value


@lru_cache(maxsize=1024)
def _describe_raw(name: str, dtype: np.dtype, shape: tuple[int, ...], size: int) -> bytes:
    datatype, parameters = models.DATATYPE_NAMES[dtype], {"binary_data_size": size}
    return orjson.dumps({"name": name, "datatype": datatype, "shape": shape, "parameters": parameters})


@lru_cache(maxsize=1024)
def _describe_listed(name: str, dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    """With %b for the data. BF16 travels only raw, and FP32 holds all its values."""
    datatype = "FP32" if dtype == BFLOAT16 else models.DATATYPE_NAMES[dtype]
    return orjson.dumps({"name": name, "datatype": datatype, "shape": shape, "data": orjson.Fragment("%b")})
