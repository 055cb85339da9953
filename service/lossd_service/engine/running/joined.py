"""Small calls, joined into one block. What follows from their plans alone is worked out beforehand."""

import itertools
import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from lossd.errors import LossdError
from lossd.result import Outcome, Result

from ..devices.arrays import as_tensor, plain
from ..kernels.cache import Kernel, Kernels
from ..planning.fields import WEIGHT
from ..planning.plan import FLOAT64, Plan
from .faults import check_whole, explain
from .job import Job, reduced
from .weights import shares, weigh

SMALL = 1 << 15  # elements in a call that is joined

Arrays = dict[str, np.ndarray]


def joinable(plan: Plan) -> bool:
    traits = plan.loss.traits
    shared = sum(math.prod(plan.shapes[name]) for name in plan.shared)
    special = plan.linear or traits.coupled or (traits.finish and plan.options["hessian"])
    return not special and plan.elements > 0 and plan.elements + plan.scratch + shared <= SMALL


class Member:
    """One plan's part of a block."""

    __slots__ = ("count", "elements", "factor", "group", "layout", "misfits", "outputs", "rows", "terms")

    def __init__(self, plan: Plan, group: "Group") -> None:
        self.group, self.layout = group, (layout := plan.layout)
        self.elements, self.terms = plan.elements + plan.scratch, layout.rows * layout.inner
        self.rows = layout.rows if layout.keeps_inner else self.terms
        self.count = plan.fixed_count or float(self.terms)  # unless weights or labels change it
        self.factor = plan.factor(self.count)
        shapes = {name: (self.rows, *layout.kernel_shape(name)[1:]) for name in layout.events}
        self.misfits = {name: shape for name, shape in shapes.items() if shape != plan.shapes[name]}
        self.outputs = [
            (key, kind == "hessians", name, shape if name in self.misfits else None)
            for key, (kind, name, shape, _) in plan.derivatives.items()
        ]

    def fitted(self, tensors: Mapping[str, np.ndarray]) -> Arrays:
        """The call's inputs in the kernel's shapes."""
        fitted, layout = dict(tensors), self.layout
        for name, shape in self.misfits.items():
            fitted[name] = (
                layout.grid(name, fitted[name]) if name in layout.spread else fitted[name]
            ).reshape(shape)
        return fitted


