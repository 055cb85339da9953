"""A block goes to the server, and comes back as each row's sum and count."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from lossd.cli.scoring.blocks import Block
from lossd.cli.scoring.mapping import Model
from lossd.cli.scoring.request import Loss
from lossd.cli.terminal import CommandError, listed
from lossd.client.reduction import FINISHED_AT_ONCE
from lossd.errors import InvalidArgument, ResourceExhausted
from lossd.report.inference import Finish
from lossd.report.workspace import Workspace
from lossd.result import Result

_MEMORY = 1 << 30  # for rows that are kept; more of them go to the temporary directory
_MOST_THREADS = 8


def workspace() -> Workspace:
    """Its threads wait for the server while the next blocks are read, and later add up the rows."""
    return Workspace(_MEMORY, min(max(os.cpu_count() or 1, 2), _MOST_THREADS))


class Scorer:
    """One loss of one model."""

    def __init__(self, client: Any, model: Model, loss: Loss) -> None:
        self.client, self.model, self.loss = client, model, loss
        self._options = {"dtype": "float64", **loss.options}
        if loss.description["finish"]:  # which may have no value on one block alone
            self._options["finish"] = "false"
        is_unweighted = model.taken[loss.name] in loss.description["forms"] and "scale" not in loss.options
        has_terms = any(
            "none" in it["choices"] for it in loss.description["options"] if it["name"] == "reduction"
        )
        self._terms_are_rows = is_unweighted and has_terms and not loss.rows_interact

    def inputs(self, block: Block) -> dict[str, Any]:
        """Those that the loss takes, as the server must get them."""
        inputs, kinds = {}, self.loss.kinds
        for name in self.model.taken[self.loss.name]:
            if name in self.model.shared:
                inputs[name] = self.model.shared[name]
            elif block.inputs[name].ndim == 1 and kinds[name] == "row":
                inputs[name] = block.inputs[name][:, None]  # else it would pass for one row of classes
            else:
                inputs[name] = block.inputs[name]
        return inputs

    def score(self, block: Block) -> Result:
        """With `sums` and `counts` for each row. The counts are None if each is 1."""
        inputs = self.inputs(block)
        axis = self.loss.options.get("axis", "").strip()
        if axis in ("0", f"-{np.ndim(next(iter(inputs.values())))}"):
            raise CommandError(f"axis={axis} is the file's rows, so it can't hold the classes")
        try:
            with in_the_file(self.model, block):
                inputs = {name: _narrowed(it) for name, it in inputs.items()}
                return self._as_terms(inputs, len(block)) or self._call(inputs, keep_axes="0")
        except ResourceExhausted:
            if len(block) == 1 or self.loss.rows_interact:
                raise
        one, other = (self.score(block.take(half)) for half in np.array_split(np.arange(len(block)), 2))
        sums = np.concatenate([one.sums, other.sums])
        counts = np.concatenate(
            [np.ones(len(it.sums)) if it.counts is None else it.counts for it in (one, other)]
        )
        total, count = one.sum + other.sum, one.count + other.count
        return Result(np.nan, total, count, penalty=one.penalty, sums=sums, counts=counts)

    def _as_terms(self, inputs: dict[str, Any], rows: int) -> Result | None:
        """Where each row is one term that counts once, the terms say all in a third of the bytes."""
        if self._terms_are_rows:
            result = self._call(inputs, reduction="none")
            if result.terms.size == rows == result.count:
                return replace(result, sums=result.terms.ravel().astype(np.float64, copy=False))
            self._terms_are_rows = False
        return None

    def _call(self, inputs: dict[str, Any], **options: str) -> Result:
        result: Result = self.client.loss(self.loss.description["name"], **inputs, **self._options | options)
        return result

    @property
    def finish(self) -> Finish | None:
        """The last step from a mean to the value. Only the service has it."""

        def through_the_service(means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            name, parts = (
                self.loss.description["name"],
                np.array_split(means, 1 + len(means) // FINISHED_AT_ONCE),
            )
            replies = [self.client.gradient(name, sum=part, count=np.ones_like(part)) for part in parts]
            values, slopes = zip(*((it.values, it.gradients["sum"]) for it in replies), strict=True)
            return np.concatenate(values), np.concatenate(slopes)

        return through_the_service if self.loss.description["finish"] else None


def _narrowed(values: Any) -> Any:
    """Labels fit a byte, and sending them takes longer than seeing so."""
    if getattr(values, "dtype", None) == np.int64 and values.size and 0 <= values.min() <= values.max() < 256:
        return values.astype(np.uint8)
    return values


@contextmanager
def in_the_file(model: Model, block: Block) -> Iterator[None]:
    """A refusal names an index in a block; a person needs the row and the column."""
    try:
        yield
    except InvalidArgument as error:
        if error.field not in block.inputs:
            raise
        row, *further = error.index or [None]
        if row is None:
            widths = ", ".join(f"{name} has {array[0].size}" for name, array in block.inputs.items())
            is_wide = any(array[0].size > 1 for array in block.inputs.values())
            raise CommandError(error.message + f" (of values in each row, {widths})" * is_wide) from None
        if error.field in model.constants:
            raise CommandError(error.at(tuple(further)).message) from None
        columns = model.columns[error.field]
        if len(columns) > 1 and further and further[0] is not None:
            columns, further = [columns[further[0]]], []
        if block.inputs[error.field][0].size == 1:
            further = []
        where = f"{block.place(row)}, column{'s' * (len(columns) > 1)} {listed(columns)}"
        raise CommandError(f"{where}: {error.at(tuple(further)).message}") from None
