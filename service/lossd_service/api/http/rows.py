"""The route that adds rows to a run."""

from urllib.parse import parse_qsl

from lossd import messages
from lossd.errors import InvalidArgument
from lossd.tensors import Buffer
from lossd_service.api.add_rows import add_rows, decoded
from lossd_service.api.codecs import runs, safetensors
from lossd_service.api.handler import AsyncHandler, Handler
from lossd_service.api.ticket import Ticket


def rows_handler(name: str, ticket: Ticket, query: bytes) -> Handler:
    """The run is found before the body is read, so that a slow body cannot reach a later run."""
    options = dict(parse_qsl(query.decode(errors="replace"), keep_blank_values=True)) if query else {}
    for key in sorted(options.keys() - {"uid"}):
        raise InvalidArgument(f"{key[:80]} is unknown; the query takes only uid", key[:80])
    run = ticket.gateway.runs.open(name, options.get("uid"))
    content_type = ticket.headers.get(b"content-type", b"")
    if safetensors.is_named_in(content_type):
        raise InvalidArgument(f"rows are JSON or {messages.CONTENT_TYPE}, since safetensors holds no text")
    is_json = not content_type.lower().startswith(messages.CONTENT_TYPE.encode())

    async def answer(ticket: Ticket, body: Buffer) -> bytes:
        sent = await decoded(ticket, runs.decode_json_rows if is_json else runs.decode_protobuf_rows, body)
        if sent.run and sent.run != name:
            raise InvalidArgument("the path and the body name different runs", "run")
        run.check_uid(sent.uid)
        return b'{"rows":%d}' % await add_rows(ticket, run, sent)

    return AsyncHandler(answer, runs.JSON_COST if is_json else runs.PROTOBUF_COST, is_json)
