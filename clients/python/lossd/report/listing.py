"""A run's rows themselves: the worst of them, or all of them as Parquet."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lossd.errors import InvalidArgument
from lossd.report import inference
from lossd.report.columns import BY, COUNT, IDS, PREDICTIONS, SUM, chained, decoded, numbers
from lossd.report.labels import id_texts, id_values
from lossd.report.matching import Latest, Matching
from lossd.report.rows import Loss, Rows, shared_losses
from lossd.report.workspace import Workspace

MAX_WORST = 10_000


@np.errstate(all="ignore")
def worst(
    work: Workspace,
    run: Rows,
    baseline: Rows | None = None,
    count: int = 20,
    loss: str | None = None,
    same_targets: bool = True,
) -> dict[str, Any]:
    """The rows of the greatest loss, or with a baseline of the greatest increase. Ties go by id."""
    if not 1 <= count <= MAX_WORST:
        raise InvalidArgument(f"worst is {count}, but it must be from 1 to {MAX_WORST:,}", "worst")
    chosen = _loss_of_rows(shared_losses(run, baseline), loss)
    terms = SUM + chosen.name, COUNT + chosen.name
    by = [name for name in run.columns if name.startswith(BY)]

    def worst_of_part(sides: list[Latest]) -> pa.Table:
        columns: dict[str, np.ndarray] = {}
        for name, side in zip(("run", "baseline"), sides, strict=False):
            rows = side.table(terms)
            sums, counts = rows[terms[0]].to_numpy(), numbers(rows, terms[1], 1.0)
            counts = np.ones(len(sums)) if counts is None else counts
            values, _ = inference.finished(np.where(counts > 0, sums / counts, np.nan), chosen.finish)
            columns |= {f"{name}.value": values, f"{name}.sum": sums, f"{name}.count": counts}
        badness = columns["badness"] = columns["run.value"] - columns.get("baseline.value", 0)
        known = badness[~np.isnan(badness)]
        least = np.partition(known, -count)[-count] if len(known) > count else -np.inf
        picks = np.flatnonzero(badness >= least)
        rows = decoded(sides[0].table({*IDS, *by}, picks))
        for name, values in columns.items():
            rows = rows.append_column(name, pa.array(values[picks]))
        return _first(rows, count)

    runs = [run] if baseline is None else [run, baseline]
    found = None
    for rows in Matching(work, runs, same_targets).map([{*terms, *by}, terms][: len(runs)], worst_of_part):
        found = rows if found is None else _first(chained([found, rows]), count)
    listed = []
    for id, row in zip(id_values(found), found.to_pylist(), strict=True) if found else ():
        ours, theirs = (
            {k: row.get(f"{side}.{k}") for k in ("value", "sum", "count")} for side in ("run", "baseline")
        )
        paired = {} if baseline is None else {"baseline": theirs, "difference": row["badness"]}
        listed.append(
            {"id": id, "by": {name.removeprefix(BY): row.get(name) for name in by}, **ours, **paired}
        )
    return {"run": run.name, "baseline": baseline and baseline.name, "loss": chosen.name, "rows": listed}


def export(work: Workspace, run: Rows, same_targets: bool = True) -> Iterator[bytes]:
    """One Parquet file in pieces, with the last copy of each id. Any error comes before the first piece."""
    terms = [prefix + loss.name for loss in run.losses if not loss.measure for prefix in (SUM, COUNT)]
    measured = {*run.columns, "label", "weight"} if any(loss.measure for loss in run.losses) else set()
    amounts = [*terms, *(name for name in PREDICTIONS if name in measured)]
    by = [name for name in run.columns if name.startswith(BY)]

    def keep(sides: list[Latest]) -> tuple[Any, set[pa.DataType]]:
        rows = sides[0].table({*IDS, *by, *amounts})
        return work.shelf.keep(decoded(rows)), _id_types(rows)

    parts = list(Matching(work, [run], same_targets).map([{*by, *amounts}], keep))
    types = set().union(*(types for _, types in parts)) or {pa.int64()}
    id_type = types.pop() if len(types) == 1 else pa.string()
    schema = pa.schema(
        [("id", id_type), *((n, pa.string()) for n in by), *((n, pa.float64()) for n in amounts)]
    )
    sink = _Outlet()
    with pq.ParquetWriter(sink, schema, use_dictionary=by) as writer:
        for kept, _ in parts:
            work.check()
            writer.write_table(_conformed(kept(), schema))
            yield sink.drain()
    yield sink.drain()


def _loss_of_rows(losses: Sequence[Loss], name: str | None) -> Loss:
    summed = [loss for loss in losses if not loss.measure]
    for loss in summed:
        if name in (None, loss.name):
            return loss
    if not summed or any(loss.name == name for loss in losses):
        fault = f"{name or losses[0].name} is a measure of many rows, and no row has a value of its own"
    else:
        fault = f"there is no loss {name!r} to rank the rows by"
    choices = f". Choose among {', '.join(loss.name for loss in summed)}" if summed else ""
    raise InvalidArgument(fault + choices, "loss")


def _first(rows: pa.Table, count: int) -> pa.Table:
    ties = [(name, "ascending") for name in ("id", "id_text") if name in rows.column_names]
    return rows.take(pc.sort_indices(rows, [("badness", "descending"), *ties])[:count])


def _id_types(rows: pa.Table) -> set[pa.DataType]:
    """The types that some of these ids need. Ids that need two are written as text."""
    marks = numbers(rows, "id_unsigned", False)
    unsigned = 0 if marks is None else np.count_nonzero(marks)
    needs = {
        pa.string(): "id_text" in rows.column_names and rows["id_text"].null_count < len(rows),
        pa.uint64(): unsigned > 0,
        pa.int64(): np.count_nonzero(rows["id"].to_numpy() < 0) > unsigned,
    }
    return {kind for kind, needed in needs.items() if needed}


def _conformed(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    id_type, *_ = schema.types
    columns = [id_texts(rows) if id_type == pa.string() else rows["id"].cast(id_type, safe=False)]
    for field in list(schema)[1:]:
        column = rows[field.name] if field.name in rows.column_names else pa.nulls(len(rows), field.type)
        weighs = field.name == "weight" or field.name.startswith(COUNT)
        columns.append(column.fill_null(1.0) if weighs else column.cast(field.type))
    return pa.table(columns, schema=schema)


class _Outlet(io.RawIOBase):
    """A file whose bytes are taken away as they are written."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        self._pieces.append(bytes(content))
        return len(self._pieces[-1])

    def drain(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)
