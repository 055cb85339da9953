"""The connections to one server. Each serves one request at a time, so they spread over its workers."""

import threading
from collections.abc import Callable

from lossd.client.transports import Connection

_MAX_IDLE = 64


class Pool:
    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect
        self._lock = threading.Lock()
        self._idle: list[Connection] = []
        self._lent: dict[Connection, object] = {}

    def lend(self, borrower: object) -> Connection:
        with self._lock:
            connection = self._idle.pop() if self._idle else self._connect()
            self._lent[connection] = borrower
        return connection

    def take_back(self, connection: Connection) -> None:
        with self._lock:
            was_aborted = connection not in self._lent
            self._lent.pop(connection, None)
            if connection.is_reusable and not was_aborted and len(self._idle) < _MAX_IDLE:
                self._idle.append(connection)
                return
        connection.close()

    def abort(self, borrower: object) -> None:
        """Breaks off this borrower's request, which tells the server to stop working on it."""
        with self._lock:
            for connection in [lent for lent, holder in self._lent.items() if holder is borrower]:
                del self._lent[connection]
                connection.abort()

    def close_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def close(self) -> None:
        with self._lock:
            while self._lent:
                self._lent.popitem()[0].abort()
        self.close_idle()
