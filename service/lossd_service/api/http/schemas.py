"""The bodies of the REST interface, as OpenAPI describes them."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from lossd.tensors import DTYPES

REF_PATTERN = "^sha256:[0-9a-f]{64}$"


class ErrorDetail(BaseModel):
    code: Literal[
        "INVALID_ARGUMENT",
        "UNAUTHENTICATED",
        "PERMISSION_DENIED",
        "NOT_FOUND",
        "RESOURCE_EXHAUSTED",
        "UNAVAILABLE",
        "DEADLINE_EXCEEDED",
        "INTERNAL",
    ]
    message: str
    field: str | None = Field(None, description="The input or option at fault, if there is one.")


class Error(BaseModel):
    error: ErrorDetail


class InputDescription(BaseModel):
    name: str
    description: str
    required: bool
    differentiable: bool
    kind: str = Field(description="`term`, `row` (it has a class or vector axis), `label` or `shared`.")


class OptionDescription(BaseModel):
    name: str
    type: str
    default: Any
    required: bool
    choices: list[Any] | None
    description: str


class LossDescription(BaseModel):
    name: str
    family: str
    summary: str
    formula: str
    differentiable: bool
    hessian: bool = Field(description="Whether it takes the option `hessian`.")
    linear: bool = Field(description="Whether `features` and `coefficients` may replace the model's output.")
    term: str = Field(description="What a term spans: `element`, `row`, `example` or the whole `call`.")
    root: bool = Field(description="Whether `value` is the square root of the mean.")
    forms: list[list[str]] = Field(description="The sets of required inputs, the usual one first.")
    inputs: list[InputDescription]
    options: list[OptionDescription]
    example: dict[str, Any] = Field(description="A call that works.")


class LossList(BaseModel):
    losses: list[LossDescription]


class StoredTensor(BaseModel):
    ref: str = Field(pattern=REF_PATTERN)
    dtype: str = Field(json_schema_extra={"enum": [*DTYPES]})
    shape: list[int]
    temporary: bool = Field(description="Whether it may be dropped when the store needs room.")


class StoredTensors(BaseModel):
    tensors: dict[str, StoredTensor] = Field(description="By the names that they were sent under.")


class TensorList(BaseModel):
    tensors: list[StoredTensor]


class Info(BaseModel, extra="allow"):
    version: str
    devices: list[str]
    workers: int
    limits: dict[str, int | float] = Field(description="By flag. Sizes are in bytes and times in seconds.")


class Status(BaseModel):
    status: Literal["ok", "draining"]
