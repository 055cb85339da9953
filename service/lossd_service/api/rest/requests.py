"""What the head of a request for calls asks for: its route, its size and its form."""

from functools import lru_cache
from typing import NamedTuple

from lossd_service.api.access import Headers
from lossd_service.api.form import Form
from lossd_service.api.oip import rest_form as oip
from lossd_service.api.rest.forms import batch_form, one_call
from lossd_service.api.ticket import Ticket


class Route(NamedTuple):
    operation: str
    loss: str
    version: str = ""


@lru_cache(maxsize=256)
def find_route(path: str) -> Route | None:
    """The route of a POST to this path, if it is for calls."""
    match path.split("/"):
        case ["", "v1", "loss" | "gradient" as operation, loss] if loss:
            return Route(operation, loss)
        case ["", "v1", "batch"]:
            return Route("batch", "")
        case ["", "v2", "models", loss, "infer"]:
            return Route("infer", loss)
        case ["", "v2", "models", loss, "versions", version, "infer"]:
            return Route("infer", loss, version)
    return None


def declared_size(headers: Headers) -> int:
    """The length of the body, or 0 if it comes in chunks."""
    return 0 if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))


def choose_form(route: Route, query: bytes, ticket: Ticket) -> Form:
    headers = ticket.headers
    if route.operation == "infer":
        return oip.Infer(route.loss, route.version, query, headers, ticket.gateway.limits)
    content_type = headers.get(b"content-type", b"")
    if route.operation == "batch":
        return batch_form(query, content_type)
    return one_call(
        route.loss, route.operation == "gradient", query, content_type, headers.get(b"accept", b"")
    )
