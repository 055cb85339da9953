"""One request about a run, over the client's transport and with its retries."""

from collections.abc import Callable
from typing import Any, TypeVar

from lossd.client.session import Session

T = TypeVar("T")


def ask(session: Session, action: Callable[[Any], T], is_delete: bool = False) -> T:
    """Any request may be repeated: a run is declared the same again, and a row counts once."""
    methods: Any
    if session.endpoint.is_grpc:  # only the transport in use is imported
        from lossd.client.runs.grpc import GrpcRuns as methods
    else:
        from lossd.client.runs.rest import RestRuns as methods

    deadline = session.deadline()
    request: Any = session.request_delete if is_delete else session.request
    return request(lambda connection: action(methods(connection, deadline)), deadline)
