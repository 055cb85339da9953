"""Calls and batches as JSON."""

from lossd.errors import LossdError
from lossd.result import Outcome, Result
from lossd.tensors import Buffer
from lossd_service.api.calls import Calls, Codec
from lossd_service.api.codecs import json_requests
from lossd_service.api.codecs.json_replies import encode_error, encode_result

CONTENT_TYPE = "application/json"
REQUEST_COST = 6  # the text, a copy of it, and 8 bytes for a number as short as "0,"
REPLY_COST = 8  # the array, and its text twice

decode_call = json_requests.decode_fields


def encode_reply(result: Result) -> list[Buffer]:
    return [encode_result(result)]


class JsonBatch(Codec):
    is_json = True
    request_cost, reply_cost = REQUEST_COST, REPLY_COST

    def decode(self, body: Buffer) -> Calls:
        return json_requests.decode_batch(body)

    def encode(self, outcomes: list[Outcome]) -> list[Buffer]:
        results = [encode_error(it) if isinstance(it, LossdError) else encode_result(it) for it in outcomes]
        return [b'{"results":[', b",".join(results), b"]}"]
