"""All of REST.

`RestApp` is the ASGI app, which can answer any request. A worker's `HttpListener` answers the POSTs in
`routes` straight from the connection, and passes the others to the app. Ray has only the app.
"""

from lossd_service.api.http.app import RestApp
from lossd_service.api.http.listener import HttpListener

__all__ = ["HttpListener", "RestApp"]
