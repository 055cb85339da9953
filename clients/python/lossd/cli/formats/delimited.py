"""CSV and its kin, as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from lossd.cli.formats.table import CHUNK_CHARACTERS, Batch, Table, matching, no_rows
from lossd.cli.terminal import CommandError

_DELIMITERS = "\t;,|"
_MOST_LINES_ABOVE_HEADER = 200
_LONGEST_ROW = 1 << 26
_NUMERIC = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_TOTALS = re.compile(
    r"\W*(grand |sub)?(total[es]?|sum|summe|somme|gesamt\w*|mean|average|avg)\b.{0,16}", re.IGNORECASE
)

csv.field_size_limit(_LONGEST_ROW)


class _Header(NamedTuple):
    delimiter: str
    names: list[str]
    line: int  # where it ends


class DelimitedTable(Table):
    """Every cell is read as text: what is a number is decided later, for the columns that are used."""

    delimiter: str

    def __init__(self, head: str, rest: TextIO, wanted: Sequence[str]) -> None:
        if not head.strip():
            raise no_rows()
        self.delimiter, self.names, self._header_line = _find_header(head, wanted)
        lines = head.split("\n", self._header_line)
        self._refuse_rows_above_header(lines[: self._header_line - 1])
        self._unread = "".join(lines[self._header_line :])
        self._rest = rest

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        line = self._header_line + 1
        chunk = self._unread + self._read(CHUNK_CHARACTERS)
        while chunk:
            chunk += "" if chunk.endswith("\n") else "\n"
            columns, broken, closed = self._split(chunk)
            heights = self._heights(columns, chunk)
            lines = line + np.cumsum(heights) - heights
            if not closed:  # the chunk ends inside a quoted cell
                more = self._read(len(chunk)) if len(chunk) < _LONGEST_ROW else ""
                if not more:
                    raise CommandError(f'a quote (") on line {lines[-1]} is never closed')
                chunk += more
                continue
            self._refuse_runaway_quotes(columns, lines, heights)
            yield self._batch(columns, names, lines, broken)
            line += chunk.count("\n")
            chunk = self._read(CHUNK_CHARACTERS)

    def _refuse_rows_above_header(self, lines: list[str]) -> None:
        """As when a file has been sorted. They must not pass for a title."""
        for number, cells in enumerate(_rows("\n".join(lines), self.delimiter), 1):
            if len(cells) == len(self.names) and _numbers_in(cells) > 1 and _numbers_in(self.names) < 2:
                raise CommandError(
                    f"line {number} looks like data, but the header is below it, on line {self._header_line}"
                )

    def _read(self, size: int) -> str:
        return self._rest.read(size) + self._rest.readline()

    def _split(self, chunk: str) -> tuple[list[pa.Array], dict[int, str], bool]:
        """The chunk's columns, its broken rows, and whether it ends outside quotes."""
        width = len(self.names)
        uneven: dict[int, str] = {}

        def set_aside(row: pyarrow.csv.InvalidRow) -> str:
            uneven[row.number - 1] = row.text
            return "skip"

        sentinel = self.delimiter * width  # one cell too many, so it is set aside unless a quote swallows it
        data = (chunk + sentinel).encode()
        keys = [str(i) for i in range(width)]
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(keys, pa.string())),
        )
        last = table.num_rows + len(uneven) - 1
        closed = uneven.get(last) == sentinel
        if closed:
            del uneven[last]
        columns = [column.combine_chunks() for column in table.columns]
        return *self._with_uneven_rows(columns, uneven), closed

    def _with_uneven_rows(
        self, columns: list[pa.Array], uneven: dict[int, str]
    ) -> tuple[list[pa.Array], dict[int, str]]:
        """Put back the rows that have too few or too many cells. Only empty cells may differ."""
        if not uneven:
            return columns, {}
        width = len(self.names)
        named = max((i + 1 for i, name in enumerate(self.names) if name), default=0)
        rows, broken = [], {}
        for index, text in uneven.items():
            cells = [] if text.strip() == "```" else next(_rows(text, self.delimiter), [])  # Markdown's fence
            if len(cells) < named and any(map(str.strip, cells)):
                broken[index] = f"it has {len(cells)} of {named} cells, and no {self.names[len(cells)]}"
            elif any(map(str.strip, cells[width:])):
                advice = " (a decimal comma or a comma in text needs quotes)" if self.delimiter == "," else ""
                broken[index] = f"it has {len(cells)} cells, but the header has {width}{advice}"
            cells += [""] * (width - len(cells))
            rows.append([*cells[: width - 1], "".join(cells[width - 1 :])])
        is_uneven = np.zeros(len(columns[0]) + len(rows), bool)
        is_uneven[list(uneven)] = True
        order = np.argsort(np.argsort(is_uneven, kind="stable"))
        added = zip(columns, zip(*rows, strict=True), strict=True)
        return [pa.concat_arrays([old, pa.array(new, pa.string())]).take(order) for old, new in added], broken

    @staticmethod
    def _heights(columns: list[pa.Array], chunk: str) -> np.ndarray:
        """How many lines each row takes."""
        heights = np.ones(len(columns[0]), np.int64)
        if chunk.count("\n") != len(heights):
            for column in columns:
                heights += np.from_dlpack(pc.count_substring(column, "\n")).astype(np.int64)
        return heights

    def _refuse_runaway_quotes(self, columns: list[pa.Array], lines: np.ndarray, heights: np.ndarray) -> None:
        """Two stray quotes make one valid cell of all the rows between them."""
        tall = np.flatnonzero(heights > 1)
        if not len(tall):
            return
        cells = [column.take(tall) for column in columns]
        for line, row in zip(lines[tall], pc.binary_join_element_wise(*cells, self.delimiter), strict=True):
            parts = [text.split(self.delimiter) for text in row.as_py().split("\n") if text.strip()]
            if len(parts) > 1 and all(len(p) == len(self.names) and _numbers_in(p) for p in parts):
                raise CommandError(f'a quote (") on line {line} runs on over the rows below it')

    def _batch(
        self, columns: list[pa.Array], names: Sequence[str], lines: np.ndarray, broken: dict[int, str]
    ) -> Batch:
        kept = np.delete(np.arange(len(lines)), _empty_rows(columns))
        by_name = dict(zip(self.names, columns, strict=True))
        chosen = {name: by_name[name] for name in names}
        if len(kept) < len(lines):
            chosen = {name: cells.take(kept) for name, cells in chosen.items()}
            broken = {int(np.searchsorted(kept, index)): why for index, why in broken.items()}
        totals = len(kept) > 0 and any(_is_totals_label(column, kept[-1]) for column in columns)
        return Batch(chosen, len(kept), lines[kept], broken=broken, ends_with_totals=totals)


