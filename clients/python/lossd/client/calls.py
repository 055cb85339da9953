"""The blocking calls that `Client` offers, and on which evaluations and objectives are built."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from lossd import safetensors
from lossd.client.arrays import to_array
from lossd.client.batch import run_batch
from lossd.client.request import Call, Request
from lossd.client.session import Session
from lossd.client.sparse import Sparse, to_sparse
from lossd.client.waiting import wait_for_steps
from lossd.result import Outcome, Result
from lossd.tensors import DTYPES, Ref, StoredTensor, byte_size, checked_ref, checked_shape


class Calls:
    def __init__(self, session: Session) -> None:
        self._session = session

    def loss(self, loss: str, **fields: Any) -> Result:
        """The value of a loss, given its inputs and options by name."""
        return self._session.call(Request(loss, False, fields))

    def gradient(self, loss: str, **fields: Any) -> Result:
        """The value, and in `gradients` its derivatives by input name."""
        return self._session.call(Request(loss, True, fields))

    def batch(self, calls: Iterable[Call]) -> list[Outcome]:
        """A Result or a LossdError for each call, in order. It raises only if no call got through."""
        return wait_for_steps(run_batch(self._session, calls))

    def losses(self) -> list[dict[str, Any]]:
        """Each loss with its name, formula, inputs, options and an example call."""
        return self._session.ask(lambda connection, deadline: connection.losses(None, deadline))

    def describe(self, loss: str) -> dict[str, Any]:
        """One entry of `losses()`. The server is asked once."""
        return self._session.describe(loss)

    def put(self, tensor: Any, *, temporary: bool = False) -> Any:
        """Stores a tensor until it is deleted or, if `temporary`, until the server needs the room.

        It returns a `Ref`, or for a sparse matrix a `Sparse` of three.
        """
        if matrix := to_sparse(tensor):
            indptr, indices, values = (self.put(part, temporary=temporary) for part in matrix.parts)
            return Sparse(indptr, indices, values, matrix.shape)
        checked_shape((array := to_array(tensor, "tensor")).shape, "tensor")
        return self._session.ask(
            lambda connection, end: connection.put(array, temporary, end), array.nbytes
        ).ref

    def tensors(self) -> list[StoredTensor]:
        """What is stored."""
        return self._session.ask(lambda connection, deadline: connection.tensors(None, deadline))

    def tensor(self, ref: str) -> StoredTensor:
        """The type and shape of a stored tensor."""
        return self._session.ask(lambda connection, end: connection.tensors(checked_ref(ref), end))[0]

    def get(self, ref: str) -> np.ndarray:
        """Downloads a stored tensor."""
        stored = self.tensor(ref)
        size = byte_size(DTYPES[stored.dtype], stored.shape)
        file = self._session.ask(lambda connection, end: connection.download(stored.ref, end), size)
        return np.require(safetensors.decode(file)["tensor"], requirements=("A", "W"))

    def delete(self, ref: str | Sparse) -> None:
        for part in dict.fromkeys(map(checked_ref, ref.parts if isinstance(ref, Sparse) else [ref])):
            self._delete(part)

    def _delete(self, ref: Ref) -> None:
        deadline = self._session.deadline()
        self._session.request_delete(lambda connection: connection.delete(ref, deadline), deadline)
