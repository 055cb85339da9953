"""The ASGI app: the guards first, then the routes for calls, and FastAPI for all the others."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from starlette.types import Message, Receive, Scope, Send

from lossd_service.api.gateway import Gateway
from lossd_service.api.oip import rest_routes as oip
from lossd_service.api.rest.asgi import answer_calls, send_response
from lossd_service.api.rest.requests import choose_form, find_route
from lossd_service.api.rest.responses import error_response
from lossd_service.api.rest.routes import create_routes
from lossd_service.api.ticket import Cancelled

_PROBES = {"/healthz", "/readyz"}
_PAGES = {"/", "/docs", "/openapi.json", "/favicon.ico"}


class RestApp:
    def __init__(
        self,
        gateway: Gateway,
        about: Mapping[str, Any] | None = None,
        metrics: Callable[[], bytes] | None = None,
    ) -> None:
        """`about` is added to /v1/info, and `metrics` gives the text of /metrics."""
        self.gateway = gateway
        self.routes = create_routes(gateway, about or {}, metrics)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway = self.gateway
        path = scope.get("path", "").removeprefix(scope.get("root_path", "").rstrip("/"))
        is_page = path in _PAGES or path.startswith("/static/")
        if scope["type"] != "http" or path in _PROBES or (is_page and gateway.access.needs_key):
            await self.routes(scope, receive, send)
            return

        headers = dict(scope["headers"])
        route = find_route(path) if scope["method"] == "POST" else None
        if route:
            ticket = gateway.open("rest", route.operation, headers, route.loss)
        else:
            ticket = gateway.open("rest", "oip" if path.startswith("/v2") else "other", headers)
        started = False

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                message["headers"] = [*message["headers"], (b"x-request-id", ticket.id)]
            await send(message)

        error = None
        try:
            if not oip.is_probe(path):
                gateway.access.check(headers)
            if route:
                form = choose_form(route, scope["query_string"], ticket)
                response = await answer_calls(ticket, form, receive)
                error = response.error
                await send_response(response, send_with_id)
            else:
                await self.routes({**scope, "lossd.ticket": ticket}, receive, send_with_id)
        except asyncio.CancelledError:
            error = Cancelled()
            raise
        except Exception as fault:
            error = ticket.explain(fault)
            if not started:
                await send_response(error_response(error, ticket.operation), send_with_id)
        finally:
            ticket.close(error)