def _empty_rows(columns: list[pa.Array]) -> np.ndarray:
    empty = np.arange(len(columns[0]))
    for column in columns:
        cells = column if len(empty) == len(column) else column.take(empty)
        empty = empty[np.from_dlpack(pc.binary_length(pc.utf8_trim_whitespace(cells))) == 0]
        if not len(empty):
            break
    return empty


def _is_totals_label(column: pa.Array, row: int) -> bool:
    """A word that other rows have too, such as the grade `average`, is data."""
    return bool(_TOTALS.fullmatch(column[row].as_py())) and pc.index(column, column[row]).as_py() == row


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=delimiter)


def _numbers_in(cells: Sequence[str]) -> int:
    return sum(bool(_NUMERIC.fullmatch(cell.strip())) for cell in cells)


def _find_header(head: str, wanted: Sequence[str]) -> _Header:
    """The row, and the delimiter, that show the most of the wanted names. What is above it is a title."""
    wanted = [name for name in wanted if not _NUMERIC.fullmatch(name)]  # a row of data may hold these

    def likeness(header: _Header) -> tuple[int, ...]:
        names = [name for name in header.names if name]
        words = [name for name in names if not _NUMERIC.fullmatch(name)]
        found = sum(bool(matching(name, words)) for name in wanted) if names else -1
        return found, len(names) > 1, len(words) == len(names), len(header.names), -header.line

    lines = [f"{line}\n" for line in head.split("\n", _MOST_LINES_ABOVE_HEADER)[:_MOST_LINES_ABOVE_HEADER]]

    def header_at(start: int, delimiter: str) -> _Header:
        rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        return _Header(delimiter, [cell.strip() for cell in next(rows)], start + rows.line_num)

    return max(
        (header_at(i, delimiter) for delimiter in _DELIMITERS for i in range(len(lines))), key=likeness
    )
