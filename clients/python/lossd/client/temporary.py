"""Arrays that are sent once for many calls, as temporary tensors, which the server may drop."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from lossd.client.calls import Calls
from lossd.errors import DataLoss, NotFound, ResourceExhausted
from lossd.result import Result
from lossd.tensors import Ref, ref_of

T = TypeVar("T")

_ROUNDS = 4
_WORTH_ASKING = 1 << 20  # from this size, ask whether a tensor is stored before sending it


class TemporaryTensors:
    """Stores the arrays, and again whenever a call finds one gone or damaged."""

    def __init__(self, client: Calls, arrays: Mapping[str, np.ndarray]) -> None:
        self._client, self._arrays = client, arrays
        self._storing = threading.Lock()  # calls in flight all miss it at once
        self.refs = {name: self._store(array) for name, array in arrays.items()}

    def call(self, loss: str, gradient: bool, fields: Mapping[str, Any]) -> Result:
        """Makes a call in which the refs stand for their arrays."""
        send = self._client.gradient if gradient else self._client.loss
        return self.use(lambda refs: send(loss, **{**fields, **refs}))

    def use(self, send: Callable[[dict[str, Ref]], T]) -> T:
        for _ in range(_ROUNDS):
            try:
                return send(self.refs)
            except (NotFound, DataLoss) as error:
                if error.ref not in self.refs.values():
                    raise
            with self._storing:
                for name, array in self._arrays.items():
                    if self._store(array) != (ref := self.refs[name]):
                        message = f"the server has dropped {name}, and your array has changed since"
                        raise NotFound(message, name, ref=ref)
        names = " and ".join(self._arrays)
        raise ResourceExhausted(
            f"the store cannot hold {names} at once: delete tensors, or raise --max-store-size"
        )

    def _store(self, array: np.ndarray) -> Ref:
        if array.nbytes >= _WORTH_ASKING:
            with suppress(NotFound, DataLoss):
                return self._client.tensor(ref_of(array)).ref
        return self._client.put(array, temporary=True)
