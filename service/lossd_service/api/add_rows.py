"""A request that adds rows to a run, from its bytes through the engine to the disk."""

from collections.abc import Callable
from functools import partial

from lossd.tensors import Buffer
from lossd_service.api.calls import compute
from lossd_service.api.ticket import Ticket
from lossd_service.runs import NewRows, Run, SentRows

_HEAVY = 256 << 10  # a larger body is decoded on a thread


async def decoded(ticket: Ticket, decode: Callable[[Buffer], SentRows], body: Buffer) -> SentRows:
    if len(body) <= _HEAVY:
        return decode(body)
    return await ticket.in_thread(partial(decode, body), ticket.gateway.codec_thread)


async def add_rows(ticket: Ticket, run: Run, sent: SentRows) -> int:
    """Returns the number of rows, once they are on disk."""
    gateway = ticket.gateway
    rows = NewRows(run.definition, sent, gateway.store.get)
    ticket.hold_more(rows.memory)
    if rows.calls:
        rows.take(await compute(ticket, rows.calls))
    stored = gateway.loop.create_future()

    def done(error: Exception | None) -> None:
        ticket.end_step()
        if not stored.cancelled():
            stored.set_result(error)

    ticket.steps += 1
    gateway.runs.add(run, rows, done)
    try:
        if error := await stored:
            raise error
    finally:
        rows.is_wanted = False
    return rows.count
