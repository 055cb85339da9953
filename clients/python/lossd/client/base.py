"""What the two clients share: their settings."""

import os
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

from lossd.client.session import Session
from lossd.client.transports.endpoint import Endpoint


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

    def __init_subclass__(cls) -> None:
        ForkingPickler.register(cls, lambda client: client._recipe(with_key=True))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle may be saved, so it holds no key. What `multiprocessing` hands to a child does."""
        return self._recipe(with_key=False)

    def __deepcopy__(self, _: object = None) -> Self:
        return self._recipe(with_key=True)[0]()

    __copy__ = __deepcopy__

    def _recipe(self, with_key: bool, kind: type | None = None) -> tuple[Any, ...]:
        """How to make a copy, which has its own connections."""
        session, endpoint = self._session, self._session.endpoint
        settings = {"timeout": session.timeout, "retries": session.retries, "ca_file": endpoint.ca_file}
        key = (endpoint.api_key or "") if with_key else None
        return partial(kind or type(self), self.url, api_key=key, **settings), ()
