"""A linear model with one output, the usual objective: a block's features come from memory only once."""

import numpy as np
import torch
from torch import Tensor

from lossd_service.losses import Axes

from ..devices.arrays import as_array, as_tensor
from ..devices.device import Device
from ..large.block import BlockRun
from ..planning.partition import Block
from ..planning.plan import Plan

_STEP_BYTES = 2 << 20  # features that stay in cache between their two products


def applies(plan: Plan, device: Device) -> bool:
    usual = {it.input for it in plan.outputs.values()} - {"", "intercept"} == {"coefficients"}
    single = plan.form.axes is Axes.TERM and plan.layout.inner == 1
    return usual and single and plan.partition.independent and device.is_host and not plan.sparse


def run_in_steps(
    run: BlockRun,
    block: Block,
    features: Tensor,
    coefficients: Tensor,
    intercept: Tensor | None,
    offset: Tensor | None,
) -> dict[str, Tensor]:
    """The block's share of the gradients. A step does so little else that it can be as small as the cache."""
    first, arguments = run.grid.plan.form.first, run.arguments(block)
    matrix, vector, bias = (
        features.numpy(),
        coefficients.numpy()[0],
        0 if intercept is None else intercept.item(),
    )
    step = max(1, _STEP_BYTES // matrix[0].nbytes)
    starts = range(0, len(matrix), step)
    output, slopes = np.empty((2, len(matrix)), matrix.dtype)
    totals, gradient = np.empty(len(starts)), np.zeros(len(vector))
    per_row = {name: as_array(tensor) for name, tensor in arguments.items() if tensor.dim()}
    for index, start in enumerate(starts):
        rows = slice(start, start + step)
        part, own, slope = matrix[rows], output[rows], slopes[rows]
        np.add(np.matmul(part, vector, out=own), bias, out=own)
        if offset is not None:
            own += offset.numpy()[rows, 0]
        stepped = {first: torch.from_numpy(own), **arguments}
        stepped |= {name: as_tensor(array[rows]) for name, array in per_row.items()}
        stepped["sum"] = torch.from_numpy(totals[index, ...])
        stepped[f"gradients.{first}"] = torch.from_numpy(slope)
        run.launch(block, stepped)
        gradient += slope @ part
    arguments["sum"].fill_(totals.sum())
    return {"coefficients": torch.from_numpy(gradient), "intercept": torch.tensor(slopes.sum(dtype=float))}
