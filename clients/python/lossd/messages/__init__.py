"""Calls, results and errors as the protobuf messages of `lossd.v1`."""

from lossd.messages.calls import (
    MAX_CALLS,
    WireBatch,
    WireCall,
    batch_pieces,
    decode_batch,
    decode_call,
    encode_batch,
    encode_call,
)
from lossd.messages.descriptions import describe_losses, describe_stored, read_losses, read_stored
from lossd.messages.errors import FIELD_KEY, error_trailers, read_trailers
from lossd.messages.fits import decode_fit, encode_fit, fit_from_tensors, fit_tensors
from lossd.messages.results import decode_outcome, decode_outcomes, encode_outcomes, encode_result
from lossd.messages.tensor import from_values

SERVICE = "lossd.v1.LossService"
CONTENT_TYPE = "application/x-protobuf"  # a `BatchRequest` or its reply as the body of POST /v1/batch

__all__ = [
    "CONTENT_TYPE",
    "FIELD_KEY",
    "MAX_CALLS",
    "SERVICE",
    "WireBatch",
    "WireCall",
    "batch_pieces",
    "decode_batch",
    "decode_call",
    "decode_fit",
    "decode_outcome",
    "decode_outcomes",
    "describe_losses",
    "describe_stored",
    "encode_batch",
    "encode_call",
    "encode_fit",
    "encode_outcomes",
    "encode_result",
    "error_trailers",
    "fit_from_tensors",
    "fit_tensors",
    "from_values",
    "read_losses",
    "read_stored",
    "read_trailers",
]
