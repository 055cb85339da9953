"""`--terms`: each row's loss, in a file."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from lossd.cli.scoring.blocks import Block
from lossd.cli.scoring.labels import as_text
from lossd.cli.terminal import for_json

_FORMULA = r"^(\s*[-=+@＝＋－＠])"


class TermsFile:
    """Written aside and copied by `save`, so that a failed run leaves an earlier file as it was."""

    def __init__(self, path: Path, columns: list[str]) -> None:
        self._path = path
        self._suffix = path.suffix.lower()
        self._columns = columns
        self._aside = tempfile.TemporaryFile()  # noqa: SIM115
        self._writer: Any = None

    def add(self, block: Block, losses: np.ndarray) -> None:
        names = ["row", *(f"{name}_" if name in ("row", "loss") else name for name in self._columns), "loss"]
        texts = [as_text(name, block.cells[name]) for name in self._columns]
        if self._suffix not in (".parquet", ".jsonl"):
            names, texts = _inert(pa.array(names)).to_pylist(), [_inert(text) for text in texts]
        rows = pa.table([block.rows, *texts, losses], names)
        if self._suffix == ".jsonl":
            for row in rows.to_pylist():
                row["loss"] = for_json(row["loss"])
                self._aside.write(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE))
        else:
            self._writer = self._writer or self._open(rows.schema)
            self._writer.write_table(rows)

    def save(self) -> None:
        self._close_writer()
        self._aside.seek(0)
        with self._path.open("wb") as file:
            shutil.copyfileobj(self._aside, file)

    def close(self) -> None:
        self._close_writer()
        self._aside.close()

    def _open(self, schema: pa.Schema) -> Any:
        if self._suffix == ".parquet":
            return pyarrow.parquet.ParquetWriter(self._aside, schema)
        options = pyarrow.csv.WriteOptions(delimiter="\t" if self._suffix == ".tsv" else ",")
        return pyarrow.csv.CSVWriter(self._aside, schema, write_options=options)

    def _close_writer(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None


def _inert(text: pa.Array) -> pa.Array:
    """A spreadsheet would run a cell that starts like a formula. An apostrophe keeps it text."""
    if not pc.any(pc.match_substring_regex(text, _FORMULA)).as_py():
        return text
    is_number = pc.match_substring_regex(text, r"^[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?$")
    return pc.if_else(is_number, text, pc.replace_substring_regex(text, _FORMULA, r"'\1"))
