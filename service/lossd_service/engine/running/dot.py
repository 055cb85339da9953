"""A linear model with one output, the usual objective: a block's features come from memory only once."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lossd_service.losses import Axes

from ..devices.arrays import as_array, as_tensor
from ..planning.plan import Plan

_STEP_BYTES = 2 << 20  # features that stay in cache between their two products


def is_dot(plan: Plan) -> bool:
    usual = plan.derivatives.keys() - {"gradients.intercept"} == {"gradients.coefficients"}
    single = plan.form.axes is Axes.TERM and plan.layout.inner == 1
    return usual and single and plan.options["reduction"] != "none"


def in_steps(
    first: str,
    model: dict[str, Tensor],
    others: dict[str, Tensor],
    outputs: dict[str, Tensor],
    launch: Callable[[dict[str, Tensor]], str],
) -> str:
    """What `Dot` defines, on the host. A step does so little else that it can be as small as the cache."""
    features, coefficients, intercept = (model[name].numpy() for name in model)
    step = max(1, _STEP_BYTES // features[0].nbytes)
    starts = range(0, len(features), step)
    output, slopes = np.empty((2, len(features)), features.dtype)
    totals, gradient = np.empty(len(starts)), np.zeros(len(coefficients))
    per_row = {name: as_array(tensor) for name, tensor in others.items() if tensor.dim()}
    for index, start in enumerate(starts):
        rows = slice(start, start + step)
        part, own, slope = features[rows], output[rows], slopes[rows]
        np.add(np.matmul(part, coefficients, out=own), intercept, out=own)
        arguments = {first: torch.from_numpy(own), **others}
        arguments |= {name: as_tensor(array[rows]) for name, array in per_row.items()}
        arguments["sum"] = torch.from_numpy(totals[index, ...])
        arguments[f"gradients.{first}"] = torch.from_numpy(slope)
        path = launch(arguments)
        gradient += slope @ part
    outputs["sum"].fill_(totals.sum())
    outputs["gradients.coefficients"].copy_(torch.from_numpy(gradient))
    outputs["gradients.intercept"].fill_(slopes.sum(dtype=float))
    return path
