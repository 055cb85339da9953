"""The one thing that differs between wire formats: bytes to calls, and outcomes to bytes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from lossd import messages
from lossd.errors import LossdError
from lossd.messages import WireCall
from lossd.result import Outcome, Result
from lossd.tensors import Buffer


class Form(ABC):
    """The format of one request and its reply. For a large one, both methods run on a thread."""

    content_type: str
    headers: tuple[tuple[bytes, bytes], ...] = ()  # any others that the reply has over HTTP
    is_json = False
    takes_compressed = False
    only_views = False  # neither method touches a tensor's elements, so neither needs the thread
    data_start = 0  # a place in the body that is best kept aligned, so that no tensor needs a copy
    request_cost = 1  # bytes of memory for each byte of the request
    reply_cost = 1  # and for each byte of the arrays in the reply
    timeout = 0.0  # seconds, if `decode` finds a caller's deadline in the body

    @staticmethod
    def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Makes each array of a large reply."""
        return np.empty(shape, dtype)

    @abstractmethod
    def decode(self, body: Buffer) -> Sequence[WireCall | LossdError]:
        """The calls. An error in a call's place fails it alone, and a raised one fails the request."""

    @abstractmethod
    def encode(self, outcomes: list[Outcome]) -> list[Buffer]:
        """The reply in pieces, from one outcome for each call. A raised error is the reply instead."""


def only(outcomes: list[Outcome]) -> Result:
    """The result of a request that is one call."""
    outcome = outcomes[0]
    if isinstance(outcome, LossdError):
        raise outcome
    return outcome


class ProtobufBatch(Form):
    """A `BatchRequest` or a `StreamRequest`, which travel over both transports."""

    content_type = messages.CONTENT_TYPE
    id = 0

    def decode(self, body: Buffer) -> Sequence[WireCall | LossdError]:
        calls, self.id, self.timeout = messages.decode_batch(body)
        self._listed = [not isinstance(call, LossdError) and call.listed for call in calls]
        if any(self._listed):
            self.reply_cost += 4  # half-precision numbers are listed as doubles
        return calls

    def encode(self, outcomes: list[Outcome]) -> list[Buffer]:
        return messages.encode_outcomes(outcomes, self._listed, self.id)