class Group:
    """The calls that can share a block. `plan` is that of any of them."""

    @staticmethod
    def key(plan: Plan) -> str:
        layout = plan.layout
        inputs = [(name, layout.kernel_shape(name), plan.dtypes[name].name) for name in layout.events]
        results = [(key, it.dtype.name) for key, it in plan.derivatives.items()]
        return repr((plan.formula, plan.options, inputs, results, plan.shared))

    def __init__(self, plan: Plan, kernels: Kernels) -> None:
        self._plan, self._kernels = plan, kernels
        self._found: dict[bool, Kernel] = {}  # by whether the block has weights
        self._numbers = {name: torch.tensor(it, dtype=torch.float64) for name, it in plan.numbers.items()}
        self._per_term = (-1, plan.layout.inner) if plan.layout.keeps_inner else None
        # Joining converts too. But weights and labels are tested as they came, and NumPy is slow at halves.
        self._joined_as = {
            name: None if name in (WEIGHT, plan.ignored) or plan.dtypes[name].itemsize == 2 else plan.compute
            for name in plan.layout.events
        }

    @np.errstate(all="ignore")
    def run(self, jobs: list[Job]) -> tuple[list[Outcome], str]:
        """Each job's outcome, and the kernel's path."""
        plan, members = self._plan, [job.member for job in jobs]
        sizes = [member.terms for member in members]
        *starts, length = itertools.accumulate(sizes, initial=0)
        arrays = self._join(jobs)
        weight = weigh(plan, arrays)
        share = shares(plan, arrays, weight) if plan.fixed_count is None else None
        if share is None:
            counts, factors = [member.count for member in members], [member.factor for member in members]
        else:
            counts = np.add.reduceat(share.reshape(-1), starts, dtype=FLOAT64).tolist()
            factors = list(map(plan.factor, counts))

        terms, outputs = np.empty(length), {}
        arguments = self._inputs(arrays)
        arguments["terms"] = self._tensor(terms)
        if weight is not None:
            arguments[WEIGHT] = torch.from_numpy(plain(weight, FLOAT64))
        if plan.derivatives:
            factor = np.array(factors).repeat(sizes)
            arguments["factor"] = self._tensor(factor)
            for key, it in plan.derivatives.items():
                outputs[key] = np.empty(arrays[it.input].shape, it.dtype)
                arguments[key] = as_tensor(outputs[key])
        if (kernel := self._found.get(weight is None)) is None:
            kernel = self._found[weight is None] = self._kernels.find(plan.formula, arguments)
        path = kernel(arguments)
        # A sum of its own for each call, so that no neighbour's infinity or size can touch it.
        totals = np.add.reduceat(terms, starts)
        if outputs and (finish := plan.loss.traits.finish):  # its gradient needs its value, so it runs again
            means = (totals / counts).tolist()
            factor *= np.repeat([finish(mean)[1] if mean == mean else 0.0 for mean in means], sizes)
            kernel(arguments)
            totals = np.add.reduceat(terms, starts)
        return _split(jobs, totals.tolist(), counts, terms, weight, outputs), path

    def _join(self, jobs: list[Job]) -> Arrays:
        plan, arrays = self._plan, {}
        each = [job.member.fitted(job.tensors) if job.member.misfits else job.tensors for job in jobs]
        for name, dtype in self._joined_as.items():
            arrays[name] = np.concatenate([inputs[name] for inputs in each], dtype=dtype, casting="unsafe")
        for name in plan.shared:
            check_whole(name, plan.form.inputs[name], each[0][name])
            arrays[name] = each[0][name].reshape(plan.shared_shape(name))
        return arrays

    def _inputs(self, arrays: Arrays) -> dict[str, Tensor]:
        plan, inputs = self._plan, {}
        for name, array in arrays.items():
            inputs[name] = torch.from_numpy(
                plain(array, array.dtype if name == plan.labels else plan.compute)
            )
        return inputs | self._numbers

    def _tensor(self, per_term: np.ndarray) -> Tensor:
        return torch.from_numpy(per_term.reshape(self._per_term) if self._per_term else per_term)


def _split(
    jobs: list[Job],
    totals: list[float],
    counts: list[float],
    terms: np.ndarray,
    weight: np.ndarray | None,
    outputs: Arrays,
) -> list[Outcome]:
    plan, scaled = jobs[0].plan, None
    if plan.options["reduction"] == "none":
        scaled = (terms * plan.options["scale"]).astype(plan.compute)
    outcomes: list[Outcome] = []
    row = end = 0
    for job, total, count in zip(jobs, totals, counts, strict=True):
        member, top, start = job.member, row, end
        row, end = row + member.rows, end + member.terms
        try:
            if total != total:
                raise explain(job.plan, job.tensors, _undefined(terms, weight, slice(start, end)))
            result = Result(reduced(plan, total, count), total, count, {}, {})
        except LossdError as error:
            outcomes.append(error)
            continue
        for key, second, name, shape in member.outputs:
            part = outputs[key][top:row]
            (result.hessians if second else result.gradients)[name] = (
                part if shape is None else part.reshape(shape)
            )
        if scaled is not None:
            result.terms = scaled[start:end].reshape(member.layout.terms)
        outcomes.append(result)
    return outcomes


def _undefined(terms: np.ndarray, weight: np.ndarray | None, own: slice) -> np.ndarray:
    """The terms at fault. A bad weight comes first, since it spoils the count and so every gradient."""
    spoilt = np.isnan((terms if weight is None else weight.reshape(-1))[own])
    return np.flatnonzero(spoilt if spoilt.any() else np.isnan(terms[own]))
