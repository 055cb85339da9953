"""A fit from its start to its reply. It runs on a thread of its own, and hands its blocks to the engine's."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from lossd.errors import InvalidArgument
from lossd.result import Fit, Result
from lossd_service.losses import Finite
from lossd_service.losses.checkpoints import stop_if_cancelled

from ..faults import check_whole
from ..job import Job
from ..large.runner import Runtime
from ..linear import sparse
from .design import Design, SparseDesign
from .hessian import MOST_IN_MATRIX
from .newton import Newton
from .objective import OutputLoss, Point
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
            asyncio.run_coroutine_threadsafe(runtime.executor.fold(job, work, items, add, lanes), loop).result()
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
        return _fit(job, request, design, OutputLoss(job, call))

    thread = ThreadPoolExecutor(1, "lossd-fit")
    fitted = loop.run_in_executor(thread, work)
    thread.shutdown(wait=False)
    return fitted


def _fit(job: Job, request: FitRequest, design: Design, loss: OutputLoss) -> Fit:
    plan, reduction = job.plan, job.plan.reduction
    start, offset = _start(job, design)
    point = _first_point(job, design, loss, start, offset)
    if not any(reduction.penalties.values()) and reduction.finish:
        loss.skip_last_step(point)
        point = loss.at(point.output)
    if not np.isfinite(gradient := design.transposed_times(point.slopes)).all():
        design.tidy(loss.counted(design.rows))
        if not np.isfinite(gradient := design.transposed_times(point.slopes)).all():
            raise InvalidArgument(f"{plan.loss.name} has no finite gradient at the start; scale the data down", "features")

    design.measure()
    start[-1] += design.mean @ start[:-1]
    gradient[:-1] -= np.outer(design.mean, gradient[-1])
    ignorant = (start.any() and loss.try_at(offset)) or point
    unit = max(np.abs(it.slopes).sum() for it in (point, ignorant)) or 1.0
    is_level = start.shape[1] > 1 and not loss.is_elementwise and _is_level(loss, point)
    if is_level and not reduction.penalties.get("l1"):
        start -= start.mean(1, keepdims=True)
    newton = Newton(request, design, loss, start, point, gradient, is_level, float(unit))
    newton.minimise()

    coefficients, point = newton.parameters[:-1], newton.point
    intercept = newton.parameters[-1] - design.mean @ coefficients
    intercept -= intercept.mean() if is_level else 0
    penalty, shape, dtype = newton.penalty(newton.parameters), plan.shapes["coefficients"], plan.options["dtype"] or float
    return Fit(
        np.ascontiguousarray(coefficients.T, dtype).reshape(shape),
        intercept.astype(dtype).reshape(shape[:-1]),
        reduction.value(point.sum, point.count, penalty),
        reduction.scale * penalty,
        newton.iterations,
    )


def _start(job: Job, design: Design) -> tuple[np.ndarray, np.ndarray]:
    """The parameters to start from, and the output of a model that is all 0."""
    start = np.zeros((design.width + 1, math.prod(job.plan.shapes["coefficients"][:-1])))
    for name, part in ("coefficients", start[:-1].T), ("intercept", start[-1]):
        if name in job.tensors:
            check_whole(name, Finite, job.tensors[name])
            part[...] = job.tensors[name].reshape(part.shape if name == "coefficients" else -1)
    offset = np.zeros((design.rows, start.shape[1]))
    if job.plan.has_offset:
        offset[...] = job.tensors["offset"].reshape(offset.shape)
    return start, offset


def _first_point(job: Job, design: Design, loss: OutputLoss, start: np.ndarray, offset: np.ndarray) -> Point:
    name, first = job.plan.loss.name, job.plan.form.first
    output = offset + design.times(start) if start.any() else offset
    if start.any() and not np.isfinite(output).all():
        design.tidy(loss.counted(design.rows))
        output = offset + design.times(start)
    try:
        point = loss.at(output, loss.is_elementwise)
    except InvalidArgument as error:
        if error.field != first:
            raise
        field = "offset" if job.plan.has_offset else "coefficients"
        raise error.reworded(f"at the start, {error.message} (it is the model's output); change `{field}`", field) from None
    if not point.count:
        raise InvalidArgument("no row counts, so there is nothing to fit", "sample_weight")
    if not math.isfinite(point.value):
        raise InvalidArgument(f"{name} is infinite at the start; look for an infinite target or offset", "target")
    return point


def _is_level(loss: OutputLoss, point: Point) -> bool:
    """Whether adding one number to every output changes nothing, as behind a softmax."""
    shifted = (loss.try_at(point.output + shift) for shift in (-1.0, 1.0))
    size = np.abs(point.slopes).max()
    return all(it and np.abs(it.slopes - point.slopes).max() <= 1e-12 * size for it in shifted) and bool(
        np.abs(point.slopes.sum(1)).max() <= 1e-12 * size
    )
