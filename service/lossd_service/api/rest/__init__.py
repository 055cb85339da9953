"""The REST interface, as an ASGI app."""

from lossd_service.api.rest.app import RestApp

__all__ = ["RestApp"]
