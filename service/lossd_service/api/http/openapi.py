"""The OpenAPI document: FastAPI's own routes, and a schema and two routes for each loss."""

from itertools import accumulate
from types import GenericAlias
from typing import Annotated, Any, Literal, Union

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel, Field, create_model
from pydantic.json_schema import models_json_schema
from typing_extensions import TypeAliasType

from lossd import messages, safetensors
from lossd.tensors import MAX_AXES
from lossd_service.api.codecs.json import CONTENT_TYPE as JSON
from lossd_service.api.http import schemas
from lossd_service.engine import catalogue

_DESCRIPTION = """\
Send predictions and targets; get the exact loss and its gradient.

A call is one flat object of named inputs and options. For large tensors, send the inputs as a safetensors \
file with `Content-Type: application/x-safetensors`, and put options and refs in the query.
"""
_ERRORS = {
    "400": "A malformed body, or a bad shape, value or option.",
    "401": "No key, or a wrong one.",
    "403": "A request from another site's page to a server with no key.",
    "404": "An unknown loss or ref.",
    "413": "Past a limit, which the message names. Do not retry.",
    "503": "Overloaded or shutting down. Retry.",
    "504": "Past the caller's deadline or the server's timeout.",
    "507": "The store is full.",
}
_BINARY = {"schema": {"type": "string", "format": "binary"}}


class Ref(BaseModel, extra="forbid"):
    """A stored tensor."""

    ref: str = Field(pattern=schemas.REF_PATTERN)


def _nested(element: Any) -> list[Any]:
    """Lists of each depth, spelled out, because generators of typed clients fail on a recursive schema."""
    return [*accumulate(range(MAX_AXES), lambda inner, _: GenericAlias(list, inner), initial=element)][1:]


# Bodies are read by the JSON codec and checked by the engine. These types only describe them.
Number: Any = TypeAliasType("Number", float | Literal["Infinity", "-Infinity"])
Array: Any = TypeAliasType("Array", Union[Number, *_nested(Number)])
Element: Any = TypeAliasType("Element", Number | bool | None)
Tensor: Any = TypeAliasType("Tensor", Union[Number, bool, *_nested(Element), Ref])


class Result(BaseModel):
    """A loss and its derivatives. Adding `sum` and `count` over batches gives a data set's exact loss."""

    value: Number = Field(description="The loss.")
    sum: Number = Field(description="The weighted sum of the terms, unscaled.")
    count: Number = Field(description="The mean's denominator: the sum of the weights.")
    penalty: Number | None = Field(None, description="With `l1` or `l2`: the part of `value` that they add.")
    terms: Array | None = Field(None, description="With `reduction: none`: the weighted terms.")
    gradients: dict[str, Array] | None = Field(None, description="Of `value`, by input name.")
    hessians: dict[str, Array] | None = Field(None, description="The second derivative's diagonal.")


class BatchCall(BaseModel, extra="allow"):
    """The name of a loss beside its inputs and options."""

    loss: str
    gradient: bool | None = False


class Batch(BaseModel, extra="forbid"):
    calls: Annotated[list[BatchCall], Field(max_length=messages.MAX_CALLS)]


class BatchResults(BaseModel):
    results: list[Result | schemas.Error] = Field(description="One for each call, in order.")


def describe_api(app: FastAPI, needs_key: bool) -> dict[str, Any]:
    document = get_openapi(title="lossd", version=app.version, description=_DESCRIPTION, routes=app.routes)
    losses = [catalogue.describe(name) for name in catalogue.names()]
    calls = {loss["name"]: _call_model(loss) for loss in losses}
    models: list[type[BaseModel]] = [Result, Batch, BatchResults, schemas.Error, *calls.values()]
    _, described = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )
    components = document["components"]
    components["schemas"] |= described["$defs"]
    for unused in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(unused, None)
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"key": []}] if needs_key else [{}, {"key": []}]

    upload = {"type": "object", "additionalProperties": _ref("Tensor"), "minProperties": 1}
    document["paths"]["/v1/tensors"]["post"]["requestBody"] = _body(
        {"schema": upload, "example": {"target": [3, 5, 1]}}, safetensors.CONTENT_TYPE
    )
    paths = {}
    for loss in losses:
        for kind in ("loss", "gradient") if loss["differentiable"] else ("loss",):
            paths[f"/v1/{kind}/{loss['name']}"] = {"post": _loss_operation(loss, kind, calls[loss["name"]])}
    paths["/v1/batch"] = {"post": _batch_operation(losses[0])}
    document["paths"] = paths | document["paths"]
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            _add_errors(path, method, operation)
    return document


def _call_model(loss: dict[str, Any]) -> type[BaseModel]:
    always = set.intersection(*map(set, loss["forms"]))
    if loss["linear"]:
        always.discard(loss["inputs"][0]["name"])
    inputs: dict[str, Any] = {
        entry["name"]: (Tensor, Field(description=entry["description"]))
        if entry["name"] in always
        else (Tensor | None, Field(None, description=entry["description"]))
        for entry in loss["inputs"]
    }
    forms = "; or ".join(", ".join(f"`{name}`" for name in form) for form in loss["forms"])
    return create_model(
        loss["name"].title().replace("_", "") + "Call",
        __base__=catalogue.options_model(loss["name"]),
        __doc__=f"Needs {forms}.",
        **inputs,
    )


def _loss_operation(loss: dict[str, Any], kind: str, model: type[BaseModel]) -> dict[str, Any]:
    what = "the value" if kind == "loss" else "the value and its gradients"
    call = {"schema": _ref(model.__name__), "example": loss["example"]}
    return {
        "operationId": f"{kind}_{loss['name']}",
        "tags": [loss["family"]],
        "summary": f"{loss['name']}: {what}",
        "description": f"{loss['summary']}\n\n`{loss['formula'].replace('`', '')}`",
        "requestBody": _body(call, safetensors.CONTENT_TYPE),
        "responses": _success("Result", safetensors.CONTENT_TYPE),
    }


def _batch_operation(loss: dict[str, Any]) -> dict[str, Any]:
    example = {"calls": [{"loss": loss["name"], **loss["example"]}]}
    return {
        "operationId": "batch",
        "tags": ["batches"],
        "summary": "Many calls in one request",
        "description": "A bad call fails alone. The binary form is gRPC's `BatchRequest` and its reply.",
        "requestBody": _body({"schema": _ref("Batch"), "example": example}, messages.CONTENT_TYPE),
        "responses": _success("BatchResults", messages.CONTENT_TYPE),
    }


def _add_errors(path: str, method: str, operation: dict[str, Any]) -> None:
    responses = operation["responses"]
    responses.pop("422", None)
    if path in ("/healthz", "/readyz"):
        operation["security"] = []
        return
    statuses = ["401", "403"]
    if method == "post" or "{" in path:
        statuses += ["400", "404"]
    if method == "post":
        statuses += ["413", "503", "504", *(["507"] if path == "/v1/tensors" else [])]
    for status in sorted(statuses):
        responses[status] = {"description": _ERRORS[status], "content": {JSON: {"schema": _ref("Error")}}}


def _ref(name: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{name}"}


def _body(as_json: dict[str, Any], binary_type: str) -> dict[str, Any]:
    return {"required": True, "content": {JSON: as_json, binary_type: _BINARY}}


def _success(schema: str, binary_type: str) -> dict[str, Any]:
    return {
        "200": {"description": "Success.", "content": {JSON: {"schema": _ref(schema)}, binary_type: _BINARY}}
    }
