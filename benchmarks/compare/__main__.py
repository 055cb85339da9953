"""lossd with its default settings beside Mosec, Triton Inference Server and plain FastAPI, in one run.

The servers take turns over several rounds, each figure is its rounds' median, and replies are checked against
SciPy. Needs Linux, and Debian's wrk and nghttp2-client. The first run installs the peers (see peers/peer).
"""

import argparse
from contextlib import ExitStack
from pathlib import Path

from benchmarks import harness, wire
from benchmarks.compare import report, servers
from benchmarks.compare.rows import LIMITS, ROWS, Row, problem
from benchmarks.harness import Server, progress


def main() -> None:
    args = _parse()
    rows = {name: ROWS[name] for name in args.rows if name in ROWS}
    outcomes = {}
    with ExitStack() as stack:
        needed = [name for name in args.servers if any(name in row.measures for row in rows.values())]
        progress(f"starting {', '.join(needed)}")
        running = {name: stack.enter_context(servers.start(name)) for name in needed}
        if "lossd" in running:
            for shape in {row.large for row in rows.values() if row.large}:
                _compile(running["lossd"], shape)
        for name, row in rows.items():
            outcomes[name] = report.Outcome(row, _take_turns(row, running, args.rounds, args.seconds))
            progress(
                f"{name}: { ({k: list(map(harness.figure, v)) for k, v in outcomes[name].rounds.items()}) }"
            )
    used = {name: LIMITS[name].measure() for name in args.rows if name in LIMITS and "lossd" in args.servers}

    print(harness.machine())
    if outcomes:
        print("\n" + report.speed_table(list(outcomes.values())))
    if used:
        print("\n" + report.memory_table([(LIMITS[name], figure) for name, figure in used.items()]))
    if args.json:
        speed = {name: {"unit": ROWS[name].unit, "rounds": o.rounds} for name, o in outcomes.items()}
        harness.write_json(args.json, {"speed": speed, "memory": used})
    if args.chart:
        report.draw(list(outcomes.values()), args.chart)


def _compile(server: Server, shape: tuple[int, int]) -> None:
    progress(f"waiting for lossd's compiled kernel for {shape}")
    exchange = wire.rest_binary(problem(shape))
    if not harness.warm_until_compiled(server, lambda: wire.post(server, exchange)):
        raise SystemExit("lossd's compiled path never served")


def _take_turns(row: Row, running: dict[str, Server], rounds: int, seconds: int) -> dict[str, list[float]]:
    figures: dict[str, list[float]] = {name: [] for name in row.measures if name in running}
    for name in figures:
        row.measures[name](running[name], 1)  # a warm-up
        while name == "lossd" and harness.wait_for_builds(running[name]):  # small calls get kernels too
            row.measures[name](running[name], 1)
    for _ in range(rounds):
        for name in figures:
            figures[name].append(row.measures[name](running[name], seconds))
    return figures


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    names = [*ROWS, *LIMITS]
    parser.add_argument(
        "--rows", nargs="+", choices=names, default=names, metavar="ROW", help=", ".join(names)
    )
    parser.add_argument("--servers", nargs="+", choices=list(servers.TITLES), default=list(servers.TITLES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=2, help="of one server's turn in one round")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every round's figure here")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the ratios here, as .png or .svg")
    return parser.parse_args()


main()
