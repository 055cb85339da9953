"""The routes that are not for calls: the catalogue, stored tensors, probes and pages."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from typing import Any

import orjson
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.routing import Match

from lossd.errors import InvalidArgument, LossdError, NotFound
from lossd.messages import MAX_CALLS
from lossd.tensors import MAX_AXES
from lossd_service.api.gateway import Gateway
from lossd_service.api.limits import MAX_HEADERS_SIZE
from lossd_service.api.oip import rest_routes as oip
from lossd_service.api.rest import pages, schemas
from lossd_service.api.rest.forms import JSON
from lossd_service.api.rest.openapi import describe_api
from lossd_service.api.rest.requests import find_route
from lossd_service.api.rest.responses import error_response
from lossd_service.api.rest.tensors import tensor_routes
from lossd_service.engine import catalogue

_FIXED_LIMITS = {"max_axes": MAX_AXES, "max_batch_calls": MAX_CALLS, "max_headers_size": MAX_HEADERS_SIZE}
_PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"


def create_routes(gateway: Gateway, about: Mapping[str, Any], metrics: Callable[[], bytes] | None) -> FastAPI:
    app = FastAPI(
        version=version("lossd"),
        openapi_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys(
            (LossdError, HTTPException, RequestValidationError, Exception), _report
        ),
    )
    app.include_router(_catalogue_routes())
    app.include_router(tensor_routes(gateway))
    app.include_router(_operation_routes(gateway, {"version": app.version, **about}, metrics))
    oip.add_to(app, gateway)
    pages.add_to(app)
    document = cache(lambda: orjson.dumps(describe_api(app, gateway.access.needs_key)))

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        return Response(await asyncio.to_thread(document), media_type=JSON)

    return app


def _catalogue_routes() -> APIRouter:
    router = APIRouter(prefix="/v1/losses", tags=["catalogue"])

    @router.get("", responses={200: {"model": schemas.LossList}})
    async def list_losses() -> Response:
        """Every loss, with its formula, inputs, options and an example call."""
        return Response(_all_losses(), media_type=JSON)

    @router.get("/{name}", responses={200: {"model": schemas.LossDescription}})
    async def get_loss(name: str) -> Response:
        """One loss."""
        return Response(orjson.dumps(catalogue.describe(name)), media_type=JSON)

    return router


@cache
def _all_losses() -> bytes:
    return orjson.dumps({"losses": [catalogue.describe(name) for name in catalogue.names()]})


def _operation_routes(
    gateway: Gateway, about: dict[str, Any], metrics: Callable[[], bytes] | None
) -> APIRouter:
    router = APIRouter(tags=["operations"])

    @router.get("/v1/info", responses={200: {"model": schemas.Info}})
    async def get_info() -> JSONResponse:
        """The version, devices, workers and limits. `engine` is that of the worker that answers."""
        engine = gateway.engine.info()
        alone = {"devices": [device["name"] for device in engine["devices"]], "workers": 1}
        return JSONResponse(
            {**alone, **about, "limits": asdict(gateway.limits) | _FIXED_LIMITS, "engine": engine}
        )

    @router.head("/healthz", include_in_schema=False)
    @router.get("/healthz")
    async def get_health() -> schemas.Status:
        """Answers for as long as the server runs."""
        return schemas.Status(status="ok")

    @router.head("/readyz", include_in_schema=False)
    @router.get("/readyz", responses={503: {"model": schemas.Status, "description": "Shutting down."}})
    async def get_readiness(response: Response) -> schemas.Status:
        """Whether to send this server new calls."""
        response.status_code = 200 if gateway.ready else 503
        return schemas.Status(status="ok" if gateway.ready else "draining")

    if metrics is not None:

        @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
        def get_metrics() -> Response:
            """Prometheus metrics, summed over all workers."""
            return Response(metrics(), media_type=_PROMETHEUS)

    return router


async def _report(request: Request, fault: Exception) -> Response:
    """Gives every failure the one form that errors have."""
    allow: dict[str, str] = {}
    match fault:
        case RequestValidationError():
            problem = fault.errors()[0]
            fault = InvalidArgument(f"{problem['loc'][-1]}: {problem['msg']}", str(problem["loc"][-1]))
        case HTTPException():
            fault, allow = _no_route(request)
    if ticket := request.scope.get("lossd.ticket"):
        fault = ticket.explain(fault)
        ticket.close(fault)
    if not isinstance(fault, LossdError):
        raise fault
    response = error_response(fault, ticket.operation if ticket else "")
    headers = {name.decode(): value.decode() for name, value in response.headers} | allow
    return Response(response.pieces[0], response.status, headers, response.content_type)


def _no_route(request: Request) -> tuple[LossdError, dict[str, str]]:
    path = request.scope["path"]
    methods = ["POST"] if find_route(path) else []
    for method in ("GET", "POST", "DELETE"):
        scope = {**request.scope, "method": method}
        if any(route.matches(scope)[0] is Match.FULL for route in request.app.routes):
            methods.append(method)
    if not methods or request.method in methods or path.startswith("/static/"):
        return NotFound(f"there is nothing at {path[:200]}; /docs lists the routes"), {}
    error = InvalidArgument(f"{path[:200]} takes {' or '.join(methods)}, not {request.method}")
    error.http_status = 405
    return error, {"allow": ", ".join(methods)}
