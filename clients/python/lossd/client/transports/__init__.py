"""How requests reach a server. Each transport is imported only when a URL asks for it."""

import os
from collections.abc import Callable

from lossd.client.transports.connection import Connection
from lossd.client.transports.endpoint import Endpoint


def connector(endpoint: Endpoint) -> Callable[[], Connection]:
    if endpoint.is_grpc:
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or it prints a line for each retired connection
        from lossd.client.transports import grpc

        return grpc.connector(endpoint)
    from lossd.client.transports import rest

    return rest.connector(endpoint)
