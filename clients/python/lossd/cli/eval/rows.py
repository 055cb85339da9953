"""From a file's batches to blocks of numbers. Every row is used, refused or counted as skipped."""

import math
from collections.abc import Iterator

import numpy as np

from lossd.cli.eval.blocks import Block
from lossd.cli.eval.cells import NumberReader, as_labels, is_text
from lossd.cli.eval.classes import Classes, ask_for_classes
from lossd.cli.eval.mapping import Mapping, is_pattern
from lossd.cli.eval.readers.table import Batch, Cells, Table, fold, no_rows
from lossd.cli.eval.request import Request, listed
from lossd.cli.terminal import CommandError

_FAMILIES_WITHOUT_LABELS = ("regression", "likelihood")
_GAPS = ("", "na", "n/a", "nan", "null", "none", "-", "#n/a")


class Rows:
    """Iterates over blocks. Afterwards it knows what was left out."""

    def __init__(
        self, table: Table, request: Request, mapping: Mapping, skip: bool, decimal: str | None
    ) -> None:
        self.numbers = NumberReader({"point": ".", "comma": ",", None: None}[decimal], table.delimiter)
        self.used = 0
        self.skipped = 0
        self.first_skipped = ""
        self.notes: list[str] = []
        self._table, self._request, self._mapping, self._skip = table, request, mapping, skip
        self._classes = Classes(request.classes) if request.classes else None
        self._output = next(iter(mapping.inputs))
        self._labels: list[str] = []
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._sums: dict[str, np.ndarray] = {}

    def __iter__(self) -> Iterator[Block]:
        read, part = 0, None
        for batch in self._table.batches(self._mapping.columns):
            if not batch.size:
                continue
            if batch.part and (not part or part[0] != batch.part):
                part = (batch.part, read)
            block = Block({}, batch.columns, np.arange(read + 1, read + 1 + batch.size), batch.lines, part)
            if len(block := self._convert(batch, block, first=not read)):
                self.used += len(block)
                yield block
            read += batch.size
        if self.skipped and not self.used:
            raise CommandError(f"no rows are left: all {self.skipped:,} were skipped; {self.first_skipped}")
        if not self.used:
            raise no_rows()

    def _convert(self, batch: Batch, block: Block, first: bool) -> Block:
        if first:
            self._labels = self._label_columns(batch)
        columns = dict.fromkeys(column for columns in self._mapping.inputs.values() for column in columns)
        numeric = {column: batch.columns[column] for column in columns if column not in self._labels}
        self.numbers.learn_mark(numeric, block.place)
        values = {column: self.numbers.read(column, cells) for column, cells in numeric.items()}
        if self._classes:
            values |= {column: self._classes.read(column, batch.columns[column]) for column in self._labels}
        block.inputs = {name: self._stack(name, values, block) for name in self._mapping.inputs}
        if first:
            self._check_labels(batch, block)
        bad = self._bad_rows(batch, block)
        dropped = bad.copy()
        if self._table.delimiter and self._ends_with_totals(batch, block):
            self.notes.append(f"{block.place(-1)} holds the totals of the rows above it, and was left out")
            bad[-1], dropped[-1] = False, True
        elif batch.ends_with_totals and not bad[-1]:
            self.notes.append(f"{block.place(-1)} is labelled like totals but does not add up, so it counts")
        if bad.any():
            self._refuse_or_count(batch, block, values, bad)
        return block.take(np.flatnonzero(~dropped)) if dropped.any() else block

    def _label_columns(self, batch: Batch) -> list[str]:
        if not self._classes:
            return []
        target = self._mapping.inputs.get("target", [])
        if len(target) != 1:
            raise CommandError("classes goes with one column of labels, such as target=label")
        output, *others = self._mapping.inputs[self._output]
        if (
            self._request.loss["name"] == "zero_one"
            and not others
            and is_text(cells := batch.columns[output])
        ):
            is_number = ~np.isnan(self.numbers.read(output, cells)).reshape(batch.size, -1).all(axis=1)
            if 2 * is_number.sum() < batch.size:  # the model's answers are labels too
                return [*target, output]
        return target

    def _stack(self, name: str, values: dict[str, np.ndarray], block: Block) -> np.ndarray:
        columns = self._mapping.inputs[name]
        parts = [values[column] for column in columns]
        if len(parts) > 1:
            if any(part.ndim > 1 for part in parts):
                raise CommandError(
                    f"{name} takes one column of lists or several of numbers, not {listed(columns)}"
                )
            array = np.stack(parts, axis=1, dtype=np.float64)
        elif self._classes and name == self._output and columns[0] in self._labels:
            array = np.abs(parts[0][:, None] - np.arange(len(self._classes.names))) * -1
        elif parts[0].ndim == 1 and (name == "features" or self._request.kind(name) == "row"):
            array = parts[0][:, None]  # else the server would take the column for one row of classes
        else:
            array = parts[0]
        usual = self._shapes.setdefault(name, array.shape[1:])
        if usual != array.shape[1:] and not np.isnan(array).all():
            raise CommandError(
                f"from {block.place(0)}, {listed(columns)} holds lists of shape {array.shape[1:]}, "
                f"but the rows above have {usual}"
            )
        return array

    def _check_labels(self, batch: Batch, block: Block) -> None:
        outputs, output = self._mapping.inputs[self._output], block.inputs[self._output]
        width = output.shape[1] if output.ndim > 1 else 1
        if self._classes:
            if output.ndim <= 2 and self._output != "features":
                self._classes.check_width(self._output, width)
            by_pattern = is_pattern(self._request.inputs.get(self._output, ""))
            self.notes += self._classes.check_order(self._output, outputs, by_pattern)
        elif self._request.loss["family"] not in _FAMILIES_WITHOUT_LABELS:
            for column in self._mapping.inputs.get("target", [])[:1]:
                cells, target = batch.columns[column], block.inputs["target"]
                if target.size == batch.size and is_text(cells) and _mostly_words(cells, target):
                    raise ask_for_classes(column, cells, outputs, width)

    def _bad_rows(self, batch: Batch, block: Block) -> np.ndarray:
        bad = np.zeros(batch.size, bool)
        for array in block.inputs.values():
            if array.dtype.kind not in "iub" and (gaps := np.isnan(array)).any():
                bad |= gaps.reshape(batch.size, -1).any(axis=1)
        weights = block.inputs.get("sample_weight")
        if weights is not None and weights.size == batch.size:
            bad &= weights.ravel() != 0  # as everywhere, a row of weight 0 may hold anything
        bad[list(batch.broken)] = True
        return bad

    def _ends_with_totals(self, batch: Batch, block: Block) -> bool:
        """A label such as Total may be honest data, so the numbers must agree too."""
        above = self.used + self.skipped + batch.size - 1
        agreements: list[bool] = []
        for name, array in block.inputs.items():
            if array.shape[1:] != self._shapes[name]:
                continue
            with np.errstate(all="ignore"):
                totals, last = self._sums.get(name, 0.0) + np.nansum(array[:-1], axis=0), array[-1]
                self._sums[name] = totals + np.nan_to_num(last)
                agree = np.isclose(last, totals, 2e-3, 0) | np.isclose(last * above, totals, 2e-3, 0)
            agreements += np.extract(~np.isnan(last), agree).tolist()
        return batch.ends_with_totals and above > 1 and bool(agreements) and all(agreements)

    def _refuse_or_count(
        self, batch: Batch, block: Block, values: dict[str, np.ndarray], bad: np.ndarray
    ) -> None:
        if not self.skipped:
            index = int(bad.argmax())
            if index in batch.broken:
                self.first_skipped = f"{block.place(index)}: {batch.broken[index]}"
            else:
                column = next(name for name, array in values.items() if np.isnan(array[index]).any())
                fault = self._fault(batch, column, values[column], index)
                self.first_skipped = f"{block.place(index)}, column {column}: {fault}"
        if not self._skip:
            raise CommandError(f"{self.first_skipped}; --missing skip leaves such rows out")
        self.skipped += int(bad.sum())

    def _fault(self, batch: Batch, column: str, values: np.ndarray, index: int) -> str:
        cells = batch.columns[column]
        cell = cells[index].tolist() if isinstance(cells, np.ndarray) else cells[index].as_py()
        if cell is None or (isinstance(cell, str) and not cell.strip()):
            return "the cell is empty"
        if values.ndim > 1:
            return f"it is not a list of {' by '.join(map(str, values.shape[1:]))} numbers, as the others are"
        if isinstance(cell, float) and math.isnan(cell):
            return "the value is NaN"
        shown = repr(cell[:60].strip() if isinstance(cell, str) else cell)
        if self._classes and column in self._labels:
            return f"{shown} is not one of the classes ({listed(self._classes.names)})"
        if isinstance(cell, str) and (mark := self.numbers.other_mark(cell)):
            return f"{shown} has a decimal {mark}, unlike the file's other numbers (--decimal sets the mark)"
        return f"{shown} is not a number"


def _mostly_words(cells: Cells, numbers: np.ndarray) -> bool:
    """Whether a column is one of labels, rather than one of numbers with gaps."""
    labels, indices = as_labels("target", cells)
    is_word = np.array([fold(label or "") not in _GAPS for label in labels])[indices] & np.isnan(
        numbers.ravel()
    )
    return bool(is_word.sum() > (~np.isnan(numbers)).sum())
