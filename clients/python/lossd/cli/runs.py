"""List a server's runs, or give one's report. With --baseline it is compared with another run."""

import argparse
import json
from collections.abc import Mapping, Sequence
from typing import Any

from lossd.cli import connection, flags, verdict
from lossd.cli.terminal import split
from lossd.report.text import table

_EPILOG = """\
examples:
  lossd runs
  lossd runs model-b --baseline model-a --by region --require better --report gate.html

exit status: 0, or 1 if --require is not met, or 2 after an error
"""
_OF_A_REPORT = ("baseline", "by", "cluster", "confidence", "require", "report", "worst", "no_same_targets")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    parser.add_argument(
        "name", nargs="?", metavar="RUN", help="the run to report on (default: list them all)"
    )
    parser.add_argument("--baseline", metavar="RUN", help="the run to compare it with")
    verdict.add_arguments(parser)
    flags.add_slicing(parser)
    connection.add_arguments(parser, otherwise=connection.USUAL_URL)


def run(args: argparse.Namespace) -> int:
    if args.name is None:
        flags.refuse(args, _OF_A_REPORT, "goes with a run's name: lossd runs RUN")
    if args.baseline is None:
        flags.refuse(args, ["require"], "needs a --baseline to compare with")
    verdict.check_page(args)
    args.url = args.url or connection.USUAL_URL  # a private server would have no runs
    with connection.connect(args) as client:
        if args.name is None:
            runs = client.runs()
            print(json.dumps({"runs": runs}, indent=2) if args.json else _list(runs, args.url))
            return 0
        chosen = client.run(args.name)
        pairing = {"baseline": args.baseline, "same_targets": not args.no_same_targets}
        by = list(dict.fromkeys(tuple(split(value)) for value in args.by))
        report = chosen.report(
            by=by, cluster=args.cluster, confidence=args.confidence or flags.CONFIDENCE, **pairing
        )
        worst = None
        if count := verdict.worst_wanted(args, report):
            losses = report["slices"][0]["losses"]
            loss = next((name for name, entry in losses.items() if entry["sum"] is not None), None)
            rows = chosen.worst(count, loss=loss, **pairing)
            worst = {"run": args.name, "baseline": args.baseline, "loss": loss, "rows": rows}
    return verdict.deliver(args, report, worst)


def _list(runs: Sequence[Mapping[str, Any]], url: str) -> str:
    if not runs:
        return f"{url} has no runs. `lossd eval --run NAME` makes one from a file."
    lines = [["run", "rows sent", "losses", "slices", "updated"]]
    for it in runs:
        if "error" in it:
            lines.append([it["name"], "-", it["error"]["message"], "", ""])
        else:
            losses = ", ".join(loss["name"] for loss in it["losses"])
            updated = it["updated"][:16].replace("T", " ") + " UTC"
            lines.append([it["name"], f"{it['received']:,}", losses, ", ".join(it["by"]), updated])
    return table(lines, right=[1])
