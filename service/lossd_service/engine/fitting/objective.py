"""The loss as a function of the model's whole output, through ordinary calls to the engine."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lossd.errors import InvalidArgument
from lossd.result import Result
from lossd_service.losses import PENALTIES, Axes

from ..job import Job
from ..planning.fields import MODEL_INPUTS

Call = Callable[[Mapping[str, np.ndarray], Mapping[str, Any]], Result]

_MODEL_OPTIONS = {*PENALTIES, "n_features", "scale", "dtype"}


class Point(NamedTuple):
    """Arrays have a row for each row of features, and a column for each of the model's outputs."""

    output: np.ndarray
    value: float
    sum: float
    count: float
    slopes: np.ndarray
    bends: np.ndarray | None  # the diagonal of the second derivative, if it was asked for and is offered

    @property
    def pull(self) -> float:
        """The slopes' sizes, summed."""
        return float(np.abs(self.slopes).sum())


class OutputLoss:
    def __init__(self, job: Job, call: Call) -> None:
        """`call` runs a gradient call to the job's loss."""
        self._plan, self._call = (plan := job.plan), call
        self._first = plan.form.first
        self._inputs = {
            name: it
            for name, it in job.tensors.items()
            if name in plan.form.inputs or name not in MODEL_INPUTS
        }
        self._options = {
            name: it for name, it in job.options.items() if name in plan.options.keys() - _MODEL_OPTIONS
        }
        self._options |= {"wrt": self._first, "dtype": "float64"} | (
            {"axis": -1} if "axis" in plan.form.options else {}
        )
        spans_rows = (
            math.prod(plan.shapes["features"][:-1]) > plan.layout.rows
        )  # as a query does its documents
        self.rows_interact = spans_rows or not plan.partition.independent
        self.is_elementwise = plan.form.axes is Axes.TERM and not self.rows_interact
        self.has_bends = plan.loss.has_hessian(plan.form)

    def at(self, output: np.ndarray, bends: bool = False) -> Point:
        options = self._options | ({"hessian": True} if bends and self.has_bends else {})
        result = self._run(output, options)
        slopes, curvature = (it.get(self._first) for it in (result.gradients, result.hessians))
        assert slopes is not None
        curvature = None if curvature is None else curvature.reshape(output.shape)
        return Point(output, result.value, result.sum, result.count, slopes.reshape(output.shape), curvature)

    def try_at(self, output: np.ndarray, bends: bool = False) -> Point | None:
        """None outside the loss's domain, or where it is not finite."""
        try:
            point = self.at(output, bends)
        except InvalidArgument:
            return None
        return point if math.isfinite(point.value) else None

    def change_of_slopes(
        self, point: Point, direction: np.ndarray, width: float, central: bool
    ) -> np.ndarray:
        """The second derivative times a direction, averaged over a move of about `width` along it."""
        length = width / (np.abs(direction).max() or 1.0)
        ahead = self.try_at(point.output + length * direction)
        behind = self.try_at(point.output - length * direction) if central or ahead is None else None
        if ahead is None and behind is None:
            return (
                self.change_of_slopes(point, direction, width / 8, central)
                if width > 1e-300
                else 0 * point.slopes
            )
        return ((ahead or point).slopes - (behind or point).slopes) / (
            length * (2 if ahead and behind else 1)
        )

    def skip_last_step(self, point: Point) -> None:
        """With no penalty, a rising last step moves no minimum, and may have a kink there, as a root does."""
        reduction = self._plan.reduction
        if reduction.finish and reduction.factors(point.sum, point.count)[0] >= 0:
            self._options["finish"] = False

    def counted(self, rows: int) -> np.ndarray:
        """Which rows of features have a term that counts."""
        terms = self._plan.layout.terms
        options = self._options | {"keep_axes": tuple(range(len(terms))), "wrt": ""}
        options |= {name: "valid" for name, it in self._plan.loss.options.items() if it.counts}
        weights = self._run(np.zeros(self._plan.shapes[self._first]), options).counts.reshape(-1)
        if (
            not self._plan.partition.independent
        ):  # a row may bear on others although it adds nothing to the count
            given = self._inputs.get("sample_weight", np.ones(1))
            weights = given.reshape(-1).repeat(weights.size // given.size)
        return weights.repeat(max(1, rows // weights.size)).reshape(rows, -1).any(1)

    def _run(self, output: np.ndarray, options: Mapping[str, Any]) -> Result:
        return self._call(
            {self._first: output.reshape(self._plan.shapes[self._first]), **self._inputs}, options
        )
