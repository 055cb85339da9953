"""The forms that calls take over REST, and how a request chooses one."""

from collections.abc import Sequence
from functools import lru_cache
from urllib.parse import parse_qsl

from lossd import messages, safetensors
from lossd.errors import InvalidArgument, LossdError
from lossd.messages import WireCall
from lossd.result import Outcome
from lossd.tensors import Buffer
from lossd_service.api.form import Form, ProtobufBatch, only
from lossd_service.api.rest import json_calls
from lossd_service.api.rest.json_replies import encode_error, encode_result

JSON = "application/json"
JSON_REQUEST_COST = 6  # the text, a copy of it, and 8 bytes for a number as short as "0,"
JSON_REPLY_COST = 8  # the array, and its text twice
_JSON_BYTES, _SAFETENSORS_BYTES = JSON.encode(), safetensors.CONTENT_TYPE.encode()
_PROTOBUF_BYTES = messages.CONTENT_TYPE.encode()


def is_safetensors(content_type: bytes) -> bool:
    return content_type.lower().startswith(_SAFETENSORS_BYTES)


class OneCall(Form):
    """A JSON object or a safetensors file, with further options and refs in the query."""

    def __init__(self, loss: str, gradient: bool, query: bytes, content_type: bytes, accept: bytes) -> None:
        self._loss, self._gradient, self._query = loss, gradient, _parse_query(query)
        self.is_json = not is_safetensors(content_type)
        replies_json = _accepts_json(accept, self.is_json)
        self.request_cost = JSON_REQUEST_COST if self.is_json else 1
        self.reply_cost = JSON_REPLY_COST if replies_json else 1
        self.only_views = not (self.is_json or replies_json)
        self.content_type = JSON if replies_json else safetensors.CONTENT_TYPE

    def decode(self, body: Buffer) -> Sequence[WireCall | LossdError]:
        fields: json_calls.Fields = (
            json_calls.decode_fields(body) if self.is_json else (safetensors.decode(body), {})
        )
        tensors, options = fields
        for name in self._query:
            if name in tensors or options.get(name) is not None:
                raise InvalidArgument(f"{name[:80]} is given both in the body and in the query", name[:80])
            options[name] = self._query[name]
        return (WireCall(self._loss, self._gradient, tensors, options, False),)

    def encode(self, outcomes: list[Outcome]) -> list[Buffer]:
        if self.content_type is JSON:
            return [encode_result(only(outcomes))]
        return safetensors.encode(safetensors.from_result(only(outcomes)))


one_call = lru_cache(maxsize=256)(OneCall)  # it keeps nothing of a request, so many can share it


class JsonBatch(Form):
    content_type = JSON
    is_json = True
    request_cost = JSON_REQUEST_COST
    reply_cost = JSON_REPLY_COST

    def decode(self, body: Buffer) -> Sequence[WireCall | LossdError]:
        return json_calls.decode_batch(body)

    def encode(self, outcomes: list[Outcome]) -> list[Buffer]:
        results = [encode_error(o) if isinstance(o, LossdError) else encode_result(o) for o in outcomes]
        return [b'{"results":[', b",".join(results), b"]}"]


def batch_form(query: bytes, content_type: bytes) -> Form:
    if query:
        raise InvalidArgument("a batch takes no query; each call has its own options")
    if content_type.lower().startswith(_PROTOBUF_BYTES):
        return ProtobufBatch()
    if is_safetensors(content_type):
        raise InvalidArgument(f"a batch is {JSON} or {messages.CONTENT_TYPE}; safetensors holds one call")
    return JsonBatch()


def _accepts_json(accept: bytes, otherwise: bool) -> bool:
    accept = accept.lower()
    as_json, as_binary = _JSON_BYTES in accept, _SAFETENSORS_BYTES in accept
    return otherwise if as_json == as_binary else as_json


def _parse_query(query: bytes) -> dict[str, str]:
    options: dict[str, str] = {}
    for name, value in parse_qsl(query.decode(errors="replace"), keep_blank_values=True):
        if name == "wrt" and name in options:
            value = f"{options[name]},{value}"
        elif name in options:
            raise InvalidArgument(f"{name[:80]} is given twice in the query", name[:80])
        options[name] = value
    return options
