"""What the two clients share: their settings."""

import os
from functools import partial
from typing import Any

from lossd.client.session import Session
from lossd.client.transports import Endpoint


class BaseClient:
    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = 300.0,
        retries: int = 8,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        """Connects on first use.

        url: http://, https://, grpc:// or grpcs://. By default $LOSSD_URL, then http://localhost:8000.
        api_key: by default $LOSSD_API_KEY.
        timeout: seconds for one call, its retries included.
        retries: how often a call that meets UNAVAILABLE is sent again. The default waits 7 s or more in all.
        ca_file: the PEM certificates to trust, in place of the usual ones.
        """
        self._session = Session(Endpoint.parse(url, api_key, ca_file), timeout, retries)

    @property
    def url(self) -> str:
        return self._session.endpoint.url

    def __repr__(self) -> str:
        return f"lossd.{type(self).__name__}({self.url!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, in this process or another, makes its own connections."""
        session, endpoint = self._session, self._session.endpoint
        settings = {"timeout": session.timeout, "retries": session.retries, "ca_file": endpoint.ca_file}
        return partial(type(self), self.url, api_key=endpoint.api_key or "", **settings), ()  # type: ignore[arg-type]
