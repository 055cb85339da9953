"""A second try for a call whose terms left the range of their type, although its result may fit."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import replace

from lossd.result import Result

from ..job import Job
from ..planning.plan import Plan
from ..planning.reduction import Undefined

_ZOOM = 2.0**530  # brings the square of any residual into the range of a float64


async def within_range(job: Job, run: Callable[[], Awaitable[Result]]) -> Result:
    """Runs the job, and if its sum is out of range, again: in float64, or with a root's residuals zoomed."""
    plan, total = job.plan, math.inf
    zooms = plan.least_sum > 0
    try:
        result = await run()
        if plan.least_sum < (total := result.sum) < math.inf or not result.count:
            return result
        if not zooms and plan.formula.dtype == "float64":
            return result
        del result
    except Undefined:
        if not zooms and plan.formula.dtype == "float64":
            raise
    zoom = _ZOOM if total < 1 else 1 / _ZOOM
    job.plan = _zoomed(plan, zoom) if zooms else replace(plan, formula=plan.formula._replace(dtype="float64"))
    result = await run()
    result.sum = result.sum / zoom / zoom if zooms else result.sum
    return result


def _zoomed(plan: Plan, zoom: float) -> Plan:
    penalties = {name: strength * zoom for name, strength in plan.reduction.penalties.items()}
    reduction = replace(plan.reduction, scale=plan.reduction.scale / zoom, penalties=penalties)
    return replace(plan, numbers=plan.numbers | {"zoom": zoom}, reduction=reduction)
