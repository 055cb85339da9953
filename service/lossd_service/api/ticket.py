"""One request's way through the guards and the engine.

It runs on callbacks: a task for each request would cost as much as computing a small loss.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from lossd.errors import DeadlineExceeded, Internal, LossdError, Unavailable
from lossd.messages import WireCall
from lossd.tensors import Buffer
from lossd_service.api.access import Headers
from lossd_service.api.form import Form, Outcome

if TYPE_CHECKING:
    from lossd_service.api.gateway import Gateway
    from lossd_service.engine import Job

Reply = list[Buffer] | LossdError

_REQUEST_OVERHEAD = 16 << 10  # the objects and buffers that any request has
_CALL_OVERHEAD = 2 << 10
_HEAVY = 1 << 20  # more bytes than this are decoded or encoded on a thread
_CALLS_PER_TURN = 256  # of a long batch, before other requests get a turn

log = logging.getLogger("lossd")


class Cancelled(LossdError):
    """The caller went away. Only logs and metrics see this."""

    code = "CANCELLED"
    http_status = 499

    def __init__(self) -> None:
        super().__init__("the caller went away")


def shutting_down() -> Unavailable:
    return Unavailable("the server is shutting down; retry")


class Ticket:
    """Call `admit` before reading the body, `serve` with it, and `close` once the reply has left."""

    error: LossdError | None = None  # why the request as a whole failed or was stopped
    closed = False
    held = 0
    losses: Sequence[str] = ()  # each call's loss as the caller named it
    outcomes: Sequence[Outcome] = ()
    _form: Form
    _done: Callable[[Reply], None] | None = None
    _jobs: Sequence[Job] = ()
    _busy = 0  # jobs and steps under way, whose memory is not free yet
    _reply_size = 0
    _timer: asyncio.TimerHandle | None = None

    def __init__(
        self, gateway: Gateway, transport: str, operation: str, headers: Headers, loss: str | None, id: bytes
    ) -> None:
        self.gateway = gateway
        self.transport = transport
        self.operation = operation
        self.headers = headers
        self.loss = loss
        self.id = id
        self.started = time.monotonic()

    def admit(self, memory: int = 0) -> None:
        """Takes on the work, which is expected to need this much memory, or refuses it."""
        gateway = self.gateway
        if gateway.draining.is_set():
            raise shutting_down()
        self.hold(min(memory, gateway.budget.limit // 2))  # a mere guess must never be the reason to refuse
        gateway.track(self)

    def hold(self, memory: int) -> None:
        memory += _REQUEST_OVERHEAD
        self.gateway.budget.resize(self.held, memory)
        self.held = memory

    def limit_time(self, seconds: float) -> None:
        """Sets the caller's own deadline."""
        if seconds < self.gateway.limits.timeout and self._timer is None:
            error = DeadlineExceeded(f"the call took longer than the caller's timeout of {seconds:g} s")
            left = self.started + seconds - time.monotonic()
            self._timer = self.gateway.loop.call_later(max(left, 0), self.stop, error)

    def stop(self, error: LossdError) -> None:
        """Ends each unfinished call with this error, at its next block."""
        if self.error is None and (self._busy or not self.outcomes):
            self.error = error
            for job in self._jobs:
                job.cancel(error)

    def serve(self, form: Form, body: Buffer, done: Callable[[Reply], None]) -> None:
        """Decodes, computes and encodes. `done` is called once, maybe at once, unless `close` comes first."""
        self._form, self._done = form, done
        size = len(body)
        if size <= _HEAVY:
            self._step(self._start, size, self._attempt(self._decode, body))
        else:
            self._on_thread(self._decode, body, partial(self._step, self._start, size))

    async def answer(self, form: Form, body: Buffer) -> list[Buffer]:
        """`serve` as a coroutine."""
        future: asyncio.Future[Reply] = self.gateway.loop.create_future()
        self.serve(form, body, lambda reply: None if future.done() else future.set_result(reply))
        reply = await future
        if isinstance(reply, LossdError):
            raise reply
        return reply

    def close(self, error: LossdError | None = None) -> None:
        """Ends the request, with an error if it failed or its caller left. Only the first call counts."""
        if self.closed:
            return
        self.closed, self._done = True, None
        if error is not None:
            self.stop(error)
            self.error = error
        if self._timer is not None:
            self._timer.cancel()
        for watcher in self.gateway.watchers:
            try:
                watcher(self)
            except Exception as fault:
                self.explain(fault)
        if not self._busy:
            self._release()

    def explain(self, error: Exception) -> LossdError:
        """What the caller is told. A fault of ours is logged, and its details stay there."""
        if isinstance(error, LossdError):
            return error
        log.error("internal error", exc_info=error, extra={"request_id": self.id.decode()})
        return Internal(f"internal error; the server's log has it under request {self.id.decode()}")

    def _decode(self, body: Buffer) -> Sequence[WireCall | LossdError]:
        self.gateway.limits.check_request(len(body), self._form.is_json)
        return self._form.decode(body)

    def _start(self, size: int, calls: Sequence[WireCall | LossdError] | LossdError) -> None:
        if isinstance(calls, LossdError):
            raise calls
        if self._form.timeout:
            self.limit_time(self._form.timeout)
        self.losses = ["" if isinstance(call, LossdError) else call.loss for call in calls]
        self.outcomes, self._jobs = [*calls], []  # type: ignore[list-item]  # each call makes way for its own
        self._submit(0, size * self._form.request_cost + len(calls) * _CALL_OVERHEAD)

    def _submit(self, first: int, memory: int) -> None:
        gateway, outcomes = self.gateway, self.outcomes
        assert isinstance(outcomes, list) and isinstance(self._jobs, list)
        if self.error is not None:
            raise self.error
        end = min(first + _CALLS_PER_TURN, len(outcomes))
        jobs, extra_cost = [], self._form.reply_cost - 1
        for index in range(first, end):
            call = outcomes[index]
            if isinstance(call, WireCall):
                try:
                    job = gateway.engine.prepare(call.loss, call.gradient, call.tensors, call.options)
                    if job.size > gateway.budget.limit:
                        raise gateway.budget.too_large(job.size)
                except Exception as error:
                    outcomes[index] = _forget_frames(self.explain(error))
                else:
                    jobs.append((index, job))
                    memory += job.size + job.reply_size * extra_cost
                    self._reply_size += job.reply_size
        gateway.limits.check_reply(self._reply_size)
        self.hold(memory)
        for index, job in jobs:
            gateway.engine.submit(job, partial(self._finish_job, outcomes, index))
            self._jobs.append(job)
            self._busy += 1
        if end < len(outcomes):
            self._busy += 1
            gateway.loop.call_soon(self._resume, partial(self._step, self._submit, end), memory)
        elif not self._busy:
            self._encode()

    def _finish_job(self, outcomes: list[Outcome], index: int, outcome: Outcome) -> None:
        outcomes[index] = outcome
        self._busy -= 1
        if not self._busy:
            if self.closed:
                self._release()
            elif self._done is not None:
                self._encode()

    def _encode(self) -> None:
        self._jobs, self.error = (), None  # an error that stopped calls is now among their outcomes
        if self._reply_size * self._form.reply_cost + len(self.outcomes) * _CALL_OVERHEAD <= _HEAVY:
            self._reply(self._attempt(self._write, self.outcomes))
        else:
            self._on_thread(self._write, self.outcomes, self._reply)

    def _write(self, outcomes: list[Outcome]) -> list[Buffer]:
        pieces = self._form.encode(outcomes)
        self.gateway.limits.check_reply(sum(map(len, pieces)))
        return pieces

    def _reply(self, reply: Reply) -> None:
        done, self._done = self._done, None
        if done is not None:
            done(reply)

    def _attempt(self, function: Callable[[Any], Any], argument: Any) -> Any:
        try:
            return function(argument)
        except Exception as error:
            return _forget_frames(self.explain(error))

    def _step(self, function: Callable[..., None], *arguments: Any) -> None:
        try:
            function(*arguments)
        except Exception as fault:
            error = _forget_frames(self.explain(fault))
            self.stop(error)
            self._reply(error)

    def _on_thread(self, function: Callable[[Any], Any], argument: Any, then: Callable[[Any], None]) -> None:
        self._busy += 1
        future = self.gateway.loop.run_in_executor(
            self.gateway.codec_thread, self._attempt, function, argument
        )
        future.add_done_callback(lambda future: self._resume(then, future.result()))

    def _resume(self, then: Callable[[Any], None], argument: Any) -> None:
        self._busy -= 1
        if not self.closed:
            then(argument)
        elif not self._busy:
            self._release()

    def _release(self) -> None:
        self.gateway.budget.resize(self.held, 0)
        self.gateway.admitted.pop(self, None)
        self.held, self.outcomes, self._jobs = 0, (), ()
        if self.error is not None:
            _forget_frames(self.error)


def _forget_frames(error: LossdError) -> LossdError:
    """A traceback's frames would keep the request's tensors alive until the next garbage collection."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return error
