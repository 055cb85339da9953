"""`lossd eval` and `lossd compare` on ten million rows, beside what one would write in their place.

Each is a whole process, from its start to its printed result, and lossd's server is already running.
The targets: `eval --by` at 0.6 times the speed of DuckDB on that one formula, `compare` at 3 times that of
pandas with scikit-learn, and at ten times the rows no more memory than the manual states.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks import harness

SLICES = 50
_WARM_UP_SECONDS = 30
MEMORY_LIMITS = {"eval-by": 300 * harness.MB, "compare": 2000 * harness.MB}

# The kernel's count of a child's peak starts from its parent's size, so each child reports its own.
_MEASURED = """
import atexit, sys
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
"""
_LOSSD = "from lossd.cli import main; sys.exit(main())"
_DUCKDB = """
import duckdb, json
means = duckdb.read_parquet(sys.argv[1]).aggregate("region, avg(-(y * ln(p) + (1 - y) * ln(1 - p)))")
print(json.dumps(dict(means.fetchall())))
"""
_PANDAS_EVAL = """
import json, pandas
from sklearn.metrics import log_loss
path = sys.argv[1]
read, columns = (pandas.read_csv, "usecols") if path.endswith(".csv") else (pandas.read_parquet, "columns")
rows = read(path, **{columns: ["y", "p"]})
print(json.dumps({"all": log_loss(rows.y, rows.p)}))
"""
_PANDAS_COMPARE = """
import json, pandas
from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score
rows = pandas.read_parquet(sys.argv[1], columns=["y", "p", "p_old", "region"])
measures = {"binary_cross_entropy": log_loss, "brier": brier_score_loss, "auc": roc_auc_score}
print(json.dumps({
    f"{name} {loss} {model}": measure(part.y, part[model])
    for name, part in [("all", rows), *rows.groupby("region")]
    for loss, measure in measures.items()
    for model in ("p", "p_old")
}))
"""


class Job(NamedTuple):
    file: str
    command: str
    values: Callable[[Any], dict[str, float]]  # from lossd's JSON, under the rival's names
    rival: str
    program: str


class Run(NamedTuple):
    seconds: float
    peak: int
    reply: Any


def _compared(report: Any) -> dict[str, float]:
    return {
        f"{one['by'].get('region', 'all')} {loss} {model}": side["value"]
        for one in report["slices"]
        for loss, entry in one["losses"].items()
        for model, side in (("p", entry), ("p_old", entry["baseline"]))
    }


_EVAL = "eval binary_cross_entropy {} probabilities=p target=y"
_COMPARE = (
    "compare {} target=y --baseline probabilities=p_old --candidate probabilities=p"
    " --loss binary_cross_entropy --loss brier --loss auc --by region"
)
_PANDAS = "pandas with scikit-learn"
JOBS = {
    "eval-by": Job(
        "rows.parquet",
        f"{_EVAL} --by region",
        lambda reply: {it["group"]: it["value"] for it in reply["groups"]},
        "DuckDB",
        _DUCKDB,
    ),
    "compare": Job("rows.parquet", _COMPARE, _compared, _PANDAS, _PANDAS_COMPARE),
    "eval": Job("rows.parquet", _EVAL, lambda reply: {"all": reply["value"]}, _PANDAS, _PANDAS_EVAL),
    "eval-csv": Job("rows.csv", _EVAL, lambda reply: {"all": reply["value"]}, _PANDAS, _PANDAS_EVAL),
}


def write_rows(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    truth = random.normal(size=rows)
    p, p_old = (1 / (1 + np.exp(-truth - random.normal(0, noise, rows))) for noise in (0.3, 0.4))
    columns = {"p": p, "y": (random.random(rows) < 1 / (1 + np.exp(-truth))).astype(np.int64)}
    if path.suffix == ".csv":
        pyarrow.csv.write_csv(pa.table(columns), path)
        return
    regions = pa.array([f"region-{i}" for i in range(SLICES)]).take(random.integers(0, SLICES, rows))
    pyarrow.parquet.write_table(pa.table(columns | {"p_old": p_old, "region": regions}), path)


def run(program: str, *arguments: object) -> Run:
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", _MEASURED + program, *map(str, arguments)])
    seconds = time.perf_counter() - start
    reply, peak = output.splitlines()
    return Run(seconds, 1024 * int(peak), json.loads(reply))


def with_lossd(job: Job, path: Path, server: harness.Server) -> Run:
    words = [word.format(path) for word in job.command.split()]
    return run(_LOSSD, *words, "--json", "--url", server.http)


def check(ours: dict[str, float], theirs: dict[str, float]) -> None:
    for name in ours.keys() | theirs.keys():
        if not math.isclose(ours[name], theirs[name], rel_tol=1e-9):
            raise harness.WrongReply(f"for {name}, lossd gave {ours[name]} where {theirs[name]} is right")


def measure(name: str, path: Path, server: harness.Server, args: argparse.Namespace) -> dict[str, Any]:
    job = JOBS[name]
    with_lossd(job, path, server)
    deadline = time.monotonic() + _WARM_UP_SECONDS
    while not args.no_compile and time.monotonic() < deadline:
        eager, compiled = server.blocks("eager"), server.blocks("compiled")
        with_lossd(job, path, server)
        if server.blocks("compiled") - compiled > 2 * (
            server.blocks("eager") - eager
        ):  # small blocks stay eager
            break
    run(job.program, small(path))
    rounds = 1 if name == "compare" else args.rounds  # the rival takes half a minute
    theirs, ours = [], []
    for turn in range(args.rounds):
        ours.append(with_lossd(job, path, server))
        if turn < rounds:
            theirs.append(run(job.program, path))
        check(job.values(ours[-1].reply), theirs[-1].reply)
    result: dict[str, Any] = {
        side: {"seconds": statistics.median(it.seconds for it in runs), "peak": max(it.peak for it in runs)}
        for side, runs in (("lossd", ours), ("rival", theirs))
    }
    if name in MEMORY_LIMITS and args.times > 1:
        large = with_lossd(job, copies(path, args.times), server)
        check(job.values(large.reply), theirs[-1].reply)  # copies of the rows change no value
        result["large"] = {"seconds": large.seconds, "peak": large.peak, "limit": MEMORY_LIMITS[name]}
    return result


def small(path: Path) -> Path:
    """A file on which a rival warms up."""
    write_rows(few := path.with_stem("few"), 100 * SLICES)
    return few


def copies(path: Path, times: int) -> Path:
    """A directory of parts that are all the one file."""
    folder = path.with_name("parts")
    if not folder.exists():
        folder.mkdir()
        for i in range(times):
            (folder / f"{i}.parquet").hardlink_to(path)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument(
        "--times", type=int, default=10, help="also run on this many times the rows (1: don't)"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-compile", action="store_true", help="keep the server on its eager kernels")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()

    results = {}
    flags = ["--no-compile"] if args.no_compile else []
    with tempfile.TemporaryDirectory() as folder, harness.lossd_server(*flags) as server:
        # As after `pip install`, no process compiles its sources again.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(Path(folder, "bytecode"))
        for name in args.jobs:
            harness.progress(name)
            if not (path := Path(folder, JOBS[name].file)).exists():
                write_rows(path, args.rows)
            results[name] = measure(name, path, server, args)

    def cost(side: dict[str, float]) -> str:
        return f"{harness.figure(side['seconds'])} s, {harness.figure(side['peak'] / harness.MB)} MB"

    lines = []
    for name, it in results.items():
        ratio = harness.figure(it["rival"]["seconds"] / it["lossd"]["seconds"])
        large = ""
        if side := it.get("large"):
            held = "within" if side["peak"] <= side["limit"] else "**above**"
            large = f"{cost(side)}, {held} {harness.figure(side['limit'] / harness.MB)}"
        lines.append([name, cost(it["lossd"]), JOBS[name].rival, cost(it["rival"]), f"{ratio}×", large])
    header = [
        f"{args.rows:,} rows",
        "lossd",
        "beside",
        "which takes",
        "ratio",
        f"lossd on {args.times}× the rows",
    ]
    print(harness.markdown_table(header, lines))
    if args.json:
        harness.write_json(args.json, results)


if __name__ == "__main__":
    main()
