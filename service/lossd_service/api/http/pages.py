"""The playground, the runs and the API's reference: static files that load nothing from other hosts."""

from functools import partial
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

import lossd_service
from lossd.report.html import STYLE_SOURCE

_FOLDER = Path(lossd_service.__file__).parent / "playground"
_PAGES = {"/": "index.html", "/runs": "runs.html", "/docs": "docs.html"}
_HEADERS = {
    "content-security-policy": (
        f"default-src 'self'; style-src 'self' {STYLE_SOURCE}; img-src 'self' data:; base-uri 'none'; "
        "form-action 'self'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # checked by ETag, so an upgrade never meets a stale script
}


class _Files(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_HEADERS)
        return response


def add_to(app: FastAPI) -> None:
    files = _Files(directory=_FOLDER, check_dir=False)

    async def page(name: str, request: Request) -> Response:
        return await files.get_response(name, request.scope)

    for path, name in _PAGES.items():
        app.add_route(path, partial(page, name), name=name)
    app.mount("/static/swagger", _Files(packages=[("fastapi_offline", "static")]))
    app.mount("/static", files)
