"""HTTP/1.1 on a socket, parsed by llhttp.

The general libraries spend longer on a request than the server does on a small call, and they do not
read an early refusal while a large body is being sent.
"""

import selectors
import socket
import ssl
from collections.abc import Callable, Iterable
from contextlib import suppress

import httptools
import numpy as np

from lossd.client.transports.connection import Disconnected, Untrusted, time_left
from lossd.client.transports.endpoint import Endpoint
from lossd.errors import DeadlineExceeded
from lossd.tensors import Buffer

_READ_SIZE = 64 << 10
_ONE_SEND = 32 << 10  # fits the socket's buffer, so sending it cannot block
_SEND_SIZE = 4 << 20
_CONNECT_SECONDS = 10


class Reply:
    """The parser calls the `on_` methods."""

    status = 0
    has_headers = is_complete = False
    body: Buffer = b""

    def __init__(self) -> None:
        self.headers: dict[bytes, bytes] = {}
        self.chunks: list[bytes] = []
        self.on_body = self.chunks.append

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self.has_headers = True

    def on_message_complete(self) -> None:
        self.is_complete = True


class HttpSocket:
    is_reusable = False
    _socket: socket.socket | None = None
    _is_aborted = False

    def __init__(self, endpoint: Endpoint, tls: ssl.SSLContext | None) -> None:
        self._endpoint = endpoint
        self._tls = tls
        self._headers = f"Host: {endpoint.address}\r\n"
        if endpoint.api_key:
            self._headers += f"Authorization: Bearer {endpoint.api_key}\r\n"

    def request(
        self,
        method: str,
        path: str,
        deadline: float,
        headers: str = "",
        body: Iterable[Buffer] = (),
        size: int = 0,
        sink: Callable[[Buffer], object] | None = None,
    ) -> Reply:
        """`sink` takes the body of a successful reply in pieces, as they arrive."""
        head = (
            f"{method} {self._endpoint.path}{path} HTTP/1.1\r\n"
            f"{self._headers}{headers}Content-Length: {size}\r\n\r\n"
        ).encode()
        reply = Reply()
        parser = httptools.HttpResponseParser(reply)
        try:
            connected = self._socket or self._connect(deadline)
            if size <= _ONE_SEND:
                connected.sendall(b"".join((head, *body)))
                is_sent = True
            else:
                is_sent = _send_unless_refused(connected, head, body, parser, reply, deadline)
            _receive(connected, parser, reply, deadline, sink)
        except (OSError, httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise self._explain(error, deadline) from None
        reply.status = parser.get_status_code()
        is_kept = reply.headers.get(b"connection") != b"close" and parser.get_http_version() == "1.1"
        self.is_reusable = is_sent and is_kept and reply.is_complete
        return reply

    def abort(self) -> None:
        self._is_aborted = True
        if self._socket is not None:
            with suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # below TLS, which the reader is in

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()

    def _connect(self, deadline: float) -> socket.socket:
        host, port = self._endpoint.host, self._endpoint.port
        self._socket = socket.create_connection((host, port), min(time_left(deadline), _CONNECT_SECONDS))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls is not None:
            self._socket = self._tls.wrap_socket(self._socket, server_hostname=host)
        if self._is_aborted:
            raise ConnectionAbortedError("the call was cancelled")
        return self._socket

    def _explain(self, error: Exception, deadline: float) -> Exception:
        url = self._endpoint.url
        if isinstance(error, TimeoutError):
            try:
                time_left(deadline)
            except DeadlineExceeded as passed:
                return passed
        if isinstance(error, ssl.SSLCertVerificationError):
            return Untrusted(
                f"{url} is not trusted ({error.verify_message}); name its authority with ca_file="
            )
        if not isinstance(error, OSError):
            return Untrusted(f"{url} does not answer in HTTP; for the gRPC port, write grpc://")
        if getattr(error, "reason", None) in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return Untrusted(f"{url} does not answer in TLS; for a server without it, write http://")
        return Disconnected(f"cannot reach {url}: {error.strerror or error}. Is `lossd serve` running there?")


def _send_unless_refused(
    connected: socket.socket,
    head: bytes,
    body: Iterable[Buffer],
    parser: httptools.HttpResponseParser,
    reply: Reply,
    deadline: float,
) -> bool:
    """Returns whether all was sent. A server that refuses a body answers at once and stops reading."""
    connected.sendall(head)
    connected.setblocking(False)
    with selectors.DefaultSelector() as selector:
        selector.register(connected, selectors.EVENT_READ | selectors.EVENT_WRITE)
        for piece in body:
            view = memoryview(piece)
            while view:
                for _, events in selector.select(time_left(deadline)):
                    try:
                        if events & selectors.EVENT_READ:
                            parser.feed_data(data := connected.recv(_READ_SIZE))
                            if reply.has_headers or not data:
                                return False
                        else:
                            view = view[connected.send(view[:_SEND_SIZE]) :]
                    except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                        pass
                    except ConnectionError:  # the refusal may still be there to read
                        return False
    return True


def _receive(
    connected: socket.socket,
    parser: httptools.HttpResponseParser,
    reply: Reply,
    deadline: float,
    sink: Callable[[Buffer], object] | None,
) -> None:
    while not reply.is_complete:
        if not sink and reply.has_headers and b"content-length" in reply.headers:
            return _receive_in_place(connected, reply, deadline)
        connected.settimeout(time_left(deadline))
        data = connected.recv(_READ_SIZE)
        if not data:
            if reply.has_headers and b"transfer-encoding" not in reply.headers:
                break  # with no stated length, the body ends with the connection
            raise ConnectionResetError("the connection was closed")
        parser.feed_data(data)
        while sink and reply.chunks and parser.get_status_code() == 200:
            sink(reply.chunks.pop(0))
    reply.body = b"".join(reply.chunks)


def _receive_in_place(connected: socket.socket, reply: Reply, deadline: float) -> None:
    """Reads the rest of the body into the memory that the caller's arrays will view."""
    start = b"".join(reply.chunks)
    reply.body = body = np.empty(int(reply.headers[b"content-length"]), np.uint8).data
    body[: len(start)] = start
    rest = body[len(start) :]
    while rest:
        connected.settimeout(time_left(deadline))
        if not (count := connected.recv_into(rest)):
            raise ConnectionResetError("the connection was closed")
        rest = rest[count:]
    reply.is_complete = True
