"""The exact loss of a data set that comes in batches."""

import re
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from lossd.client.arrays import to_array, to_torch
from lossd.client.cutting import Cutter, Piece
from lossd.client.request import Fields, Request
from lossd.client.session import Session, Steps
from lossd.client.tally import Tally
from lossd.client.temporary import TemporaryTensors as Loans
from lossd.errors import InvalidArgument, LossdError, ResourceExhausted, Unavailable
from lossd.result import Outcome, Result

_PIECE_SIZE = 4 << 20
_WINDOW = 8 * _PIECE_SIZE  # bytes in flight
_SMALL_PIECE_SHARE = _WINDOW // 64
_WORTH_STORING = 1 << 20  # a shared input this large is sent once, not with every piece
_INDEXED = re.compile(r"(\w+)\[([\d:, ]+)\]")


class _Sent(NamedTuple):
    batch: int
    piece: Piece
    loans: Loans | None
    share: int  # of the window
    future: Future[list[Outcome]]
    is_alone: bool = False


class Evaluation:
    """Feed it batches, then finish it. Each piece's result is added once, however often it was sent."""

    def __init__(
        self, client: Any, session: Session, description: Mapping[str, Any], fields: Mapping[str, Any]
    ) -> None:
        self._client = client
        self._session, self._loss = session, description["name"]
        defaults = {option["name"]: option["default"] for option in description["options"]}
        self._option_names = defaults.keys()
        self._common = Fields(fields)
        self._options = dict(self._common.options)
        for name in defaults.keys() & self._common.tensors.keys():  # such as scale=np.float32(2)
            self._options[name] = str(np.asarray(self._common.tensors.pop(name)).tolist())
        self._cutter = Cutter(description, defaults | self._options)
        self._tally = Tally(description["root"], defaults | self._options)
        self._common_loans: Loans | None = None
        self._devices = dict(self._common.devices)
        self._in_flight: deque[_Sent] = deque()
        self._window, self._taken = _WINDOW, 0
        self._piece_size = _PIECE_SIZE
        self._batches = 0

    def feed(self, batch: Mapping[str, Any]) -> Steps[None]:
        number, self._batches = self._batches, self._batches + 1
        with _blaming(number):
            tensors = self._read(batch)
        loans = yield from self._store_shared(tensors)
        for piece in self._cutter.cut(Piece(tensors), self._piece_size):
            while self._in_flight and (self._taken >= self._window or self._in_flight[0].future.done()):
                yield from self._settle_oldest()
            for name, tensor in piece.tensors.items():  # the caller may fill the same buffers again
                if isinstance(tensor, np.ndarray) and not (loans and name in loans.refs):
                    piece.tensors[name] = tensor.copy()
            self._in_flight.append(self._send(number, piece, loans))

    def finish(self) -> Steps[Result]:
        while self._in_flight:
            yield from self._settle_oldest()
        result = self._tally.result(self._batches)
        if result.terms is not None and self._devices:
            result.terms = to_torch(result.terms, next(iter(self._devices.values())))
        return result

    def close(self) -> None:
        """Breaks off what is still in flight."""
        for sent in self._in_flight:
            sent.future.cancel()

    def _read(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if not hasattr(batch, "items"):
            example = '{"prediction": p, "target": t}'
            raise InvalidArgument(
                f"a batch is a dict of inputs, such as {example}, not a {type(batch).__name__}"
            )
        fields = Fields(batch)
        tensors = self._common.tensors | fields.tensors
        for name, value in batch.items():
            if name in self._option_names and value is not None:
                raise InvalidArgument(
                    f"{name} holds for the whole data set: pass it to evaluate itself", name
                )
            if value is not None and (name in self._common.tensors or name in self._options):
                raise InvalidArgument(f"{name} is given both in the batch and to evaluate", name)
        tensors.update((name, to_array(batch[name], name)) for name, _ in fields.options)
        self._devices |= fields.devices
        return tensors

    def _store_shared(self, tensors: dict[str, Any]) -> Steps[Loans | None]:
        large = {
            name: tensor
            for name, tensor in tensors.items()
            if self._cutter.is_shared(name) and getattr(tensor, "nbytes", 0) >= _WORTH_STORING
        }
        if not large:
            return None
        if not large.keys() <= self._common.tensors.keys():
            return (yield self._session.spawn(Loans, self._client, large))
        if self._common_loans is None:
            self._common_loans = yield self._session.spawn(Loans, self._client, large)
        return self._common_loans

    def _send(self, batch: int, piece: Piece, loans: Loans | None) -> _Sent:
        fields = piece.tensors | self._options
        if loans is None:
            with _blaming(batch):
                request = Request(self._loss, False, fields)
            future = self._session.submit(request)
            share = _SMALL_PIECE_SHARE if request.is_small else max(request.size, _PIECE_SIZE)
        else:
            future, share = self._session.spawn(self._call_with, loans, fields), _PIECE_SIZE
        self._taken += share
        return _Sent(batch, piece, loans, share, future)

    def _call_with(self, loans: Loans, fields: Mapping[str, Any]) -> list[Outcome]:
        try:
            return [loans.call(self._loss, False, fields)]
        except LossdError as error:
            return [error]

    def _settle_oldest(self) -> Steps[None]:
        sent = self._in_flight[0]
        (outcome,) = sent.future.result() if sent.future.done() else (yield sent.future)
        self._in_flight.popleft()
        self._taken -= sent.share
        if isinstance(outcome, Result):
            with _blaming(sent.batch):
                self._tally.add(outcome, is_whole_rows=len(sent.piece.origin) <= 1)
        elif isinstance(outcome, ResourceExhausted):
            self._send_smaller(sent, outcome)
        elif isinstance(outcome, Unavailable) and self._session.retries and not sent.is_alone:
            yield from self._send_alone(sent)
        else:
            raise self._locate(outcome, sent)

    def _send_smaller(self, sent: _Sent, refusal: ResourceExhausted) -> None:
        """This server's limits are lower than our pieces."""
        self._piece_size = min(self._piece_size, self._cutter.size(sent.piece.tensors) // 2)
        smaller = list(self._cutter.cut(sent.piece, self._piece_size))
        if len(smaller) == 1:
            shapes = [
                f"{name} {np.shape(tensor) or ''}".strip() for name, tensor in sent.piece.tensors.items()
            ]
            message = f"{self._loss} of {', '.join(shapes)} cannot be cut, and {refusal.message}"
            raise self._locate(ResourceExhausted(message), sent)
        self._in_flight.extendleft(self._send(sent.batch, piece, sent.loans) for piece in reversed(smaller))

    def _send_alone(self, sent: _Sent) -> Steps[None]:
        """Our own slow pieces may be what keeps the server full for longer than the retries last."""
        self._window //= 2
        for other in self._in_flight:
            yield other.future
        self._in_flight.appendleft(self._send(sent.batch, sent.piece, sent.loans)._replace(is_alone=True))
        yield from self._settle_oldest()

    def _locate(self, error: LossdError, sent: _Sent) -> LossdError:
        """The error with its batch and row, and with its index counted in the batch, not in the piece."""
        place, message = f"batch {sent.batch}", error.message
        match = _INDEXED.match(message)
        if match and not self._cutter.is_shared(match[1]):
            index = match[2].split(", ")
            axes = [self._cutter.input_axis(sent.piece.tensors, match[1], k) for k in range(len(index))]
            for axis, start in zip(axes, sent.piece.origin, strict=False):
                if axis < len(index) and index[axis].isdigit():
                    index[axis] = str(int(index[axis]) + start)
            message = f"{match[1]}[{', '.join(index)}]{message[match.end() :]}"
            place += f", row {index[min(axes[0], len(index) - 1)]}"
        elif sent.piece.origin and not match:
            place += f", in the piece cut at row {sent.piece.origin[0]}"
        return type(error)(f"{place}: {message}", error.field)


@contextmanager
def _blaming(batch: int) -> Iterator[None]:
    try:
        yield
    except LossdError as error:
        match = _INDEXED.match(error.message)
        row = f", row {match[2].partition(',')[0]}" if match else ""
        raise type(error)(f"batch {batch}{row}: {error.message}", error.field) from None
