"""One run of `lossd eval`: read, compute, gather and report."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from lossd.cli import connection
from lossd.cli.eval import report
from lossd.cli.eval.blocks import Block
from lossd.cli.eval.compute import Scorer
from lossd.cli.eval.mapping import map_columns
from lossd.cli.eval.readers import Source, open_source
from lossd.cli.eval.request import Request, parse_request
from lossd.cli.eval.rows import Rows
from lossd.cli.eval.summary import Summary
from lossd.cli.losses import describe
from lossd.cli.terminal import CommandError

ABOVE_MAX = 1
_OUTPUTS = {"terms": (".csv", ".tsv", ".txt", ".jsonl", ".parquet", ""), "plot": (".png", ".svg", ".pdf")}


def evaluate(args: argparse.Namespace) -> int:
    _check_paths(args)
    with connection.connect(args) as client, ExitStack() as stack:
        request = parse_request(describe(client, args.loss), args.pairs)
        _refuse_unknown_names(client, request)
        wanted = request.wanted() + ([args.by] if args.by else [])
        source = stack.enter_context(open_source(args.file, wanted, args.encoding))
        mapping = map_columns(request, source.table, args.by, args.show)
        if not (args.worst or args.terms):
            mapping.shown = []
        rows = Rows(source.table, request, mapping, args.missing == "skip", args.decimal)
        summary = Summary(request, mapping, args.worst)
        _gather(args, client, stack.enter_context(closing(_with_progress(source, rows))), summary)

    print(report.as_json(summary, rows) if args.json else report.as_text(summary, rows), flush=True)
    for note in report.notes(summary, rows):
        print(f"note: {note}", file=sys.stderr)
    if args.max is not None and (summary.value(summary.total) or 0.0) > args.max:
        print(f"{report.headline(summary)}, which is above --max {args.max}", file=sys.stderr)
        return ABOVE_MAX
    return 0


def _gather(args: argparse.Namespace, client: Any, blocks: Iterator[Block], summary: Summary) -> None:
    """The writers are imported only when asked for, since start-up is much of a run's time."""
    scorer = Scorer(client, summary.request, summary.mapping, bool(args.worst or args.terms or args.plot))
    with ExitStack() as stack:
        terms = histogram = None
        if args.terms:
            from lossd.cli.eval.terms_file import TermsFile

            terms = stack.enter_context(closing(TermsFile(Path(args.terms), summary.mapping)))
        if args.plot:
            from lossd.cli.eval.plot import Histogram

            histogram = Histogram()
        for scored in scorer.score(blocks):
            summary.add(scored)
            if terms and scored.losses is not None:
                terms.add(scored.block, summary.scaled(scored.losses))
            if histogram and scored.losses is not None:
                histogram.add(summary.scaled(scored.losses))
        summary.check()
        if terms:
            terms.save()
        if histogram:
            histogram.save(Path(args.plot), report.headline(summary))


def _with_progress(source: Source, rows: Rows) -> Any:
    if not sys.stderr.isatty():
        yield from rows
        return
    from tqdm import tqdm

    piped = source.progress() is None
    shape = "{desc} {elapsed}" if piped else "{percentage:3.0f}% {bar} {desc} {elapsed}<{remaining}"
    with tqdm(total=100, bar_format=shape, leave=False, miniters=0) as bar:
        for block in rows:
            bar.set_description_str(f"{rows.used:,} rows", refresh=False)
            bar.update(min(100 * (source.progress() or 0), 100) - bar.n)
            yield block


def _check_paths(args: argparse.Namespace) -> None:
    """Fail now, not after a server has started and a long file has been read."""
    source = Path(args.file)
    if args.file == "-" and sys.stdin.isatty():
        raise CommandError("FILE is -, but nothing is piped in")
    if args.file != "-" and not source.exists():
        piped = "; to read standard input, give - as FILE" if "=" in args.file else ""
        raise CommandError(f"there is no file {args.file!r}{piped}")
    for flag, suffixes in _OUTPUTS.items():
        if (name := getattr(args, flag)) is None:
            continue
        path = Path(name)
        if path.suffix.lower() not in suffixes or name == "-":
            raise CommandError(f"--{flag} {name}: name a {', '.join(filter(None, suffixes))} file")
        if path.is_dir() or not path.parent.is_dir():
            raise CommandError(f"--{flag} {name}: name a file in a directory that exists")
        same = path.exists() and source.exists() and path.samefile(source)
        if same or (path.suffix.lower() == ".parquet" and path.resolve().is_relative_to(source.resolve())):
            raise CommandError(f"--{flag} {name} would write over the input")


def _refuse_unknown_names(client: Any, request: Request) -> None:
    """The server words this best: it knows the nearest names, and other libraries' names."""
    for name in request.unknown:
        if name in ("class", "labels", "label_names", "class_names"):
            raise CommandError(
                f"{name} is not a name here; write target=COLUMN, and classes=cat,dog for text labels"
            )
        client.loss(request.loss["name"], **{**request.loss["example"], name: 0})
        raise CommandError(f"{request.loss['name']} has no input or option {name!r}")
