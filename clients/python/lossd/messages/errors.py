"""Errors as protobuf messages, and as the trailing metadata of a failed RPC."""

from collections.abc import Mapping

from lossd.errors import LossdError, from_description
from lossd.v1 import lossd_pb2 as pb

FIELD_KEY, INDEX_KEY, REF_KEY = "lossd-field-bin", "lossd-index", "lossd-ref-bin"
_LONGEST = 256  # characters of a caller's text; gRPC limits the size of metadata


def describe_error(error: LossdError) -> pb.Error:
    return pb.Error(
        code=error.code, message=error.message, field=error.field, index=_signed(error), ref=error.ref
    )


def read_error(error: pb.Error) -> LossdError:
    return from_description({field.name: getattr(error, field.name) for field in error.DESCRIPTOR.fields})


def error_trailers(error: LossdError) -> list[tuple[str, str | bytes]]:
    texts = {FIELD_KEY: error.field, REF_KEY: error.ref}
    trailers: list[tuple[str, str | bytes]] = [
        (key, text[:_LONGEST].encode(errors="replace")) for key, text in texts.items() if text is not None
    ]
    return [*trailers, (INDEX_KEY, ",".join(map(str, _signed(error))))] if error.index else trailers


def read_trailers(code: str, message: str, trailers: Mapping[str, str | bytes]) -> LossdError:
    field, index, ref = (
        it.decode(errors="replace") if isinstance(it := trailers.get(key, ""), bytes) else it
        for key in (FIELD_KEY, INDEX_KEY, REF_KEY)
    )
    places = [int(at) for at in index.split(",") if at]
    return from_description({"code": code, "message": message, "field": field, "index": places, "ref": ref})


def _signed(error: LossdError) -> list[int]:
    return [-1 if at is None else at for at in error.index or ()]
