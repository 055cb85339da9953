"""One run of `lossd compare`: score both models row by row, and report on the pairs."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import pyarrow as pa

from lossd.cli import connection, flags, verdict
from lossd.cli.compare.row_names import RowNames
from lossd.cli.compare.sides import Side, parse_sides
from lossd.cli.formats import open_source
from lossd.cli.scoring.blocks import Block
from lossd.cli.scoring.labels import alike
from lossd.cli.scoring.mapping import Keys, Model, id_columns, map_keys, map_model
from lossd.cli.scoring.progress import stage, with_progress
from lossd.cli.scoring.rows import Rows
from lossd.cli.scoring.scorer import workspace
from lossd.cli.scoring.tables import RowTables
from lossd.cli.terminal import CommandError
from lossd.errors import InvalidArgument
from lossd.report import Report, listing
from lossd.report.summary import summarize
from lossd.report.workspace import Workspace


def compare(args: argparse.Namespace) -> int:
    with connection.connect(args) as client, workspace() as work:
        sides = parse_sides(client, args)
        comparison = _Comparison(client, work, args)
        if len(args.files) == 1:
            comparison.read(args.files[0], sides)
        else:
            for file, side in zip(args.files, sides, strict=True):
                with _naming(flags.file_name(file)):
                    comparison.read(file, [side])
        with stage("comparing"):
            full, worst = comparison.report(sides)
    asked = [loss.name for loss in sides[0].request.losses]
    slices = [{**it, "losses": {name: it["losses"][name] for name in asked}} for it in full["slices"]]
    notes = comparison.notes + alike(slices)
    return verdict.deliver(args, Report({**full, "slices": slices}), worst, notes, page=full)


class _Comparison:
    def __init__(self, client: Any, work: Workspace, args: argparse.Namespace) -> None:
        self.notes: list[str] = []
        self._client, self._work, self._args = client, work, args
        self._tables: list[RowTables] = []
        self._keys = Keys()
        self._row_names: RowNames | None = None

    def read(self, file: str, sides: Sequence[Side]) -> None:
        """The slices and clusters are the candidate's, so the baseline's file needs no such columns."""
        args, label = self._args, flags.file_name(file) if len(sides) == 1 else ""
        wanted = [name for side in sides for name in side.request.wanted()] + flags.columns(args)
        with open_source(file, wanted, args.encoding) as source:
            by, cluster = (args.by, args.cluster) if sides[-1].is_candidate else ((), None)
            self._keys = keys = map_keys(source.table, by, cluster, args.id)
            if (args.worst or args.report) and not keys.id:
                keys.shown = id_columns(source.table)
                self._row_names = RowNames(self._work, *keys.shown) if keys.shown else None
            models = [map_model(side.request, source.table, keys) for side in sides]
            rows = Rows(source.table, models, keys, args.missing == "skip", args.decimal)
            settings = {
                "untyped": rows.untyped,
                "with_targets": not args.no_same_targets and not _share_targets(models),
                "with_calibration": bool(args.report),
            }
            tables = [
                RowTables(
                    self._client,
                    self._work,
                    model,
                    keys if side.is_candidate else Keys(id=keys.id),
                    **settings,
                )
                for side, model in zip(sides, models, strict=True)
            ]

            def score(blocks: list[Block]) -> list[tuple[RowTables, pa.Table]]:
                if self._row_names:
                    self._row_names.add(blocks[-1])
                return [
                    (it, it.table(b, it.score(b))) for it, b in zip(tables, blocks, strict=True) if len(b)
                ]

            with closing(with_progress(source, rows, label)) as batches:
                for scored in self._work.map(score, batches):
                    for collected, table in scored:
                        collected.add(table)
        self._tables += tables
        self.notes += [f"{label}: {note}" if label else note for note in rows.notes()]

    def report(self, sides: Sequence[Side]) -> tuple[Report, dict[str, Any] | None]:
        """With the rows that got worse most, if they are wanted."""
        args, keys = self._args, self._keys
        baseline, candidate = (it.rows(side.name) for it, side in zip(self._tables, sides, strict=True))
        same_targets, confidence = not args.no_same_targets, args.confidence or flags.CONFIDENCE
        report = summarize(self._work, candidate, baseline, keys.by, keys.cluster, confidence, same_targets)
        if not (count := verdict.worst_wanted(args, report)):
            return report, None
        worst = listing.worst(self._work, candidate, baseline, count, same_targets=same_targets)
        if self._row_names:
            self._row_names.rename(worst["rows"])
        elif not keys.id:
            self.notes.append(
                "a listed row's id is its number in the file, from 1; --id names a column instead"
            )
        return report, worst


def _share_targets(models: Sequence[Model]) -> bool:
    targets = [model.columns.get("target") for model in models]
    return len(targets) == 2 and targets[0] is not None and targets[0] == targets[1]


@contextmanager
def _naming(file: str) -> Iterator[None]:
    """Of two files, an error must say which."""
    try:
        yield
    except (CommandError, InvalidArgument) as error:
        raise CommandError(f"{file}: {error}") from None
