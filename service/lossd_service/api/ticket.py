"""One request's way through the guards and the engine.

It runs on callbacks: a task for each request would cost as much as computing a small loss.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from lossd.errors import DeadlineExceeded, Internal, LossdError, Unavailable
from lossd.messages import WireCall
from lossd.result import Outcome
from lossd.tensors import Buffer
from lossd_service.api.access import Headers
from lossd_service.api.form import Form

if TYPE_CHECKING:
    from lossd_service.api.gateway import Gateway
    from lossd_service.engine import Job

Reply = list[Buffer] | LossdError

_REQUEST_OVERHEAD = 16 << 10  # the objects and buffers that any request has
_CALL_OVERHEAD = 2 << 10
_HEAVY = 1 << 20  # a larger body is decoded on a thread
_HEAVY_REPLY = 3 << 20  # and a reply that needs more memory is encoded there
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

    _form: Form

    def __init__(
        self, gateway: Gateway, transport: str, operation: str, headers: Headers, loss: str | None, id: bytes
    ) -> None:
        self.gateway = gateway
        self.transport = transport
        self.operation = operation
        self.headers = headers
        self.loss = loss
        self.id = id
        self.started = monotonic()
        self.held = 0
        self.closed = False
        self.error: LossdError | None = None  # why the request as a whole failed or was stopped
        self.losses: list[str] = []  # each call's loss as the caller named it
        self.outcomes: list[Any] = []  # each call stands here until its outcome takes its place
        self._jobs: list[Job] = []
        self._busy = 0  # jobs and steps under way, whose memory is not free yet
        self._is_computed = False
        self._reply_size = 0
        self._done: Callable[[Reply], None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def admit(self, memory: int = 0) -> None:
        """Takes on the work, which is expected to need this much memory, or refuses it."""
        gateway = self.gateway
        if not gateway.ready and gateway.draining.is_set():
            raise shutting_down()
        if memory * 2 > gateway.budget.limit:  # a mere guess must not make it too large ever to be served
            memory = gateway.budget.limit // 2
        self.hold(memory)
        gateway.track(self)

    def hold(self, memory: int) -> None:
        self.held = self.gateway.budget.resize(self.held, memory + _REQUEST_OVERHEAD)

    def limit_time(self, seconds: float) -> None:
        """Sets the caller's own deadline."""
        if seconds < self.gateway.limits.timeout and self._timer is None:
            error = DeadlineExceeded(f"the call took longer than the caller's timeout of {seconds:g} s")
            left = self.started + seconds - monotonic()
            self._timer = self.gateway.loop.call_later(max(left, 0), self.stop, error)

    def stop(self, error: LossdError) -> None:
        """Ends each unfinished call with this error, at its next block."""
        if self.error is None and not self._is_computed:
            self.error = error
            for job in self._jobs:
                job.cancel(error)

    def serve(self, form: Form, body: Buffer, done: Callable[[Reply], None]) -> None:
        """Decodes, computes and encodes. `done` is called once, maybe at once, unless `close` comes first."""
        self._form, self._done = form, done
        size = len(body)
        try:
            self.gateway.limits.check_request(size, form.is_json)
            if size <= _HEAVY or form.only_views:
                self._start(size, form.decode(body))
            else:
                self.hold(max(size * form.request_cost, self.held - _REQUEST_OVERHEAD))
                self._on_thread(partial(form.decode, body), partial(self._start, size))
        except Exception as fault:
            self._fail(fault)

    def close(self, error: LossdError | None = None) -> None:
        """Ends the request, with an error if it failed or its caller left. Only the first call counts."""
        if self.closed:
            return
        self.closed, self._done = True, None
        if error is not None:
            self.stop(error)
            self.error = _forget_frames(error)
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
            return _forget_frames(error)
        log.error("internal error", exc_info=error, extra={"request_id": self.id.decode()})
        return Internal(f"internal error; the server's log has it under request {self.id.decode()}")

    def _start(self, size: int, calls: Sequence[WireCall | LossdError]) -> None:
        form = self._form
        if form.timeout:
            self.limit_time(form.timeout)
        self.outcomes += calls
        for call in calls:
            self.losses.append(call.loss if type(call) is WireCall else "")
        self._submit(0, size * form.request_cost + len(calls) * _CALL_OVERHEAD)

    def _submit(self, index: int, memory: int) -> None:
        if self.error is not None:
            raise self.error
        gateway, outcomes, engine = self.gateway, self.outcomes, self.gateway.engine
        jobs, extra_cost = [], self._form.reply_cost - 1
        for call in outcomes[index : index + _CALLS_PER_TURN]:
            if type(call) is WireCall:
                try:
                    job = engine.prepare(call.loss, call.gradient, call.tensors, call.options)
                    if job.size > gateway.budget.limit:
                        raise gateway.budget.too_large(job.size)
                except Exception as fault:
                    outcomes[index] = self.explain(fault)
                else:
                    if job.reply_size > _HEAVY:
                        job.empty = self._form.empty
                    jobs.append((index, job))
                    memory += job.size + job.reply_size * extra_cost
                    self._reply_size += job.reply_size
            index += 1
        gateway.limits.check_reply(self._reply_size)
        self.hold(memory)
        for place, job in jobs:
            engine.submit(job, partial(self._finish_job, place))
            self._jobs.append(job)
            self._busy += 1
        if index < len(outcomes):
            self._busy += 1
            gateway.loop.call_soon(self._resume, partial(self._submit, index, memory))
        elif not self._busy:
            self._encode()

    def _finish_job(self, index: int, outcome: Outcome) -> None:
        self.outcomes[index] = outcome
        self._busy -= 1
        if not self._busy:
            if self._done is not None:
                self._encode()
            elif self.closed:
                self._release()

    def _encode(self) -> None:
        self._is_computed = True
        self._jobs.clear()
        self.error = None  # if one stopped any calls, it is now among their outcomes
        form, outcomes = self._form, self.outcomes
        try:
            weight = self._reply_size * form.reply_cost + len(outcomes) * _CALL_OVERHEAD
            if weight <= _HEAVY_REPLY or form.only_views:
                self._reply(form.encode(outcomes))
            else:
                self._on_thread(partial(form.encode, outcomes), self._reply)
        except Exception as fault:
            self._fail(fault)

    def _reply(self, pieces: list[Buffer]) -> None:
        self.gateway.limits.check_reply(sum(map(len, pieces)))
        done, self._done = self._done, None
        if done is not None:
            done(pieces)

    def _fail(self, fault: Exception) -> None:
        error, done, self._done = self.explain(fault), self._done, None
        self.stop(error)
        if done is not None:
            done(error)

    def _on_thread(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        self._busy += 1
        future = self.gateway.loop.run_in_executor(self.gateway.codec_thread, work)
        future.add_done_callback(partial(self._back_from_thread, then))

    def _back_from_thread(self, then: Callable[[Any], None], future: asyncio.Future[Any]) -> None:
        fault = future.exception()
        self._resume(
            partial(self._fail, fault) if isinstance(fault, Exception) else partial(then, future.result())
        )

    def _resume(self, step: Callable[[], None]) -> None:
        self._busy -= 1
        if self._done is not None:
            try:
                step()
            except Exception as fault:
                self._fail(fault)
        elif self.closed and not self._busy:
            self._release()

    def _release(self) -> None:
        self.held = self.gateway.budget.resize(self.held, 0)
        self.gateway.admitted.pop(self, None)
        self.outcomes, self._jobs = [], []


def _forget_frames(error: LossdError) -> LossdError:
    """A traceback's frames would keep the request's tensors alive until the next garbage collection."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return error
