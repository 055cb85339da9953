"""Gathers small calls into blocks, and runs those on the event loop.

There is no timer: a block takes the calls that have arrived when the loop comes round to it.
"""

import asyncio
import logging
import time
import weakref
from collections import deque
from collections.abc import Hashable, Sequence

from lossd.errors import Internal, LossdError
from lossd.result import Outcome

from ..kernels.cache import Kernels
from ..planning.plan import Plan
from .job import Job, Observer
from .joined import Group, Member

log = logging.getLogger("lossd.engine")

BLOCK = 1 << 16  # elements in a block
TURN = 0.001  # seconds of blocks before the loop gets a turn


class _Block:
    __slots__ = ("elements", "jobs", "key")

    def __init__(self, key: Hashable) -> None:
        self.key, self.elements = key, 0
        self.jobs: list[Job] = []


class Batcher:
    def __init__(self, kernels: Kernels, observer: Observer | None) -> None:
        self._kernels = kernels
        self._observer = observer
        self._loop = asyncio.get_running_loop()
        self._groups: weakref.WeakValueDictionary[str, Group] = weakref.WeakValueDictionary()
        self._open: dict[Hashable, _Block] = {}
        self._blocks: deque[_Block] = deque()
        self._scheduled = False

    def member(self, plan: Plan) -> Member:
        """The plan's place among those that can share its blocks."""
        key = Group.key(plan)
        if (group := self._groups.get(key)) is None:
            group = self._groups[key] = Group(plan, self._kernels)
        return Member(plan, group)

    def add(self, job: Job) -> None:
        key: Hashable = job.member.group
        if job.plan.shared:
            key = (key, *[(job.tensors[name].dtype, job.tensors[name].tobytes()) for name in job.plan.shared])
        block = self._open.get(key)
        if block is None or block.elements >= BLOCK:
            block = self._open[key] = _Block(key)
            self._blocks.append(block)
            if not self._scheduled:
                self._scheduled = True
                self._loop.call_soon(self._run_blocks)
        block.jobs.append(job)
        block.elements += job.member.elements

    def _run_blocks(self) -> None:
        now = time.perf_counter()
        deadline = now + TURN
        while self._blocks and now < deadline:
            block = self._blocks.popleft()
            if self._open.get(block.key) is block:
                del self._open[block.key]
            self._serve(block.jobs, block.elements, now)
            now = time.perf_counter()
        self._scheduled = bool(self._blocks)
        if self._scheduled:
            self._loop.call_soon(self._run_blocks)

    def _serve(self, jobs: list[Job], elements: int, started: float) -> None:
        live = [job for job in jobs if job.error is None]
        outcomes = self._outcomes(live, elements, started) if live else ()
        if len(live) < len(jobs):
            computed = iter(outcomes)
            outcomes = [job.error or next(computed) for job in jobs]
        for job, outcome in zip(jobs, outcomes, strict=True):
            try:
                job.done(outcome)
            except Exception:
                log.exception("a reply failed")

    def _outcomes(self, jobs: list[Job], elements: int, started: float) -> Sequence[Outcome]:
        try:
            outcomes, path = jobs[0].member.group.run(jobs)
        except LossdError as error:  # in a tensor that they all share
            return [error] * len(jobs)
        except Exception:
            if len(jobs) > 1:
                return [self._outcomes([job], job.member.elements, started)[0] for job in jobs]
            log.exception("%s failed", jobs[0].loss)
            return [Internal(f"{jobs[0].loss} failed in the service")]
        if self._observer:
            took = time.perf_counter() - started
            self._observer.block(path, "cpu", len(jobs), elements, started - jobs[0].arrived, took)
        return outcomes
