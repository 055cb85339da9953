"""One run of `lossd eval`: read, compute, gather and report."""

import argparse
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from lossd.cli import connection, flags
from lossd.cli.eval.output import Outcome
from lossd.cli.eval.slices import Slices
from lossd.cli.eval.standouts import Standouts
from lossd.cli.formats import open_source
from lossd.cli.formats.table import Table
from lossd.cli.scoring.blocks import Block, joined
from lossd.cli.scoring.mapping import Keys, find, id_columns, map_keys, map_model
from lossd.cli.scoring.progress import with_progress
from lossd.cli.scoring.request import Loss, parse_pairs, parse_request
from lossd.cli.scoring.rows import Rows
from lossd.cli.scoring.scorer import Scorer, workspace
from lossd.cli.terminal import print_notes

ABOVE_MAX = 1


def evaluate(args: argparse.Namespace) -> int:
    pairs = parse_pairs(args.pairs)
    with connection.connect(args) as client, ExitStack() as stack:
        request = parse_request(client, [args.loss], pairs)
        _check_flags(args, request.losses[0])
        source = stack.enter_context(
            open_source(args.file, [*request.wanted(), *flags.columns(args)], args.encoding)
        )
        keys = _map_keys(args, source.table)
        model = map_model(request, source.table, keys)
        rows = Rows(source.table, [model], keys, args.missing == "skip", args.decimal)
        batches = stack.enter_context(closing(with_progress(source, rows)))
        blocks = (block for (block,) in batches if len(block))
        outcome = _gather(args, Scorer(client, model, request.losses[0]), rows, blocks, stack)

    print(outcome.as_json() if args.json else outcome.as_text(), flush=True)
    print_notes(outcome.notes())
    if args.run is not None:
        print_notes([f"the run {args.run} has the rows; `lossd runs` reports on it"])
    if args.max is None:
        return 0
    if args.by:
        print_notes([f"--max judged the whole file, not each slice{outcome.above(args.max)}"])
    if (value := outcome.slices[0]["value"]) is None or value > args.max:
        print(f"{outcome.headline()}, which is above --max {args.max}", file=sys.stderr)
        return ABOVE_MAX
    return 0


def _check_flags(args: argparse.Namespace, loss: Loss) -> None:
    for flag in ("run", "cluster", "id"):
        if getattr(args, flag) is not None:
            loss.require_rows(f"--{flag}")
    if loss.is_measure:
        flags.refuse(args, ["worst", "terms", "plot"], f"needs each row's loss, and {loss.name} has none")
    elif loss.rows_interact or loss.option("reduction") != "mean":
        flags.refuse(args, ["confidence"], "needs a mean over independent rows, and this is none")
    if loss.description["name"] == "auc":
        flags.refuse(
            args, ["max"], "is for a loss, but a higher auc is better; `lossd compare` has a gate for it"
        )


def _map_keys(args: argparse.Namespace, table: Table) -> Keys:
    keys = map_keys(table, args.by, args.cluster, args.id)
    if args.show:
        keys.shown = [column for value in args.show for column in find(f"--show {value}", value, table)]
    elif (args.worst or args.terms) and not keys.id:
        keys.shown = id_columns(table)
    return keys


def _gather(
    args: argparse.Namespace, scorer: Scorer, rows: Rows, blocks: Iterator[Block], stack: ExitStack
) -> Outcome:
    """What only some flags need is imported only for them, since start-up is much of a run's time."""
    loss, confidence = scorer.loss, args.confidence or flags.CONFIDENCE
    standouts = Standouts(scorer.model, args.worst or 0)
    work = stack.enter_context(workspace())
    slices: Any
    if loss.is_measure or rows.keys.id or rows.keys.cluster:
        from lossd.cli.eval.kept_rows import KeptRows

        slices = stack.enter_context(
            closing(KeptRows(work, scorer, rows, flags.file_name(args.file), args.run))
        )
    else:
        slices = Slices(scorer, rows.keys.by)
    terms = histogram = None
    if args.terms:
        from lossd.cli.eval.terms_file import TermsFile

        terms = stack.enter_context(closing(TermsFile(Path(args.terms), rows.keys.columns)))
    if args.plot:
        from lossd.cli.eval.plot import Histogram

        histogram = Histogram()

    def score(block: Block) -> tuple[Block, Any]:
        return block, None if loss.is_measure else scorer.score(block)

    for block, result in work.map(score, [joined(list(blocks))] if loss.rows_interact else blocks):
        slices.add(block, result)
        if result and not math.isfinite(result.sum):
            standouts.note_infinite(block, result.sums)
        if args.worst or terms or histogram:
            losses = result.sums * scale if (scale := loss.option("scale")) else np.zeros(len(block))
            if args.worst:
                standouts.note_worst(block, losses)
            if terms:
                terms.add(block, losses)
            if histogram:
                histogram.add(losses)
    outcome = Outcome(loss, rows, slices.slices(confidence), confidence, slices.penalty, standouts)
    if terms:
        terms.save()
    if histogram:
        histogram.save(Path(args.plot), outcome.headline())
    return outcome
