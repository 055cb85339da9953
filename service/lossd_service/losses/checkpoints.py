"""Where a long function may be stopped, once its call is past its deadline or its caller has left."""

from collections.abc import Callable
from contextvars import ContextVar

# The engine sets it, on the thread that runs a block, to a function that raises the call's error.
stop_if_cancelled: ContextVar[Callable[[], None]] = ContextVar("stop_if_cancelled", default=lambda: None)


def checkpoint() -> None:
    """Raises if the call is no longer wanted. For functions that are never compiled."""
    stop_if_cancelled.get()()
