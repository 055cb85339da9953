"""The routes under /v2."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from lossd_service.api.oip.models import DATATYPES, VERSION
from lossd_service.api.openapi import schemas
from lossd_service.api.openapi.operations import Json, body, success

TAG = "open inference protocol"
_RAW = "application/octet-stream"


class TensorMetadata(BaseModel):
    name: str
    datatype: str = Field(json_schema_extra={"enum": [*DATATYPES]})
    shape: list[int]


class InferenceTensor(TensorMetadata, extra="forbid"):
    data: list[Any] | None = Field(None, description="In row-major order, flat or nested.")
    parameters: dict[str, Any] | None = Field(None, description="`binary_data_size`, in place of `data`.")


class RequestedOutput(BaseModel, extra="forbid"):
    name: str = Field(
        description="A field of a call's reply, such as `value`, `terms` or `gradients.logits`."
    )
    parameters: dict[str, Any] | None = Field(None, description="`binary_data`: whether to send it raw.")


class InferenceRequest(BaseModel, extra="forbid"):
    inputs: list[InferenceTensor]
    outputs: list[RequestedOutput] | None = Field(None, description="By default `value`, `sum` and `count`.")
    parameters: dict[str, Any] | None = Field(None, description="The loss's options, and refs by input name.")
    id: str | None = None
    model_name: str | None = None
    model_version: str | None = None


class InferenceReply(BaseModel):
    model_name: str
    model_version: str
    id: str
    outputs: list[InferenceTensor]


class InferenceError(schemas.Fault):
    error: str = Field(description="The message.")


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class ModelConfig(BaseModel):
    name: str
    platform: str
    max_batch_size: Literal[0]
    input: list[dict[str, Any]]
    output: list[dict[str, Any]]


class Live(BaseModel):
    live: Literal[True]


class Ready(BaseModel):
    ready: Literal[True]


class ModelReady(Ready):
    name: str


_SERVER_ROUTES = [
    ("", "server_metadata", "The server's name and extensions", ServerMetadata),
    ("/health/live", "server_live", "Whether the server runs", Live),
    ("/health/ready", "server_ready", "Whether to send this server new calls", Ready),
]
_MODEL_ROUTES = [
    ("", "model_metadata", "A loss's usual inputs and outputs", ModelMetadata),
    ("/config", "model_config", "The same as Triton's model configuration", ModelConfig),
    ("/ready", "model_ready", "Whether the loss is served", ModelReady),
]
MODELS = [
    InferenceRequest,
    InferenceReply,
    InferenceError,
    *(it[-1] for it in _SERVER_ROUTES + _MODEL_ROUTES),
]
_EXAMPLE = {
    "inputs": [
        {"name": "prediction", "datatype": "FP64", "shape": [3], "data": [1, 2, 3]},
        {"name": "target", "datatype": "FP64", "shape": [3], "data": [3, 5, 1]},
    ],
    "outputs": [{"name": "value"}, {"name": "gradients.prediction"}],
}


def add_to(document: Json) -> None:
    def add(method: str, path: str, name: str, summary: str, responses: Json, **rest: Any) -> None:
        parameters = [
            {"name": part, "in": "path", "required": True, "schema": {"type": "string"}, "example": example}
            for part, example in (("name", "mse"), ("version", VERSION))
            if f"{{{part}}}" in path
        ]
        identity = f"oip_{name}{'_by_version' * ('{version}' in path)}"
        operation = {"operationId": identity, "tags": [TAG], "summary": summary, "parameters": parameters}
        document["paths"][f"/v2{path}"] = {method: operation | rest | {"responses": responses}}

    for path, name, summary, reply in _SERVER_ROUTES:
        add("get", path, name, summary, success(reply.__name__))
    for model in ("/models/{name}", "/models/{name}/versions/{version}"):
        for path, name, summary, reply in _MODEL_ROUTES:
            add("get", model + path, name, summary, success(reply.__name__))
        add(
            "post",
            f"{model}/infer",
            "infer",
            "Computes the outputs that are named",
            success("InferenceReply", _RAW),
            description="Raw tensors may follow the JSON, after `Inference-Header-Content-Length` bytes.",
            requestBody=body("InferenceRequest", {"For mse": _EXAMPLE}, _RAW),
        )
