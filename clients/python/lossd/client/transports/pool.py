"""The connections to one server. Each serves one request at a time, so they spread over its workers."""

import threading
from collections.abc import Callable

from lossd.client.transports.connection import Connection

_MAX_IDLE = 64


class Pool:
    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect
        self._lock = threading.Lock()
        self._idle: list[Connection] = []
        self._busy: dict[Connection, object] = {}

    def acquire(self, user: object) -> Connection:
        with self._lock:
            connection = self._idle.pop() if self._idle else self._connect()
            self._busy[connection] = user
        return connection

    def release(self, connection: Connection) -> None:
        with self._lock:
            was_aborted = connection not in self._busy
            self._busy.pop(connection, None)
            if connection.is_reusable and not was_aborted and len(self._idle) < _MAX_IDLE:
                self._idle.append(connection)
                return
        connection.close()

    def abort(self, user: object) -> None:
        """Breaks off this user's request, which tells the server to stop working on it."""
        with self._lock:
            for connection in [busy for busy, holder in self._busy.items() if holder is user]:
                del self._busy[connection]
                connection.abort()

    def close_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def close(self) -> None:
        with self._lock:
            while self._busy:
                self._busy.popitem()[0].abort()
        self.close_idle()
