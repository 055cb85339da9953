"""The playground and the API's reference: static files that load nothing from other hosts."""

from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

import lossd_service

_FOLDER = Path(lossd_service.__file__).parent / "playground"
_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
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

    async def playground(request: Request) -> Response:
        return await files.get_response("index.html", request.scope)

    async def reference(request: Request) -> Response:
        return await files.get_response("docs.html", request.scope)

    app.add_route("/", playground)
    app.add_route("/docs", reference)
    app.mount("/static", files)
