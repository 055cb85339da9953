"""Any number of calls of any size, sent in as few messages as is good."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future

from lossd.client.packer import MAX_PACK_SIZE
from lossd.client.request import Call, Request
from lossd.client.session import Session, Steps
from lossd.errors import DeadlineExceeded, LossdError, PermissionDenied, Unauthenticated, Unavailable
from lossd.result import Outcome

_CALLS_PER_MESSAGE = 1024
_IN_FLIGHT = 4


def run_batch(
    session: Session, calls: Iterable[Call], prepare: Callable[..., Request] = Request
) -> Steps[list[Outcome]]:
    outcomes: dict[int, Outcome] = {}
    messages: list[dict[int, Request]] = []
    shared: dict[int, Request] = {}
    size = 0
    for index, call in enumerate(calls):
        if not isinstance(call, Call):
            raise TypeError(f"batch takes lossd.Call objects, not {type(call).__name__}")
        try:
            request = prepare(call.loss, bool(call.gradient), call.fields)
        except LossdError as error:
            outcomes[index] = error
            continue
        if request.pieces is None:
            messages.append({index: request})
            continue
        if not shared or len(shared) == _CALLS_PER_MESSAGE or size + request.size > MAX_PACK_SIZE:
            messages.append(shared := {})
            size = 0
        shared[index] = request
        size += request.size

    replies: dict[int, Outcome] = {}
    futures: list[Future[list[Outcome]]] = []
    try:
        for number, message in enumerate(messages):
            for ahead in messages[len(futures) : number + _IN_FLIGHT]:
                futures.append(session.spawn(session.exchange, list(ahead.values()), session.deadline()))
            replies.update(zip(message, (yield futures[number]), strict=True))
            _raise_if_shut_out(replies.values())
    finally:
        for future in futures:
            future.cancel()
    outcomes |= replies
    return [outcomes[index] for index in range(len(outcomes))]


def _raise_if_shut_out(replies: Iterable[Outcome]) -> None:
    """When no call got through, the fault lies with none of them."""
    for reply in replies:
        if not isinstance(reply, Unauthenticated | PermissionDenied | Unavailable | DeadlineExceeded):
            return
    raise reply  # type: ignore[misc]
