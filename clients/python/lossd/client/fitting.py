"""A linear model, fitted in the service."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from lossd.client.calls import Calls
from lossd.client.request import Request
from lossd.client.session import Session
from lossd.client.temporary import TemporaryTensors
from lossd.errors import ResourceExhausted
from lossd.result import Fit

_SENT_WITH_THE_CALL = 128 << 20  # bytes; storing costs a hash and a sync, but goes in small pieces


def fit(session: Session, loss: str, fields: Mapping[str, Any]) -> Fit:
    def send(request: Request) -> Fit:
        model = session.ask(lambda connection, deadline: connection.fit(request, deadline), request.size)
        if not model.intercept.ndim:
            model.intercept = float(model.intercept)
        return model

    request = Request(loss, False, fields)
    arrays = {name: it for name, it in request.tensors.items() if isinstance(it, np.ndarray) and it.ndim}
    if not arrays:
        return send(request)
    if request.size <= _SENT_WITH_THE_CALL:
        with suppress(ResourceExhausted):  # this server's limit on a request is lower
            return send(request)
    others = request.tensors | dict(request.options)
    return TemporaryTensors(Calls(session), arrays).use(
        lambda refs: send(Request(loss, False, others | refs))
    )
