"""The rows that stand out as the blocks pass: the worst ones, and the infinite ones."""

from typing import NamedTuple

import numpy as np

from lossd.cli.scoring.blocks import Block
from lossd.cli.scoring.cells import is_single
from lossd.cli.scoring.labels import as_text
from lossd.cli.scoring.mapping import Model

_MOST_COLUMNS_SHOWN = 6  # of one input


class CostlyRow(NamedTuple):
    loss: float
    row: int
    line: int | None
    cells: dict[str, str | None]


class Standouts:
    def __init__(self, model: Model, keep_worst: int) -> None:
        self.worst: list[CostlyRow] = []
        self.infinite = 0
        self.first_infinite: tuple[int, str] | None = None  # its row, and its place in words
        self._keep = keep_worst
        self._hidden = {
            it for names in model.columns.values() if len(names) > _MOST_COLUMNS_SHOWN for it in names
        }

    def note_infinite(self, block: Block, losses: np.ndarray) -> None:
        indices = np.flatnonzero(np.isinf(losses))
        if len(indices) and not self.infinite:
            self.first_infinite = int(block.rows[indices[0]]), block.place(indices[0])
        self.infinite += len(indices)

    def note_worst(self, block: Block, losses: np.ndarray) -> None:
        """Of rows that cost the same, the earlier one is listed."""
        is_full = len(self.worst) == self._keep
        indices = np.flatnonzero(losses > self.worst[-1].loss) if is_full else np.arange(len(losses))
        indices = indices[np.argsort(-losses[indices], kind="stable")[: self._keep]]
        if not len(indices):
            return
        chosen = block.take(indices)
        texts = {
            name: as_text(name, cells).to_pylist()
            for name, cells in chosen.cells.items()
            if name not in self._hidden and is_single(cells)
        }
        for i, loss in enumerate(losses[indices].tolist()):
            line = None if chosen.lines is None else int(chosen.lines[i])
            self.worst.append(CostlyRow(loss, int(chosen.rows[i]), line, {n: t[i] for n, t in texts.items()}))
        self.worst.sort(key=lambda row: -row.loss)
        del self.worst[self._keep :]
