"""A call with only `sum` and `count`: the last step alone, for a caller who has added up many replies."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lossd.errors import InvalidArgument
from lossd.result import Result
from lossd_service.losses import Loss, NonNegative, Real

from .faults import check_whole
from .job import Job, Prepared
from .large.executor import Executor
from .planning import fields
from .planning.reduction import Reduction

TOTALS = ("sum", "count")
_MOST = 1 << 16  # since a last step is Python, one number at a time


def prepare(loss: Loss, gradient: bool, given: Mapping[str, Any], executor: Executor) -> Job:
    size = 4 * 8 * min(getattr(given.get("sum"), "size", 1), _MOST)
    job = Job(Prepared(loss.name, None, reply_size=size, size=size), {}, {}, {})
    job.task = lambda: executor.run(job, lambda: _finish(loss, gradient, given))
    return job


def _finish(loss: Loss, gradient: bool, given: Mapping[str, Any]) -> Result:
    """`values` has the value of each sum and count, and the gradient is each one's slope by its own sum."""
    options = {
        name: fields.option_value(loss, name, it)
        for name, it in given.items()
        if name in ("scale", "reduction")
    }
    for name in given.keys() ^ {*TOTALS, *options}:
        raise InvalidArgument(
            "a call with `sum` or `count` takes both, `scale` and `reduction`, and no more", name[:80]
        )
    sums, counts = (fields.input_value(name, given[name]).astype(float) for name in TOTALS)
    if sums.shape != counts.shape or sums.size > _MOST:
        raise InvalidArgument(f"sum and count need one shape, of at most {_MOST:,} numbers", "count")
    check_whole("sum", Real, sums)
    check_whole("count", NonNegative, counts)
    example = {name: it for name, it in loss.traits.example.items() if name in loss.options}
    options = fields.check_options(loss, False, example | options, loss.forms[0].inputs)
    reduction = Reduction(
        loss, "sum", options["reduction"] == "mean", loss.traits.finish, options["scale"], {}
    )
    with np.errstate(all="ignore"):
        total, count = float(sums.sum()), float(counts.sum())
        values = reduction.values(sums, counts, np.empty_like(sums))
    if np.isnan(values).any():
        raise reduction.undefined()
    result = Result(reduction.value(total, count), total, count, sums=sums, counts=counts, values=values)
    if gradient:
        slopes = [
            reduction.factors(*pair)[0]
            for pair in zip(sums.ravel().tolist(), counts.ravel().tolist(), strict=True)
        ]
        if np.isnan(slopes).any():
            raise InvalidArgument(f"{loss.name} is infinite, so it has no defined gradient", "sum")
        result.gradients["sum"] = np.reshape(slopes, sums.shape)
    return result
