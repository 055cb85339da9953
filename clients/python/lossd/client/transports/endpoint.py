"""Where a server is, and how to be let in."""

import os
from dataclasses import dataclass, field
from urllib.parse import quote, urlsplit

DEFAULT_URL = "http://localhost:8000"
_DEFAULT_PORTS = {"http": 80, "https": 443, "grpc": 50051, "grpcs": 443}


@dataclass(frozen=True)
class Endpoint:
    url: str
    scheme: str
    host: str
    port: int
    path: str  # what a proxy puts before /v1
    ca_file: str | None
    api_key: str | None = field(repr=False)

    @classmethod
    def parse(
        cls, url: str | None, api_key: str | None, ca_file: str | os.PathLike[str] | None
    ) -> "Endpoint":
        url = url or os.environ.get("LOSSD_URL") or DEFAULT_URL
        parts = urlsplit(url)
        # These messages leave the URL out, as it may hold a key.
        if parts.username is not None or parts.query or parts.fragment:
            raise ValueError("the server's URL takes no user, password or query; pass a key as api_key=")
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
            raise ValueError("the URL must begin with http://, https://, grpc:// or grpcs://, then a host")
        if parts.scheme.startswith("grpc") and parts.path.strip("/"):
            raise ValueError("a gRPC URL takes no path")
        if ca_file and not parts.scheme.endswith("s"):
            raise ValueError(f"ca_file needs TLS: begin the URL with {parts.scheme}s://")
        if api_key is None:  # a server's variable may list several
            api_key = os.environ.get("LOSSD_API_KEY", "").partition(",")[0]
        api_key = api_key.strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise ValueError("api_key must be printable ASCII")
        return cls(
            url.rstrip("/"),
            parts.scheme,
            parts.hostname.encode("idna").decode(),
            _DEFAULT_PORTS[parts.scheme] if parts.port is None else parts.port,
            quote(parts.path.rstrip("/"), safe="/%"),
            os.fspath(ca_file) if ca_file else None,
            api_key or None,
        )

    @property
    def is_grpc(self) -> bool:
        return self.scheme.startswith("grpc")

    @property
    def is_secure(self) -> bool:
        return self.scheme.endswith("s")

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
