"""Blocks go to the server, a few at a time, and come back as sums."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

import lossd
from lossd.cli.eval.blocks import Block, joined
from lossd.cli.eval.cells import as_labels
from lossd.cli.eval.mapping import Mapping
from lossd.cli.eval.request import Request, listed
from lossd.cli.terminal import CommandError
from lossd.errors import InvalidArgument, LossdError, ResourceExhausted
from lossd.result import Result

_IN_FLIGHT = 3
_CALLS_A_BATCH = 1000
_AT_INDEX = re.compile(r"(\w+)\[(\d+)((?:, [^\]]*)?)\](.*)", re.DOTALL)


@dataclass
class Groups:
    labels: list[str | None]
    sums: np.ndarray
    counts: np.ndarray


@dataclass
class Scored:
    block: Block
    result: Result
    losses: np.ndarray | None  # each row's weighted terms, added up
    groups: Groups | None


class Scorer:
    def __init__(self, client: Any, request: Request, mapping: Mapping, per_row: bool) -> None:
        self._client, self._mapping = client, mapping
        self._loss = "mse" if request.loss["root"] else request.loss["name"]  # rmse has no terms of its own
        self._rows_interact = request.loss["term"] == "call"
        self._fixed = {"dtype": "float64", **request.options, **mapping.constants}
        self._per_row = per_row or mapping.by is not None

    def score(self, blocks: Iterable[Block]) -> Iterator[Scored]:
        """In the file's order. The server computes while the next blocks are read."""
        if self._rows_interact:
            blocks = [joined(list(blocks))]
        waiting: deque[Future[list[Scored]]] = deque()
        with ThreadPoolExecutor(_IN_FLIGHT) as pool:
            for block in blocks:
                if len(waiting) == _IN_FLIGHT:
                    yield from waiting.popleft().result()
                waiting.append(pool.submit(self._score_or_halve, block))
            while waiting:
                yield from waiting.popleft().result()

    def _score_or_halve(self, block: Block) -> list[Scored]:
        try:
            return [self._score(block)]
        except InvalidArgument as error:
            raise self._in_the_file(error, block) from None
        except ResourceExhausted:
            if len(block) == 1 or self._rows_interact:
                raise
        halves = np.array_split(np.arange(len(block)), 2)
        return [scored for half in halves for scored in self._score_or_halve(block.take(half))]

    def _score(self, block: Block) -> Scored:
        self._refuse_rows_as_classes(block)
        result = self._call(block, "none" if self._per_row else "sum")
        if result.terms is None and np.isinf(result.sum):
            result = self._call(block, "none")
        if result.terms is None:
            return Scored(block, result, None, None)
        losses = result.terms.reshape(len(block), -1).sum(axis=1, dtype=np.float64)
        by = self._mapping.by
        return Scored(block, result, losses, self._groups(by, block, result, losses) if by else None)

    def _call(self, block: Block, reduction: str) -> Result:
        result: Result = self._client.loss(self._loss, **block.inputs, **self._fixed, reduction=reduction)
        return result

    def _refuse_rows_as_classes(self, block: Block) -> None:
        axes = next(iter(block.inputs.values())).ndim
        if self._fixed.get("axis", "").strip() in ("0", f"-{axes}"):
            raise CommandError(f"axis={self._fixed['axis']} is the file's rows, so it can't hold the classes")

    def _groups(self, by: str, block: Block, result: Result, losses: np.ndarray) -> Groups:
        labels, indices = as_labels(by, block.cells[by])
        weights = block.inputs.get("sample_weight", np.ones(len(block))).reshape(len(block), -1)
        counts = weights.mean(axis=1, dtype=np.float64) * (result.terms.size // len(block))
        plain = "class_weight" not in self._fixed and "normalization" not in self._fixed
        if plain and not self._rows_interact and np.isclose(counts.sum(), result.count, 1e-12, 0):
            return Groups(labels, *(np.bincount(indices, it, len(labels)) for it in (losses, counts)))
        # Only the server knows what these rows count for, so each group is a call.
        members = np.split(np.argsort(indices, kind="stable"), np.cumsum(np.bincount(indices))[:-1])
        results = []
        for start in range(0, len(members), _CALLS_A_BATCH):
            inputs = (
                {n: a[rows] for n, a in block.inputs.items()}
                for rows in members[start : start + _CALLS_A_BATCH]
            )
            results += self._client.batch(
                [lossd.Call(self._loss, gradient=False, **it, **self._fixed) for it in inputs]
            )
        for outcome in results:
            if isinstance(outcome, LossdError):
                raise CommandError(f"in one of the groups, {outcome}")
        return Groups(labels, np.array([it.sum for it in results]), np.array([it.count for it in results]))

    def _in_the_file(self, error: InvalidArgument, block: Block) -> CommandError:
        """The server names an index in a block; a person needs the row and the column."""
        found = _AT_INDEX.match(error.message)
        if not found or found[1] not in block.inputs or int(found[2]) >= len(block):
            widths = [f"{name} has {array[0].size}" for name, array in block.inputs.items()]
            about_shape = error.field in block.inputs and re.search("shape|classes|axis", error.message)
            return CommandError(
                error.message + (f" (of values in each row, {', '.join(widths)})" if about_shape else "")
            )
        name, index, further, complaint = found.groups()
        columns, inner = self._mapping.inputs[name], further.removeprefix(", ")
        if len(columns) > 1 and inner.isdecimal():
            columns = [columns[int(inner)]]
        elif inner and block.inputs[name][0].size > 1:
            name = f"{name}[{inner}]"
        label = "column" if len(columns) == 1 else "columns"
        return CommandError(f"{block.place(int(index))}, {label} {listed(columns)}: {name}{complaint}")
