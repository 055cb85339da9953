"""A problem as the bytes of each protocol, prepared once, with the check of its reply."""

import json
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any
from urllib.parse import urlencode

import grpc
import numpy as np
import orjson
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

from benchmarks.harness import Server, WrongReply
from benchmarks.problem import Problem
from lossd import safetensors
from lossd.v1 import lossd_pb2

_JSON = {"Content-Type": "application/json"}
_SERVICE = "/lossd.v1.LossService"


@dataclass(frozen=True)
class Exchange:
    path: str
    body: bytes
    check: Callable[[Any], None]  # of the reply's bytes
    headers: dict[str, str] = field(default_factory=dict)
    calls: int = 1

    @property
    def grpc(self) -> bool:
        return not self.path.startswith("/v")


def post(server: Server, exchange: Exchange) -> bytes:
    """One checked exchange, on a new connection."""
    request = urllib.request.Request(server.http + exchange.path, exchange.body, exchange.headers)
    with urllib.request.urlopen(request) as response:
        reply: bytes = response.read()
    exchange.check(reply)
    return reply


def channel(server: Server) -> grpc.Channel:
    options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", options)


def _dumps(body: object) -> bytes:
    return orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)


def _route(problem: Problem) -> str:
    return f"/v1/{'gradient' if problem.gradients else 'loss'}/{problem.loss}"


def _text_options(problem: Problem) -> dict[str, str]:
    return {name: str(value) for name, value in problem.options.items()}


def _check_json(problem: Problem, reply: dict[str, Any]) -> None:
    if "error" in reply:
        raise WrongReply(reply["error"])
    problem.check(reply["value"], reply.get("gradients", {}))


def _json_fields(problem: Problem) -> dict[str, Any]:
    """JSON has no types, so a float32 job says so. The peers always compute in float32."""
    single = next(iter(problem.inputs.values())).dtype.name == "float32"
    return ({"dtype": "float32"} if single else {}) | problem.inputs | problem.options


def rest_json(problem: Problem) -> Exchange:
    body = _dumps(_json_fields(problem))
    return Exchange(_route(problem), body, lambda reply: _check_json(problem, orjson.loads(reply)), _JSON)


def rest_batch(*problems: Problem) -> Exchange:
    def check(reply: bytes) -> None:
        for problem, result in zip(problems, orjson.loads(reply)["results"], strict=True):
            _check_json(problem, result)

    calls = [{"loss": p.loss, "gradient": bool(p.gradients), **_json_fields(p)} for p in problems]
    return Exchange("/v1/batch", _dumps({"calls": calls}), check, _JSON, len(problems))


def rest_binary(problem: Problem) -> Exchange:
    def check(reply: bytes) -> None:
        result = safetensors.to_result(safetensors.decode(reply))
        problem.check(result.value, result.gradients)

    path = f"{_route(problem)}?{urlencode(problem.options)}".rstrip("?")
    body = b"".join(safetensors.encode(problem.inputs))
    return Exchange(path, body, check, {"Content-Type": safetensors.CONTENT_TYPE})


def _grpc_fields(problem: Problem) -> dict[str, Any]:
    inputs = {
        name: lossd_pb2.Tensor(dtype=array.dtype.name, shape=array.shape, data=array.tobytes())
        for name, array in problem.inputs.items()
    }
    return {"loss": problem.loss, "inputs": inputs, "options": _text_options(problem)}


def _check_message(problem: Problem, result: lossd_pb2.Result) -> None:
    problem.check(
        result.value, {name: np.frombuffer(t.data, t.dtype) for name, t in result.gradients.items()}
    )


def grpc_unary(problem: Problem) -> Exchange:
    """The messages of Loss and Gradient have the same fields."""
    body = lossd_pb2.GradientRequest(**_grpc_fields(problem)).SerializeToString()
    return Exchange(
        f"{_SERVICE}/{'Gradient' if problem.gradients else 'Loss'}",
        body,
        lambda reply: _check_message(problem, lossd_pb2.GradientResponse.FromString(reply).result),
        {"lossd-size": str(len(body))} if len(body) > 1 << 20 else {},  # as lossd's client announces it
    )


