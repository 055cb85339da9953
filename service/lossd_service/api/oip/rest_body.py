"""The JSON of an inference request, checked by pydantic. Lists of numbers become arrays."""

import json
from typing import Annotated, Any, NotRequired

import numpy as np
import pydantic
import simdjson
from typing_extensions import TypedDict

from lossd.errors import InvalidArgument
from lossd_service.api.oip.inference import MAX_NAME_LENGTH, MAX_TENSORS
from lossd_service.api.rest.json_calls import array_of

_STRICT = pydantic.ConfigDict(extra="forbid", strict=True)
_FEW = pydantic.Field(max_length=MAX_TENSORS)
_Name = Annotated[str, pydantic.Field(max_length=MAX_NAME_LENGTH)]
_Parameters = Annotated[dict[_Name, Any], _FEW] | None
_FLOAT64, _INT64 = np.dtype(np.float64), np.dtype(np.int64)


@pydantic.with_config(_STRICT)
class Input(TypedDict):
    name: _Name
    datatype: _Name
    shape: Annotated[list[int], _FEW]
    data: NotRequired[Any]
    parameters: NotRequired[_Parameters]


@pydantic.with_config(_STRICT)
class Output(TypedDict):
    name: _Name
    parameters: NotRequired[_Parameters]


@pydantic.with_config(_STRICT)
class Request(TypedDict):
    inputs: Annotated[list[Input], _FEW]
    outputs: NotRequired[Annotated[list[Output], _FEW] | None]
    parameters: NotRequired[_Parameters]
    id: NotRequired[Annotated[str, pydantic.Field(max_length=64 << 10)] | None]
    # KServe's own client repeats these from the path.
    model_name: NotRequired[_Name | None]
    model_version: NotRequired[_Name | None]


_validate = pydantic.TypeAdapter(Request).validator.validate_python


def parse_request(text: bytes) -> Request:
    """Each input's `data`, if it has any, comes back as an array."""
    try:
        return _quick(text)
    except (ValueError, TypeError, RuntimeError, LookupError, AttributeError):
        return _thorough(text)


def _quick(text: bytes) -> Request:
    """Takes flat lists of plain numbers, with no Python object for each. It raises for anything else."""
    document: Any = simdjson.Parser().parse(text)
    if len(document) > MAX_TENSORS or len(document["inputs"]) > MAX_TENSORS:
        raise ValueError
    request = {key: _plain(document[key]) for key in document if key != "inputs"}
    request["inputs"] = inputs = []
    lists = 1 + (type(request.get("outputs")) is list)
    for tensor in document["inputs"]:
        if len(tensor) > len(Input.__annotations__):
            raise ValueError
        inputs.append(fields := {key: _plain(tensor[key]) for key in tensor if key != "data"})
        lists += 1
        if len(fields) < len(tensor):
            kind, dtype = ("i", _INT64) if "INT" in fields["datatype"] else ("d", _FLOAT64)
            fields["data"] = np.frombuffer(tensor["data"].as_buffer(of_type=kind), dtype)
            lists += 1
    if lists != len(text) - len(text.replace(b"[", b"")):  # `as_buffer` flattens even ragged lists
        raise ValueError
    return _validate(request)


def _plain(value: Any) -> Any:
    kind = type(value)
    return (
        value.as_list() if kind is simdjson.Array else value.as_dict() if kind is simdjson.Object else value
    )


def _thorough(text: bytes) -> Request:
    try:
        request: Request = _validate(json.loads(text))
    except pydantic.ValidationError as invalid:
        problem = invalid.errors(include_input=False, include_url=False)[0]
        place = "".join(f"[{it}]" if type(it) is int else f".{it:.80}" for it in problem["loc"])
        raise InvalidArgument(f"{place[1:] or 'the request'}: {problem['msg']}") from None
    except (ValueError, RecursionError) as error:
        advice = "if raw tensors follow it, give its length in the header Inference-Header-Content-Length"
        raise InvalidArgument(f"the request is not valid JSON ({error}); {advice}") from None
    for tensor in request["inputs"]:
        if (data := tensor.pop("data", None)) is not None:
            tensor["data"] = array_of(data if type(data) is list else [data], tensor["name"])
    return request
