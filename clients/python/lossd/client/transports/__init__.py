"""How requests reach a server. Each transport is imported only when a URL asks for it."""

from lossd.client.transports.connection import Connection, Disconnected, Overloaded, Untrusted
from lossd.client.transports.endpoint import Endpoint

__all__ = ["Connection", "Disconnected", "Endpoint", "Overloaded", "Untrusted"]
