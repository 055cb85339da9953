"""The route that fits a linear model, for each loss that has one."""

from pydantic import BaseModel, Field

from lossd import safetensors
from lossd_service.api.openapi.calls import Array, Number, request_schema, title_of
from lossd_service.api.openapi.operations import Json, body, success
from lossd_service.engine import catalogue

_NEEDS = "Needs `features`, dense or sparse. `coefficients` and `intercept` are an optional start."


class Fitted(BaseModel):
    coefficients: Array
    intercept: Array | None = Field(None, description="If one was fitted.")
    value: Number = Field(description="The minimum, with its penalty.")
    penalty: Number | None = Field(None, description="The part of `value` that `l1` and `l2` add.")
    iterations: int


def add_to(document: Json) -> None:
    for loss in map(catalogue.describe, catalogue.names()):
        if not loss["fit"]:
            continue
        name, title = loss["name"], f"{title_of(loss)}Fit"
        outputs = {form[0] for form in loss["forms"]}
        schema = request_schema(loss, catalogue.fit_options_model(name), outputs, _NEEDS)
        document["components"]["schemas"][title] = schema
        operation = {
            "operationId": f"fit_{name}",
            "tags": [loss["family"]],
            "summary": f"{name}: the linear model that minimises it",
            "description": "A reply is a minimum. A fit that cannot reach one is an error that says why.",
            "requestBody": body(title, {"With a ridge": _example(loss)}, safetensors.CONTENT_TYPE),
            "responses": success("Fitted", safetensors.CONTENT_TYPE),
        }
        document["paths"][f"/v1/fit/{name}"] = {"post": operation}


def _example(loss: Json) -> Json:
    rest = dict(loss["example"])
    output = rest.pop(loss["forms"][0][0])
    if "target" not in rest and isinstance(output[0], list):  # then only a start shows the model's shape
        rest |= {"coefficients": [[0.1 * at, 0] for at in range(len(output[0]))], "fit_intercept": False}
    if any(option["name"] == "squared" for option in loss["options"]):  # which smooths a hinge
        rest["squared"] = True
    return {"features": [[1 + row, 2 - row / 2] for row in range(len(output))], **rest, "l2": 0.1}
