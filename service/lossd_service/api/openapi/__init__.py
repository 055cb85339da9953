"""The OpenAPI document: FastAPI's own routes, and those that it does not see."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from lossd_service.api.openapi import calls, fits, oip, runs, schemas
from lossd_service.api.openapi.operations import add_errors

_DESCRIPTION = """\
Send predictions and targets; get the exact loss and its gradient. Keep them in a run, and get a report.

A call is one flat object of named inputs and options. For large tensors, send the inputs as a safetensors \
file with `Content-Type: application/x-safetensors`, and put options and refs in the query.
"""
# These come first on /docs, and the many families of losses after them.
_TAGS = {
    "catalogue": "What each loss takes",
    "batches": "Many calls in one request",
    "stored tensors": "Sent once, and then named by a ref",
    runs.TAG: "A model's losses row by row, and reports on them",
    oip.TAG: "The Open Inference Protocol, as Triton and KServe speak it. Each loss is a model",
    "operations": "Health, limits and metrics",
}


def describe_api(app: FastAPI, needs_key: bool) -> dict[str, Any]:
    tags = [{"name": name, "description": description} for name, description in _TAGS.items()]
    document = get_openapi(
        title="lossd", version=app.version, description=_DESCRIPTION, routes=app.routes, tags=tags
    )
    models: list[Any] = [schemas.Error, *calls.MODELS, fits.Fitted, *runs.MODELS, *oip.MODELS]
    _, described = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )
    components = document["components"]
    components["schemas"] |= described["$defs"]
    for unused in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(unused, None)
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"key": []}] if needs_key else [{}, {"key": []}]

    for part in (calls, fits, runs, oip):
        part.add_to(document)
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            add_errors(path, method, operation)
    return document
