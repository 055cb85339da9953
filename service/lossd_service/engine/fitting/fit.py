"""A fit from its start to its reply. It runs on a thread of its own, and hands its blocks to the engine's."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from lossd.result import Fit, Result
from lossd_service.losses.checkpoints import stop_if_cancelled

from ..job import Job
from ..large.runner import Runtime
from ..linear import sparse
from .design import Design, SparseDesign
from .hessian import MOST_IN_MATRIX
from .newton import Newton
from .objective import OutputLoss
from .problem import Problem
from .request import FitRequest

Run = Callable[[Mapping[str, np.ndarray], Mapping[str, Any]], Coroutine[Any, Any, Result]]

_OUTPUTS, _PARAMETERS, _MATRICES = 14, 30, 5  # arrays of each kind that a fit holds at once
_LEAST_MEMORY = 16 << 20  # which also bounds the threads


def memory(request: FitRequest) -> int:
    plan = request.plan
    parameters = math.prod(plan.shapes["coefficients"])
    numbers = _OUTPUTS * plan.elements + _PARAMETERS * parameters + plan.scratch
    numbers += _MATRICES * parameters**2 * (parameters <= MOST_IN_MATRIX) + 5 * plan.entries * plan.sparse
    return _LEAST_MEMORY + 8 * numbers


def start_fit(job: Job, request: FitRequest, runtime: Runtime, lanes: int, run: Run) -> Awaitable[Fit]:
    """`run` makes a gradient call to the job's loss."""
    loop = asyncio.get_running_loop()

    def fold(work: Callable[[Any], Any], items: Iterable[Any], add: Callable[[Any], object]) -> None:
        job.stop_if_cancelled()
        if len(items := list(items)) > 1:
            asyncio.run_coroutine_threadsafe(
                runtime.executor.fold(job, work, items, add, lanes), loop
            ).result()
        else:
            add(work(*items))

    def call(tensors: Mapping[str, np.ndarray], options: Mapping[str, Any]) -> Result:
        job.stop_if_cancelled()
        return asyncio.run_coroutine_threadsafe(run(tensors, options), loop).result()

    @np.errstate(all="ignore")
    def work() -> Fit:
        torch.set_num_threads(1)
        stop_if_cancelled.set(job.stop_if_cancelled)
        if job.plan.sparse:
            sparse.check_structure(job, job.plan.shapes["features"][-1], runtime.facts)
        design = (SparseDesign if job.plan.sparse else Design)(job, request.fit_intercept, fold)
        problem = Problem(job, request, design, OutputLoss(job, call))
        newton = Newton(problem)
        newton.minimise()
        return problem.reply(newton.parameters, newton.point, newton.iterations)

    thread = ThreadPoolExecutor(1, "lossd-fit")
    fitted = loop.run_in_executor(thread, work)
    thread.shutdown(wait=False)
    return fitted
