"""Finds slow corners: every loss through every interface, on new inputs, ranked by distance from a floor.

The floor is an empty REST call plus one copy of the inputs and the gradients. The cases number over 100,000,
so a run samples them evenly until its time is up; the filters narrow them. Every reply is checked.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import lossd
from benchmarks import harness
from benchmarks.harness import Server, figure, markdown_table, median_seconds, progress
from benchmarks.problem import Problem, solved_by
from benchmarks.sweep import cases
from benchmarks.sweep.cases import DIMENSIONS, MIXED, Case
from benchmarks.sweep.interfaces import INTERFACES

Catalogue = dict[str, dict[str, Any]]
_CALLS_AT_ONCE = {"tiny": 64, "middling": 8, "huge": 2}
_SECONDS_A_CASE = 0.1


class Timing(NamedTuple):
    case: Case
    calls: int
    seconds: float
    floor: float
    path: str

    @property
    def distance(self) -> float:
        return self.seconds / self.floor


def main() -> int:
    args = _parse()
    timings, faults = [], []
    flags = ["--no-compile"] if args.kernels == "eager" else []
    with harness.lossd_server(*flags) as server, lossd.local(workers=1, no_compile=True) as reference:
        catalogue = {loss["name"]: loss for loss in reference.losses()}
        if unknown := set(args.loss or ()) - {*catalogue, MIXED}:
            raise SystemExit(f"no such loss: {', '.join(unknown)}")
        choices = {name: getattr(args, name) or [*catalogue, *[MIXED] * 4] for name in Case._fields}
        empty_call, end = _empty_call(server), time.monotonic() + args.seconds
        for case in cases.sample(choices, partial(_losses, catalogue)):
            if time.monotonic() > end:
                break
            try:
                timings.append(_time(case, _problems(case, catalogue, reference), server, empty_call))
                progress(f"{' '.join(case)}: {figure(timings[-1].distance)}×")
            except Exception as error:
                faults.append(f"FAILED {' '.join(case)}: {error!r}"[:400])
                progress(faults[-1])

    print(f"{harness.machine()}. {len(timings)} cases; an empty call takes {empty_call * 1e6:.0f} µs.")
    _report(timings, args.top)
    print(*faults, sep="\n")
    if args.json:
        records = [timing._asdict() | {"case": timing.case._asdict()} for timing in timings]
        harness.write_json(args.json, {"timings": records, "faults": faults})
    return 1 if faults or not timings else 0


def _losses(catalogue: Catalogue, case: Case) -> list[dict[str, Any]]:
    """Those that the case may call: none if there is no such case."""
    interface = INTERFACES[case.interface]
    if case.loss == MIXED and not interface.several:
        return []
    losses = list(catalogue.values()) if case.loss == MIXED else [catalogue[case.loss]]
    return [loss for loss in losses if cases.exists(case, loss) and interface.fits(case, loss)]


def _problems(case: Case, catalogue: Catalogue, reference: lossd.Client) -> list[Problem]:
    """The calls that are sent at once."""
    calls = _CALLS_AT_ONCE[case.size] if INTERFACES[case.interface].several else 1
    chosen = random.choices(_losses(catalogue, case), k=calls)
    return [
        solved_by(reference, loss["name"], cases.draw(case, loss), case.want == "gradient") for loss in chosen
    ]


def _time(case: Case, problems: list[Problem], server: Server, empty_call: float) -> Timing:
    connect = partial(INTERFACES[case.interface].open, server, *problems)
    with connect() as (work, check):
        median_seconds(work, _SECONDS_A_CASE, check, at_least=1)
    harness.wait_for_builds(server)
    with connect() as (work, check):
        check(work())
        eager, compiled = server.blocks("eager"), server.blocks("compiled")
        seconds = median_seconds(work, _SECONDS_A_CASE, check)
        path = (
            "compiled" if server.blocks("compiled") - compiled > server.blocks("eager") - eager else "eager"
        )
    moved = sum(a.nbytes * (1 + (name in p.gradients)) for p in problems for name, a in p.inputs.items())
    return Timing(case, len(problems), seconds, empty_call + moved * _copy_cost(moved.bit_length()), path)


def _empty_call(server: Server) -> float:
    nothing = Problem("mse", {"prediction": np.zeros(0), "target": np.zeros(0)}, 0, {})
    with INTERFACES["rest-binary"].open(server, nothing) as (work, check):
        return median_seconds(work, 1, check)


@cache
def _copy_cost(bits: int) -> float:
    """Seconds a byte, for a size that fits the same caches."""
    source, copy = np.ones((2, 1 << (bits - 1)), np.uint8)
    return median_seconds(lambda: np.copyto(copy, source), 0.02) / source.nbytes


def _report(timings: list[Timing], top: int) -> None:
    groups = defaultdict(list)
    for timing in timings:
        groups[timing.case.interface, timing.case.size].append(timing.distance)
    usual = {group: statistics.median(distances) for group, distances in groups.items()}

    def unusual(timing: Timing) -> float:
        return timing.distance / usual[timing.case.interface, timing.case.size]

    rows = [
        [name, *(f"{figure(usual[name, size])}×" if (name, size) in usual else "" for size in cases.ELEMENTS)]
        for name in INTERFACES
    ]
    print("\nThe median distance from the floor:\n\n" + markdown_table(["interface", *cases.ELEMENTS], rows))
    header = ["case", "shape", "calls", "kernel", "ms", "× floor", "× the median of its interface and size"]
    for title, key in (("Farthest from the floor", lambda t: t.distance), ("Most unusual", unusual)):
        rows = [
            [" ".join(t.case), "×".join(map(str, t.case.shape)), t.calls, t.path]
            + [figure(number) for number in (t.seconds * 1e3, t.distance, unusual(t))]
            for t in sorted(timings, key=key, reverse=True)[:top]
        ]
        print(f"\n{title}:\n\n{markdown_table(header, rows)}")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--loss", nargs="+", metavar="NAME", help=f"default: all, and `{MIXED}`")
    for name, values in ({"interface": list(INTERFACES)} | DIMENSIONS).items():
        parser.add_argument(f"--{name}", nargs="+", choices=values, default=values)
    parser.add_argument("--seconds", type=float, default=300, help="after which no new case starts")
    parser.add_argument(
        "--kernels",
        choices=["compiled", "eager"],
        default="compiled",
        help="compiled waits for each kernel that a case asks for, which is slow until they are cached",
    )
    parser.add_argument("--top", type=int, default=15, help="cases in each ranking")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every case's time here")
    return parser.parse_args()


raise SystemExit(main())
