"""Descriptions of losses and of stored tensors, to and from their messages."""

from typing import Any

from google.protobuf import json_format

from lossd.tensors import Ref, StoredTensor
from lossd.v1 import lossd_pb2 as pb


def describe_losses(losses: list[dict[str, Any]]) -> pb.ListLossesResponse:
    return json_format.ParseDict({"losses": losses}, pb.ListLossesResponse(), ignore_unknown_fields=True)


def read_losses(response: pb.ListLossesResponse) -> list[dict[str, Any]]:
    return [json_format.MessageToDict(loss, preserving_proto_field_name=True) for loss in response.losses]


def describe_stored(tensor: StoredTensor) -> pb.StoredTensor:
    return pb.StoredTensor(ref=tensor.ref, dtype=tensor.dtype, shape=tensor.shape, temporary=tensor.temporary)


def read_stored(tensor: pb.StoredTensor) -> StoredTensor:
    return StoredTensor(Ref(tensor.ref), tensor.dtype, tuple(tensor.shape), tensor.temporary)
