"""What is kept of the blocks as they pass: sums by group, the worst rows, and the infinite ones."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lossd.cli.eval.blocks import Block
from lossd.cli.eval.cells import as_text, is_single
from lossd.cli.eval.compute import Scored
from lossd.cli.eval.mapping import Mapping
from lossd.cli.eval.request import Request
from lossd.cli.terminal import CommandError

_MOST_COLUMNS_SHOWN = 6  # of one input


@dataclass(slots=True)
class Total:
    sum: float = 0.0
    count: float = 0.0


class CostlyRow(NamedTuple):
    loss: float
    row: int
    line: int | None
    cells: dict[str, str | None]


@dataclass
class Summary:
    request: Request
    mapping: Mapping
    keep_worst: int
    total: Total = field(default_factory=Total)
    penalty: float | None = None
    groups: dict[str | None, Total] = field(default_factory=lambda: defaultdict(Total))
    worst: list[CostlyRow] = field(default_factory=list)
    infinite: int = 0
    first_infinite: tuple[int, str] | None = None  # its row, and its place in words

    def add(self, scored: Scored) -> None:
        self.total.sum += scored.result.sum
        self.total.count += scored.result.count
        self.penalty = scored.result.penalty
        if groups := scored.groups:
            for label, part, count in zip(
                groups.labels, groups.sums.tolist(), groups.counts.tolist(), strict=True
            ):
                total = self.groups[label]
                total.sum += part
                total.count += count
        if scored.losses is not None:
            self._note_infinite(scored.block, scored.losses)
            if self.keep_worst:
                self._note_worst(scored.block, self.scaled(scored.losses))

    def check(self) -> None:
        if not self.total.count:
            raise CommandError("no row counts: each has weight 0 or an ignored label")
        if math.isnan(self.total.sum):
            raise CommandError("some rows cost Infinity and others -Infinity, so the loss has no value")

    def value(self, total: Total) -> float | None:
        if not total.count:
            return None
        reduced = total.sum / total.count if self.request.reduction == "mean" else total.sum
        if self.request.loss["root"]:
            reduced = math.sqrt(reduced)
        return float(self.scaled(np.array(reduced + (self.penalty or 0.0))))

    def scaled(self, losses: np.ndarray) -> np.ndarray:
        return losses * self.request.scale if self.request.scale else np.zeros_like(losses)

    def sorted_groups(self) -> list[tuple[str | None, Total]]:
        return sorted(self.groups.items(), key=lambda item: _group_order(item[0]))

    def _note_infinite(self, block: Block, losses: np.ndarray) -> None:
        indices = np.flatnonzero(np.isinf(losses))
        if len(indices) and not self.infinite:
            self.first_infinite = int(block.rows[indices[0]]), block.place(indices[0])
        self.infinite += len(indices)

    def _note_worst(self, block: Block, losses: np.ndarray) -> None:
        """Of rows that cost the same, the earlier one is listed."""
        if len(self.worst) == self.keep_worst:
            indices = np.flatnonzero(losses > self.worst[-1].loss)
        else:
            indices = np.arange(len(losses))
        indices = indices[np.argsort(-losses[indices], kind="stable")[: self.keep_worst]]
        if not len(indices):
            return
        chosen = block.take(indices)
        wide = {
            c
            for columns in self.mapping.inputs.values()
            if len(columns) > _MOST_COLUMNS_SHOWN
            for c in columns
        }
        texts = {
            n: as_text(n, cells).to_pylist()
            for n, cells in chosen.cells.items()
            if n not in wide and is_single(cells)
        }
        for i, loss in enumerate(losses[indices].tolist()):
            line = None if chosen.lines is None else int(chosen.lines[i])
            self.worst.append(CostlyRow(loss, int(chosen.rows[i]), line, {n: t[i] for n, t in texts.items()}))
        self.worst.sort(key=lambda row: -row.loss)
        del self.worst[self.keep_worst :]


def _group_order(label: str | None) -> tuple[int, float, str]:
    """Numbers by size, then words, then the missing group."""
    if label is None:
        return 2, 0, ""
    return (0, float(label), label) if re.fullmatch(r"-?\d+(\.\d+)?", label) else (1, 0, label.casefold())
