"""The client for ordinary code."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any, Self

import numpy as np

from lossd.client.arrays import to_array
from lossd.client.base import BaseClient
from lossd.client.batch import run_batch
from lossd.client.evaluation import Evaluation
from lossd.client.objective import Objective
from lossd.client.request import Call, Request
from lossd.client.waiting import wait_for_steps
from lossd.result import Outcome, Result
from lossd.tensors import Ref, StoredTensor


class Client(BaseClient):
    """A client of a lossd server. Threads may share it, and their small calls then travel together."""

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
        return self._session.losses()

    def describe(self, loss: str) -> dict[str, Any]:
        """One entry of `losses()`. The server is asked once."""
        return self._session.describe(loss)

    def put(self, tensor: Any, *, temporary: bool = False) -> Ref:
        """Stores a tensor until it is deleted or, if `temporary`, until the server needs the room."""
        return self._session.put(to_array(tensor, "tensor"), temporary)

    def tensors(self) -> list[StoredTensor]:
        """What is stored."""
        return self._session.tensors()

    def tensor(self, ref: str) -> StoredTensor:
        """The type and shape of a stored tensor."""
        return self._session.tensors(ref)[0]

    def get(self, ref: str) -> np.ndarray:
        """Downloads a stored tensor."""
        return self._session.get(ref)

    def delete(self, ref: str) -> None:
        self._session.delete(ref)

    def evaluate(self, loss: str, batches: Iterable[Mapping[str, Any]], **fields: Any) -> Result:
        """The exact loss over all batches, each a dict of inputs. `fields` hold for every batch."""
        with closing(Evaluation(self, self._session, self.describe(loss), fields)) as evaluation:
            for batch in [batches] if isinstance(batches, Mapping) else batches:
                wait_for_steps(evaluation.feed(batch))
            return wait_for_steps(evaluation.finish())

    def objective(self, loss: str, *, fit_intercept: bool = True, **fields: Any) -> Objective:
        """Stores `features` and the other inputs, and returns a linear model's x -> (value, gradient)."""
        return Objective(self, loss, fit_intercept, fields)

    def close(self) -> None:
        """Breaks off what is under way, and closes the connections."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
