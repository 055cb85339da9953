"""One run of `lossd compare`: score both models row by row, and report on the pairs."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import pyarrow as pa

from lossd.cli import connection, flags, verdict
from lossd.cli.formats import open_source
from lossd.cli.scoring.blocks import Block
from lossd.cli.scoring.labels import alike
from lossd.cli.scoring.mapping import Keys, Model, map_keys, map_model
from lossd.cli.scoring.progress import stage, with_progress
from lossd.cli.scoring.request import Request, parse_pairs, parse_request
from lossd.cli.scoring.rows import Rows
from lossd.cli.scoring.scorer import workspace
from lossd.cli.scoring.tables import RowTables
from lossd.cli.terminal import CommandError, split
from lossd.errors import InvalidArgument
from lossd.report import listing
from lossd.report.summary import summarize
from lossd.report.workspace import Workspace


class Side(NamedTuple):
    """One of the two models, as the arguments give it."""

    flag: str
    own: dict[str, str]
    request: Request

    @property
    def is_candidate(self) -> bool:
        return self.flag == "--candidate"


class Read(NamedTuple):
    """What came of one file."""

    tables: list[RowTables]
    keys: Keys
    notes: list[str]


def compare(args: argparse.Namespace) -> int:
    shared, owns = parse_pairs(args.pairs), [parse_pairs(args.baseline), parse_pairs(args.candidate)]
    for name in shared.keys() & owns[0].keys() & owns[1].keys():
        raise CommandError(f"{name}={shared[name]} would do nothing, since each model has its own {name}")
    with connection.connect(args) as client, workspace() as work:
        sides = [
            _side(client, args, *it, shared) for it in zip(("--baseline", "--candidate"), owns, strict=True)
        ]
        if len(args.files) == 1:
            _check_difference(sides)
            reads = [_read(client, work, args, args.files[0], sides)]
        else:
            reads = [
                _read(client, work, args, file, [side]) for file, side in zip(args.files, sides, strict=True)
            ]
        tables, keys = [it for read in reads for it in read.tables], reads[-1].keys
        baseline, candidate = (
            it.rows(name) for it, name in zip(tables, _names(args.files, sides), strict=True)
        )
        same_targets, confidence = not args.no_same_targets, args.confidence or flags.CONFIDENCE
        with stage("comparing"):
            report = summarize(work, candidate, baseline, keys.by, keys.cluster, confidence, same_targets)
            count = verdict.worst_wanted(args, report)
            worst = (
                listing.worst(work, candidate, baseline, count, same_targets=same_targets) if count else None
            )
    notes = [note for read in reads for note in read.notes] + alike(report["slices"])
    if worst and not keys.id:
        notes.append("an id here is the row's number in the file, from 1; --id names a column instead")
    return verdict.deliver(args, report, worst, notes)


def _side(
    client: Any, args: argparse.Namespace, flag: str, own: dict[str, str], shared: dict[str, str]
) -> Side:
    losses = [name for text in args.loss for name in ([text] if "=" in text else split(text))]
    request = parse_request(client, list(dict.fromkeys(losses)), shared | own)
    for loss in request.losses:
        loss.require_rows("a comparison")
    for name in own.keys() - request.inputs.keys():
        raise CommandError(
            f"{flag} takes an input, but {name} must be the same for both models; give it once"
        )
    return Side(flag, own, request)


def _check_difference(sides: Sequence[Side]) -> None:
    """In one file, a loss that takes none of the models' own inputs would see one model twice."""
    names = {name for side in sides for name in side.own}
    for loss in sides[0].request.losses:
        if not names & loss.kinds.keys():
            outputs = " or ".join(dict.fromkeys(form[0] for form in loss.description["forms"]))
            raise CommandError(f"{loss.name} takes {outputs}, which neither --baseline nor --candidate gives")


def _read(client: Any, work: Workspace, args: argparse.Namespace, file: str, sides: Sequence[Side]) -> Read:
    """The slices and clusters are the candidate's, so the baseline's file needs no such columns."""
    label = file if len(args.files) > 1 else ""
    wanted = [name for side in sides for name in side.request.wanted()] + flags.columns(args)
    with _naming(label), open_source(file, wanted, args.encoding) as source:
        grouping = (args.by, args.cluster) if sides[-1].is_candidate else ((), None)
        keys = map_keys(source.table, *grouping, args.id)
        models = [map_model(side.request, source.table, keys) for side in sides]
        rows = Rows(source.table, models, keys, args.missing == "skip", args.decimal)
        with_targets = not args.no_same_targets and (len(models) == 1 or not _share_targets(*models))
        tables = [
            RowTables(
                client,
                work,
                model,
                keys if side.is_candidate else Keys(id=keys.id),
                rows.untyped,
                with_targets,
            )
            for side, model in zip(sides, models, strict=True)
        ]

        def score(blocks: list[Block]) -> list[tuple[RowTables, pa.Table]]:
            pairs = zip(tables, blocks, strict=True)
            return [(it, it.table(block, it.score(block))) for it, block in pairs if len(block)]

        with closing(with_progress(source, rows, label)) as batches:
            for scored in work.map(score, batches):
                for collected, table in scored:
                    collected.add(table)
    return Read(tables, keys, [f"{label}: {note}" if label else note for note in rows.notes()])


def _share_targets(one: Model, other: Model) -> bool:
    return "target" in one.columns and one.columns["target"] == other.columns.get("target")


def _names(files: Sequence[str], sides: Sequence[Side]) -> list[str]:
    """What sets each model apart: its file, or its own columns."""
    if len(set(files)) == 2:
        return ["standard input" if file == "-" else file for file in files]
    apart = [name for side in sides for name in side.own]
    names = [" ".join(it for name, it in side.request.inputs.items() if name in apart) for side in sides]
    return names if all(names) and names[0] != names[1] else ["baseline", "candidate"]


@contextmanager
def _naming(file: str) -> Iterator[None]:
    """Of two files, an error must say which."""
    try:
        yield
    except (CommandError, InvalidArgument) as error:
        raise CommandError(f"{file}: {error}" if file else str(error)) from None
