"""A linear model's features, dense or sparse, a step of rows at a time."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossd_service.losses import Finite

from ..devices.cache import TensorCache
from ..devices.device import Device, Transfer
from ..faults import check_whole
from ..job import Job
from ..planning.plan import Plan
from . import one_output, sparse
from .sparse import SparseRows

STRIPE = 1 << 20  # coefficients up to this many are summed in float64; more, a stripe at a time
_SPARSE_STEP = 1 << 19  # entries


class DenseFeatures:
    def __init__(self, job: Job, device: Device, facts: TensorCache) -> None:
        self._given, self._rows = job.tensors["features"], max(job.plan.layout.rows, 1)
        placed = device.resident(self._given) if "features" in job.refs else self._given
        self._placed = placed.reshape(self._rows, -1) if job.plan.elements else placed
        self.is_resident = isinstance(placed, Tensor)

    def send(self, transfer: Transfer, rows: slice, dtype: np.dtype, counted: np.ndarray | None) -> Any:
        """With `counted`, what is not finite is an error, or 0 in a row that does not count."""
        features = transfer.send(self._placed[rows], (rows.stop - rows.start, -1), dtype)
        if counted is not None:
            is_finite = features.isfinite()
            for row in np.flatnonzero(counted & ~is_finite.all(1).cpu().numpy())[:1].tolist():
                self.check(rows.start + row)
            features = torch.where(is_finite, features, 0.0)
        return features.view(-1, self._given.shape[-1])

    def check(self, row: int) -> None:
        part = self._given.reshape(self._rows, -1)[row]
        check_whole("features", Finite, part, row * part.size, self._given.shape)


class SparseFeatures:
    """On the host only."""

    is_resident = False

    def __init__(self, job: Job, device: Device, facts: TensorCache) -> None:
        self._tensors, self._width = job.tensors, job.plan.shapes["features"][-1]
        sparse.check_structure(job, self._width, facts)

    def send(self, transfer: Transfer, rows: slice, dtype: np.dtype, counted: np.ndarray | None) -> Any:
        features = SparseRows.of(self._tensors, rows, self._width, dtype)
        if counted is None:
            return features
        spoilt = features.rows_not_finite()
        for row in spoilt[counted[spoilt]][:1].tolist():
            self.check(rows.start + row)
        return features.with_values(np.nan_to_num(features.values, posinf=0, neginf=0))

    def check(self, row: int) -> None:
        sparse.check_row(self._tensors, row)


def product(device: Device, left: Any, right: Any, out: Tensor | None = None) -> Tensor:
    """Of two matrices, either of which may be sparse features."""
    if isinstance(right, SparseRows):
        return torch.from_numpy(right.transposed @ left.numpy().T).T
    if isinstance(left, SparseRows) and out is not None:
        return out.copy_(torch.from_numpy(left.matrix @ right.numpy()))
    return device.product(left, right, out)


def rows_per_step(plan: Plan, device: Device, tile: int = 0, is_resident: bool = True) -> int:
    """Few enough for the features to stay in cache, unless reading the coefficients costs more."""
    rows, size = max(plan.layout.rows, 1), plan.compute.itemsize
    features = max(plan.entries // rows, 1) * size
    output = max(plan.elements // rows, 1) * size
    coefficients = math.prod(plan.shapes["coefficients"])
    if plan.sparse:
        entries = max(_SPARSE_STEP, 4 * plan.shapes["features"][-1])
        step = max(1, min(entries * size // features, device.output_bytes // output))
    elif coefficients <= STRIPE // 16:
        converted = plan.dtypes["features"] != plan.compute
        most = min(device.feature_bytes, device.output_bytes) if converted else device.feature_bytes
        if one_output.applies(plan, device) and not converted:  # it takes its own steps through the cache
            most = max(most, min(8 * most, rows * features // (2 * device.lanes)))
        step = max(1, min(most // features, device.resident_elements * size // output))
    else:
        steps = -(-rows // max(1, device.output_bytes // (features + output)))
        if device.is_host and rows >= 64 * device.lanes:  # as many for each lane
            steps = -(-steps // device.lanes) * device.lanes
        step = -(-rows // steps)
        step = step if step < 512 else -(-step // 128) * 128  # whole tiles of the matrix products
    if not (device.is_host or is_resident or coefficients > STRIPE):  # uploads overlap in small steps
        step = min(step, max(1, 8 * device.block_elements * size // features))
    return step - step % tile if tile and step > tile else step
