"""Without `--id`, rows pair by their numbers. A column named id still tells a person which row is which."""

from typing import Any

import numpy as np
import pyarrow as pa

from lossd.cli.scoring.blocks import Block
from lossd.cli.scoring.cells import is_single
from lossd.cli.scoring.labels import as_text
from lossd.report.workspace import Kept, Workspace


class RowNames:
    def __init__(self, work: Workspace, column: str) -> None:
        self._column, self._shelf = column, work.shelf
        self._kept: list[Kept] = []

    def add(self, block: Block) -> None:
        """Any thread may call this."""
        if len(block) and is_single(cells := block.cells[self._column]):
            self._kept.append(
                self._shelf.keep(
                    pa.table(
                        {"row": block.rows, "id": cells.ravel() if isinstance(cells, np.ndarray) else cells}
                    )
                )
            )

    def rename(self, rows: list[dict[str, Any]]) -> None:
        """Moves each row's number from `id` to `row`."""
        by_number = {row["id"]: row for row in rows}
        for table in (kept() for kept in self._kept):
            found = table.filter(np.isin(table["row"].to_numpy(), list(by_number)))
            names = as_text(self._column, found["id"].combine_chunks())
            for number, name in zip(found["row"].to_pylist(), names.to_pylist(), strict=True):
                by_number[number].update(row=number, id=name or f"row {number}")
