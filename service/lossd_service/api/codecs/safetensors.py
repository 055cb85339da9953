"""A call's inputs and a result's outputs as safetensors files, whose tensors are viewed in place."""

from typing import Any

from lossd import messages, safetensors
from lossd.result import Fit, Result
from lossd.tensors import Buffer

CONTENT_TYPE = safetensors.CONTENT_TYPE
REQUEST_COST = REPLY_COST = 1
LIST_SIZE = 0


def is_named_in(header: bytes) -> bool:
    return CONTENT_TYPE.encode() in header.lower()


def decode_call(body: Buffer) -> tuple[dict[str, Any], dict[str, Any]]:
    return safetensors.decode(body), {}


def encode_result(result: Result) -> list[Buffer]:
    return safetensors.encode(safetensors.from_result(result))


def encode_fit(fit: Fit) -> list[Buffer]:
    return safetensors.encode(messages.fit_tensors(fit))
