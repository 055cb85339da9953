"""The HTTP listener of a worker."""

import asyncio
import socket
import ssl
from email.utils import formatdate
from functools import partial

import uvicorn
from starlette.types import ASGIApp
from uvicorn.server import ServerState

from lossd_service.api.gateway import Gateway
from lossd_service.api.http.direct import DirectConnection

_BACKLOG = 4096


class HttpListener:
    """Runs uvicorn's protocol without `uvicorn.Server`, which would take over signals and the loop."""

    def __init__(self, gateway: Gateway, app: ASGIApp) -> None:
        self._gateway = gateway
        self._state = ServerState()
        self._config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
        )

    async def start(self, bound: socket.socket, tls: ssl.SSLContext | None) -> None:
        gateway = self._gateway
        self._config.load()
        self._set_date()
        self._listener = await gateway.loop.create_server(
            partial(DirectConnection, gateway, self._config, self._state),
            sock=bound,
            backlog=_BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=gateway.limits.idle_timeout if tls else None,
        )

    async def stop(self) -> None:
        """Closes each connection once its reply has left."""
        self._listener.close()
        while self._state.connections:
            for connection in list(self._state.connections):
                connection.shutdown()
            await asyncio.sleep(0.01)

    def _set_date(self) -> None:
        self._state.default_headers = [(b"date", formatdate(usegmt=True).encode())]
        self._gateway.loop.call_later(1, self._set_date)
