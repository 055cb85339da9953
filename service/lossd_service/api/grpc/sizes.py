"""The size to expect of a message, so that it can be refused before it is read."""

import time

from grpc.aio import ServicerContext

from lossd_service.api.access import Headers

_LARGE = 1 << 20
_MEMORY_SECONDS = 30


def declared_size(headers: Headers) -> int:
    text = headers.get(b"lossd-size", b"")
    return int(text) if text.isdigit() and len(text) < 19 else 0


class Guesses:
    """A connection that sent a large message will likely send another. Each guess serves one call."""

    def __init__(self) -> None:
        self._by_peer: dict[str, int] = {}
        self._since = 0.0
        self.latest = 0  # the size of the last large message, from anyone

    def take(self, context: ServicerContext) -> int:
        if self._by_peer and time.monotonic() - self._since > _MEMORY_SECONDS:
            self._by_peer.clear()
        return self._by_peer.pop(context.peer(), 0) if self._by_peer else 0

    def note(self, context: ServicerContext, size: int) -> None:
        if size > _LARGE:
            if not self._by_peer:
                self._since = time.monotonic()
            self._by_peer[context.peer()] = self.latest = size
