"""Tensors that the server holds for the client's convenience, and may drop."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from lossd.client.request import Request
from lossd.client.session import Session
from lossd.errors import NotFound, ResourceExhausted
from lossd.result import Result

_ROUNDS = 4


class Loans:
    """Stores the arrays as temporary tensors, and again whenever a call finds one gone."""

    def __init__(self, session: Session, arrays: Mapping[str, np.ndarray]) -> None:
        self._session = session
        self._arrays = arrays
        self._renewing = threading.Lock()  # calls in flight all miss it at once
        self.refs = {name: session.lend(array) for name, array in arrays.items()}

    def call(self, loss: str, gradient: bool, fields: Mapping[str, Any]) -> Result:
        """Makes a call in which the refs stand for their arrays."""
        request = Request(loss, gradient, {**fields, **self.refs})
        for _ in range(_ROUNDS):
            try:
                return self._session.call(request)
            except NotFound as error:
                if not any(ref in error.message for ref in self.refs.values()):
                    raise
            with self._renewing:
                renewed = {name: self._session.lend(array) for name, array in self._arrays.items()}
            for name, ref in renewed.items():
                if ref != self.refs[name]:
                    raise NotFound(f"the server has dropped {name}, and your array has changed since", name)
        names = " and ".join(self._arrays)
        raise ResourceExhausted(
            f"the store cannot hold {names} at once: delete tensors, or raise --max-store-size"
        )
