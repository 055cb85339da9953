"""Sends any number of rows: in pieces, several at a time."""

from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np

from lossd.client import sparse
from lossd.client.arrays import snapshot, to_array
from lossd.client.calls import Calls
from lossd.client.geometry import shared_inputs
from lossd.client.request import Fields
from lossd.client.runs import columns
from lossd.client.runs.remote import ask
from lossd.client.session import Session, Steps
from lossd.client.temporary import TemporaryTensors
from lossd.errors import InvalidArgument, LossdError, ResourceExhausted, Unavailable
from lossd.messages.rows import WireRows, encode_rows
from lossd.report.predictions import MEASURES
from lossd.tensors import Ref

_PIECE_SIZE = 4 << 20
_IN_FLIGHT = 4
_WORTH_STORING = 1 << 20  # a shared input this large is sent once, not with every piece
_ALWAYS_SHARED = {"coefficients", "intercept"}


class Adding:
    def __init__(
        self, session: Session, run: Mapping[str, Any], id: Any, by: Any, inputs: Mapping[str, Any]
    ) -> None:
        self._calls, self._session, self._run = Calls(session), session, run
        self._id, self._by = columns.id_column(id), columns.by_columns(by)
        fields = Fields(inputs := sparse.expand_sparse(inputs))
        self._inputs = fields.tensors | {name: _single(inputs[name], name) for name, _ in fields.options}
        self._count = self._step = self._id.rows
        self._size = fields.size + sum(map(columns.size, [self._id, *self._by.values()]))
        self._shared: set[str] | None = None  # only asked for when there is something to cut
        self._stored: TemporaryTensors | None = None
        for name, column in self._by.items():
            self._check_length(f"by.{name}", column.rows)

    def detach(self) -> None:
        """Stops viewing the caller's arrays, so that they may change before they are sent."""
        self._inputs = {
            name: it if isinstance(it, Ref) else snapshot(it) for name, it in self._inputs.items()
        }
        self._id = columns.copied(self._id)
        self._by = {name: columns.copied(column) for name, column in self._by.items()}

    def steps(self) -> Steps[int]:
        if self._size > _WORTH_STORING:
            yield self._session.spawn(self._plan)
        # The later copy of an id must be sent after the earlier one was acknowledged.
        window = 1 if self._step >= self._count or columns.has_repeats(self._id) else _IN_FLIGHT
        in_flight: deque[tuple[int, int, Future[Unavailable | None]]] = deque()
        refused: list[tuple[int, int]] = []
        try:
            start, is_done = 0, False
            while in_flight or not is_done:
                if not is_done and len(in_flight) < window:
                    stop = min(start + self._step, self._count)
                    send = self._send if window == 1 else self._try_to_send
                    in_flight.append((start, stop, self._session.spawn(send, start, stop)))
                    start, is_done = stop, stop == self._count
                    continue
                if (yield in_flight[0][2]):  # our own pieces may be what keeps the server full
                    refused.append(in_flight[0][:2])
                    window = 1
                in_flight.popleft()
            for piece in refused:
                yield self._session.spawn(self._send, *piece)
        finally:
            for _, _, future in in_flight:
                future.cancel()
        return self._count

    def _plan(self) -> None:
        """Finds the inputs that all rows share, stores the large ones, and sizes the pieces."""
        losses = {entry["loss"] for entry in self._run["losses"]} - set(MEASURES)
        shared = _ALWAYS_SHARED.union(*(shared_inputs(self._calls.describe(loss)) for loss in losses))
        arrays = {name: it for name, it in self._inputs.items() if not isinstance(it, Ref)}
        whole = {name: array for name, array in arrays.items() if name in shared or not array.ndim}
        if large := {name: array for name, array in whole.items() if array.nbytes >= _WORTH_STORING}:
            self._stored = TemporaryTensors(self._calls, large)
        has_stored_rows = self._inputs.keys() - arrays.keys() - shared
        if has_stored_rows or (arrays.keys() & sparse.PARTS and not sparse.can_cut(arrays)):
            self._shared = set(self._inputs)  # so it goes in one piece
            return
        for name in arrays.keys() - whole.keys() - {sparse.INDICES, sparse.VALUES}:
            self._check_length(name, len(arrays[name]) - (name == sparse.INDPTR))
        self._shared = self._inputs.keys() - (arrays.keys() - whole.keys())
        size = self._size - sum(array.nbytes for array in whole.values())
        self._step = max(1, self._count * _PIECE_SIZE // max(size, 1))

    def _try_to_send(self, start: int, stop: int) -> Unavailable | None:
        try:
            self._send(start, stop)
        except Unavailable as error:
            if not self._session.retries:
                raise
            return error
        return None

    def _send(self, start: int, stop: int) -> None:
        try:
            if self._stored:
                self._stored.use(lambda refs: self._request(start, stop, refs))
            else:
                self._request(start, stop, {})
            return
        except ResourceExhausted as error:
            if error.field or stop - start <= 1:  # with no field, it is the request's size that is too much
                raise self._located(error, start) from None
            if self._shared is None:
                self._plan()
            if self._shared == self._inputs.keys():
                raise
        except LossdError as error:
            raise self._located(error, start) from None
        self._step = min(self._step, (stop - start) // 2)
        while start < stop:
            end = min(start + self._step, stop)
            self._send(start, end)
            start = end

    def _request(self, start: int, stop: int, refs: Mapping[str, Ref]) -> None:
        id, by = self._id, self._by
        inputs: dict[str, Any] = self._inputs
        if stop - start < self._count:
            id = columns.cut(id, start, stop)
            by = {name: columns.cut(column, start, stop) for name, column in by.items()}
            cut = sparse.take_rows(inputs, start, stop) if sparse.INDPTR in inputs else {}
            whole = {*(self._shared or ()), *cut}
            inputs = {name: it if name in whole else it[start:stop] for name, it in inputs.items()} | cut
        try:
            pieces = encode_rows(WireRows(self._run["name"], self._run["uid"], id, by, {**inputs, **refs}))
        except ValueError as error:
            raise InvalidArgument(f"the rows cannot be sent: {error}") from None
        ask(self._session, lambda runs: runs.add(self._run["name"], pieces))

    def _located(self, error: LossdError, start: int) -> LossdError:
        """The error with its index counted in the caller's arrays, not in the piece."""
        if not start or not error.index or error.index[0] is None or error.field in (self._shared or ()):
            return error
        if error.field in (sparse.INDICES, sparse.VALUES):
            start = int(self._inputs[sparse.INDPTR][start])
        return error.at((error.index[0] + start, *error.index[1:]))

    def _check_length(self, field: str, rows: int) -> None:
        if rows != self._count:
            raise InvalidArgument(f"{field} has {rows:,} rows, but id has {self._count:,}", field)


def _single(value: Any, name: str) -> np.ndarray:
    if isinstance(value, str):
        message = f"{name} is text, but an input needs numbers, and an option belongs in the run's `losses`"
        raise InvalidArgument(message, name)
    return to_array(value, name)
