"""The messages of protos/inference, in a private pool: tritonclient has them in the default one."""

from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_files = descriptor_pb2.FileDescriptorSet.FromString(
    (resources.files(__package__) / "inference.binpb").read_bytes()
)
FILE = descriptor_pool.DescriptorPool().AddSerializedFile(_files.file[0].SerializeToString())
SERVICE = FILE.services_by_name["GRPCInferenceService"].full_name


def message(name: str) -> Any:
    return message_factory.GetMessageClass(FILE.pool.FindMessageTypeByName(f"{FILE.package}.{name}"))