def grpc_batch(*problems: Problem) -> Exchange:
    """Its body and its check also fit one message of a Stream."""

    def check(reply: bytes) -> None:
        for problem, outcome in zip(problems, lossd_pb2.BatchResponse.FromString(reply).results, strict=True):
            if outcome.HasField("error"):
                raise WrongReply(outcome.error.message)
            _check_message(problem, outcome.result)

    calls = [lossd_pb2.Call(gradient=bool(p.gradients), **_grpc_fields(p)) for p in problems]
    body = lossd_pb2.BatchRequest(calls=calls).SerializeToString()
    return Exchange(f"{_SERVICE}/Batch", body, check, calls=len(problems))


def grpc_empty(problem: Problem) -> Exchange:
    def check(reply: bytes) -> None:
        if reply:
            raise WrongReply("the empty handler's reply is not empty")

    return Exchange("/Empty/Call", grpc_unary(problem).body, check)


# The Open Inference Protocol. Triton Inference Server's model wants a leading batch axis, and lossd does not.


def oip_outputs(problem: Problem) -> list[str]:
    return ["value", *(f"gradients.{name}" for name in problem.gradients)]


def oip_inputs(client: ModuleType, problem: Problem, batch_axis: bool) -> list[Any]:
    """`client` is one of tritonclient's modules."""
    inputs = []
    for name, array in problem.inputs.items():
        array = array[None] if batch_axis else array
        inputs.append(client.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    return inputs


def oip_reply(problem: Problem, result: Any) -> tuple[float, dict[str, np.ndarray]]:
    """The value and the gradients in one of tritonclient's results."""
    gradients = {name: result.as_numpy(f"gradients.{name}") for name in problem.gradients}
    return result.as_numpy("value").item(), gradients


def _oip_tensors(problem: Problem, batch_axis: bool) -> list[dict[str, Any]]:
    lead = (1,) if batch_axis else ()
    return [
        {"name": name, "datatype": np_to_triton_dtype(array.dtype), "shape": lead + array.shape}
        for name, array in problem.inputs.items()
    ]


def _oip_exchange(problem: Problem, body: bytes, headers: dict[str, str]) -> Exchange:
    def check(reply: bytes) -> None:
        _, json_size = json.JSONDecoder().raw_decode(bytes(reply[: 1 << 16]).decode("latin-1"))
        result = tritonclient.http.InferResult.from_response_body(bytes(reply), header_length=json_size)
        problem.check(*oip_reply(problem, result))

    return Exchange(f"/v2/models/{problem.loss}/infer", body, check, headers)


def oip_json(problem: Problem, batch_axis: bool = False) -> Exchange:
    tensors = _oip_tensors(problem, batch_axis)
    inputs = [tensor | {"data": problem.inputs[tensor["name"]].ravel()} for tensor in tensors]
    return _oip_exchange(problem, _dumps({"inputs": inputs}), _JSON)


def oip_binary(problem: Problem, batch_axis: bool = False) -> Exchange:
    body, json_size = tritonclient.http.InferenceServerClient.generate_request_body(
        oip_inputs(tritonclient.http, problem, batch_axis),
        outputs=[tritonclient.http.InferRequestedOutput(name) for name in oip_outputs(problem)],
        parameters=problem.options,
    )
    return _oip_exchange(problem, body, {"Inference-Header-Content-Length": str(json_size)})


def oip_grpc(problem: Problem, batch_axis: bool = False) -> Exchange:
    messages = tritonclient.grpc.service_pb2

    def check(reply: bytes) -> None:
        result = tritonclient.grpc.InferResult(messages.ModelInferResponse.FromString(reply))
        problem.check(*oip_reply(problem, result))

    request = messages.ModelInferRequest(
        model_name=problem.loss,
        inputs=_oip_tensors(problem, batch_axis),
        outputs=[{"name": name} for name in oip_outputs(problem)],
        parameters={name: {"string_param": text} for name, text in _text_options(problem).items()},
        raw_input_contents=[array.tobytes() for array in problem.inputs.values()],
    )
    return Exchange("/inference.GRPCInferenceService/ModelInfer", request.SerializeToString(), check)
