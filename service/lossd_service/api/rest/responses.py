"""A reply or an error as an HTTP response."""

from collections.abc import Iterator
from dataclasses import dataclass

from lossd.errors import LossdError, Unauthenticated, Unavailable
from lossd.tensors import Buffer
from lossd_service.api.form import Form
from lossd_service.api.oip import rest_form as oip
from lossd_service.api.rest.forms import JSON
from lossd_service.api.rest.json_replies import encode_error
from lossd_service.api.ticket import Reply, Ticket

SLICE = 512 << 10  # of a large body or reply, moved before other requests get a turn


@dataclass(slots=True)
class Response:
    status: int
    content_type: str
    headers: tuple[tuple[bytes, bytes], ...]  # all but the type, the length and the request's id
    pieces: list[Buffer]
    error: LossdError | None = None

    def slices(self) -> Iterator[Buffer]:
        for piece in self.pieces:
            view = memoryview(piece)
            for start in range(0, len(view), SLICE):
                yield view[start : start + SLICE]


def error_response(error: LossdError, operation: str = "") -> Response:
    encode = oip.encode_error if operation in ("infer", "oip") else encode_error
    headers: tuple[tuple[bytes, bytes], ...] = ((b"x-content-type-options", b"nosniff"),)
    if isinstance(error, Unavailable):
        headers += ((b"retry-after", b"1"),)
    elif isinstance(error, Unauthenticated):
        headers += ((b"www-authenticate", b"Bearer"),)
    return Response(error.http_status, JSON, headers, [encode(error)], error)


def response_of(reply: Reply, ticket: Ticket, form: Form) -> Response:
    if isinstance(reply, LossdError):
        return error_response(reply, ticket.operation)
    return Response(200, form.content_type, form.headers, reply)
