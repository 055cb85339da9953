import contextlib
import socket
import threading

import pytest


class Relay:
    """A TCP relay in front of a server, which can lose or hold back what the server sends."""

    def __init__(self, url):
        scheme, _, port = url.split(":")
        self._port = int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.url = f"{scheme}://127.0.0.1:{self._listener.getsockname()[1]}"
        self.sent = 0  # bytes, towards the server
        self.replies_to_lose = 0
        self.flowing = threading.Event()
        self.flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Breaks every connection."""
        while self._sockets:
            with contextlib.suppress(OSError, IndexError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def close(self):
        self.flowing.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += near, far
                for arguments in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    def _pump(self, source, sink, is_reply):
        with contextlib.suppress(OSError), source:
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if not is_reply:
                    self.sent += len(data)
                elif self.replies_to_lose > 0 and (data.startswith(b"HTTP/") or len(data) > 60):
                    self.replies_to_lose -= 1
                    break
                else:
                    self.flowing.wait()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture(params=["http", "grpc"])
def transport(request):
    return request.param


@pytest.fixture
def url(server, transport):
    return getattr(server, transport)


@pytest.fixture
def relay(url):
    with contextlib.closing(Relay(url)) as opened:
        yield opened
