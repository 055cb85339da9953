"""The forms that calls take over gRPC."""

from collections.abc import Sequence

from lossd import messages
from lossd.errors import LossdError
from lossd.messages import WireCall
from lossd.result import Outcome
from lossd.tensors import Buffer
from lossd_service.api.form import Form, ProtobufBatch, only
from lossd_service.api.grpc import replies
from lossd_service.api.grpc.transfers import MESSAGE_COST


class Message(Form):
    """A request and a reply that are each one message."""

    request_cost = reply_cost = MESSAGE_COST
    empty = staticmethod(replies.empty)


class OneCall(Message):
    """A `LossRequest` or a `GradientRequest`."""

    only_views = True

    def __init__(self, gradient: bool) -> None:
        self._gradient = gradient

    def decode(self, body: Buffer) -> Sequence[WireCall | LossdError]:
        call = messages.decode_call(body)
        call.gradient, self._listed = self._gradient, call.listed
        return (call,)

    def encode(self, outcomes: list[Outcome]) -> list[Buffer]:
        return messages.encode_result(only(outcomes), self._listed)


class ManyCalls(Message, ProtobufBatch):
    """A `BatchRequest` or a `StreamRequest`."""
