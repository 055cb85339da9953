"""Who may call: holders of a key or, where none is set, anyone but another site's page."""

import hashlib
import hmac
import ipaddress
from collections.abc import Iterable, Mapping
from urllib.parse import urlsplit

from lossd.errors import PermissionDenied, Unauthenticated
from lossd_service.api.caching import cached_if_short

Headers = Mapping[bytes, bytes]  # HTTP headers or gRPC metadata, with names in lower case


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"


@cached_if_short
def _names_loopback(host_header: bytes) -> bool:
    try:
        return is_loopback(urlsplit("//" + host_header.decode()).hostname or "")
    except ValueError:
        return False


class Access:
    def __init__(self, keys: Iterable[str], host: str) -> None:
        """Guards a server that listens on `host`."""
        # Digests have one length, so a comparison's time does not even tell a key's length.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]
        self._on_loopback = is_loopback(host)
        self.needs_key = bool(self._digests)

    def check(self, headers: Headers) -> None:
        if self.needs_key:
            self._check_key(headers.get(b"authorization", b""))
            return
        host, origin = headers.get(b"host"), headers.get(b"origin")
        if origin is not None and origin.partition(b"://")[2].lower() != (host or b"?").lower():
            raise PermissionDenied("a server with no key refuses requests from another site's page (Origin)")
        # A page can point its own site's name at this machine, and then it is no foreign origin.
        if host and self._on_loopback and not _names_loopback(host):
            raise PermissionDenied(
                "a server on loopback with no key answers only to the Host localhost; "
                "set --api-key to serve under another name"
            )

    def _check_key(self, authorization: bytes) -> None:
        scheme, _, key = authorization.partition(b" ")
        if scheme.lower() != b"bearer":
            raise Unauthenticated("this server needs a key: send `Authorization: Bearer KEY`")
        digest = hashlib.sha256(key.strip()).digest()
        accepted = False
        for known in self._digests:
            accepted |= hmac.compare_digest(digest, known)
        if not accepted:
            raise Unauthenticated("the key is not one that this server accepts")
