"""What lossd must withstand: a soak, overload, huge neighbours, restarts, stalls and odd requests.

Each test starts its own servers on loopback. Needs Linux, and Debian's wrk, nghttp2-client and nginx-light.
The exit status is 1 if anything did not hold.
"""

import argparse
from pathlib import Path

from benchmarks import harness
from benchmarks.stress.neighbours import neighbours
from benchmarks.stress.odd_requests import odd_requests
from benchmarks.stress.overload import overload
from benchmarks.stress.restarts import killed_worker, rolling_restart
from benchmarks.stress.soak import soak
from benchmarks.stress.stalls import stalls

TESTS = {
    test.__name__: test
    for test in (soak, overload, neighbours, killed_worker, rolling_restart, stalls, odd_requests)
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stress", description=__doc__)
    parser.add_argument("--tests", nargs="+", choices=list(TESTS), default=list(TESTS))
    parser.add_argument("--soak-seconds", type=float, default=600)
    parser.add_argument(
        "--seconds", type=float, default=10, help="of each other load; it also sizes the odd requests"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the findings here")
    args = parser.parse_args()

    findings = []
    for name in args.tests:
        for finding in TESTS[name](args.soak_seconds if name == "soak" else args.seconds):
            harness.progress(f"{finding.test}: {finding.result}")
            findings.append(finding)
    rows = [(test, result, "yes" if held else "**no**") for test, result, held in findings]
    print(f"{harness.machine()}\n\n{harness.markdown_table(['test', 'result', 'held'], rows)}")
    if args.json:
        harness.write_json(args.json, [finding._asdict() for finding in findings])
    return 0 if all(finding.held for finding in findings) else 1


if __name__ == "__main__":
    raise SystemExit(main())
