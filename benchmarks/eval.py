"""`lossd eval` on ten million rows, beside pandas with scikit-learn's `log_loss`.

Each is a whole process, from its start to its printed result, and lossd's server is already running.
The targets, for Parquet: half the time, and under 500 MB in the command's own process.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks import harness

# The kernel's count of a child's peak starts from its parent's size, so each child reports its own.
_MEASURED = """
import atexit, re, sys
peak = lambda: re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
atexit.register(lambda: print(peak()))
"""
_LOSSD = "from lossd.cli import main; sys.exit(main())"
_PANDAS = """
import json, pandas
from sklearn.metrics import log_loss
path, target, *outputs = sys.argv[1:]
read, columns = (pandas.read_csv, "usecols") if path.endswith(".csv") else (pandas.read_parquet, "columns")
rows = read(path, **{columns: [target, *outputs]})
print(json.dumps({"value": log_loss(rows[target], rows[outputs].to_numpy().squeeze())}))
"""


class Job(NamedTuple):
    file: str
    loss: str
    target: str
    outputs: Sequence[str]


class Run(NamedTuple):
    seconds: float
    peak: int
    value: float


JOBS = {
    "parquet": Job("rows.parquet", "binary_cross_entropy", "y", ["p"]),
    "parquet-3-classes": Job("rows.parquet", "cross_entropy", "label", ["q0", "q1", "q2"]),
    "csv": Job("rows.csv", "binary_cross_entropy", "y", ["p"]),
}


def write_rows(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    p = random.uniform(0.001, 0.999, rows)
    columns = {"p": p, "y": (random.random(rows) < p).astype(np.int64)}
    if path.suffix == ".csv":
        pyarrow.csv.write_csv(pa.table(columns), path)
        return
    q = random.dirichlet([2, 2, 2], rows)
    columns |= {"label": random.integers(0, 3, rows), **{f"q{i}": q[:, i] for i in range(3)}}
    pyarrow.parquet.write_table(pa.table(columns), path)


def run(program: str, *arguments: object) -> Run:
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", _MEASURED + program, *map(str, arguments)])
    seconds = time.perf_counter() - start
    reply, peak = output.splitlines()
    return Run(seconds, 1024 * int(peak), json.loads(reply)["value"])


def compare(
    job: Job, path: Path, server: harness.Server, rounds: int, compiled: bool
) -> dict[str, dict[str, float]]:
    inputs = [f"probabilities={','.join(job.outputs)}", f"target={job.target}"]

    def with_lossd() -> Run:
        return run(_LOSSD, "eval", job.loss, path, *inputs, "--json", "--url", server.http)

    with_lossd()
    if compiled and not harness.warm_until_compiled(server, with_lossd):
        harness.progress("the server stayed on its eager kernels")
    runs = [(with_lossd(), run(_PANDAS, path, job.target, *job.outputs)) for _ in range(rounds)]
    for ours, theirs in runs:
        if not math.isclose(ours.value, theirs.value, rel_tol=1e-9):
            raise harness.WrongReply(f"lossd gave {ours.value}, and scikit-learn {theirs.value}")
    return {
        name: {"seconds": statistics.median(it.seconds for it in side), "peak": max(it.peak for it in side)}
        for name, side in zip(("lossd", "pandas"), zip(*runs, strict=True), strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-compile", action="store_true", help="keep the server on its eager kernels")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()

    results = {}
    flags = ["--no-compile"] if args.no_compile else []
    with tempfile.TemporaryDirectory() as folder, harness.lossd_server(*flags) as server:
        for name in args.jobs:
            harness.progress(name)
            job = JOBS[name]
            if not (path := Path(folder, job.file)).exists():
                write_rows(path, args.rows)
            results[name] = compare(job, path, server, args.rounds, compiled=not args.no_compile)

    header = [
        f"{args.rows:,} rows",
        "lossd eval, s",
        "pandas + scikit-learn, s",
        "times faster",
        "lossd, MB",
        "pandas, MB",
    ]
    lines = []
    for name, sides in results.items():
        seconds, peaks = ([side[key] for side in sides.values()] for key in ("seconds", "peak"))
        figures = [*seconds, seconds[1] / seconds[0], *(peak / harness.MB for peak in peaks)]
        lines.append([name, *map(harness.figure, figures)])
    print(harness.markdown_table(header, lines))
    if args.json:
        harness.write_json(args.json, results)


if __name__ == "__main__":
    main()
