"""A load test's figures as a table, as JSON and as a plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lossd.cli.bench.load import Tally
from lossd.report.text import printable, table

PERCENTILES = {"p50": 50, "p99": 99, "p99.9": 99.9}
_SATURATED = 0.9


class Step(NamedTuple):
    kind: str  # "callers" or "rate"
    amount: float
    tally: Tally


def text(steps: Sequence[Step]) -> str:
    rows = [[steps[0].kind, "calls/s", *(f"{name} ms" for name in PERCENTILES), "right", "failed"]]
    notes = []
    for kind, amount, tally in steps:
        latencies = [tally.percentile(percent) for percent in PERCENTILES.values()]
        rows.append(
            [
                f"{amount:,.10g}",
                f"{tally.rate:,.{0 if tally.rate >= 100 else 1}f}",
                *("-" if latency is None else f"{latency:,.2f}" for latency in latencies),
                f"{len(tally.latencies):,}",
                f"{tally.failures.total():,}",
            ]
        )
        for code, count in tally.failures.most_common():
            notes.append(f"{kind} {amount:,.10g}: {count:,} {code}: {printable(tally.first_messages[code])}")
    if any(step.tally.busy > _SATURATED for step in steps):
        notes.append(
            "lossd bench used a whole core, so the server may be faster than this. Run several at once."
        )
    return "\n".join([table(rows, right=range(len(rows[0]))), *notes])


def record(step: Step) -> dict[str, Any]:
    tally = step.tally
    return {
        step.kind: step.amount,
        "seconds": tally.seconds,
        "calls_per_second": tally.rate,
        "latency_ms": {name: tally.percentile(percent) for name, percent in PERCENTILES.items()},
        "right": len(tally.latencies),
        "failed": dict(tally.failures),
        "generator_cpu": tally.busy,
    }


def plot(steps: Sequence[Step], title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogFormatter

    tallies = [step.tally for step in sorted(steps, key=lambda step: step.amount) if step.tally.latencies]
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, percent in PERCENTILES.items():
        latencies: list[Any] = [tally.percentile(percent) for tally in tallies]
        axes.plot([tally.rate for tally in tallies], latencies, marker="o", label=name)
    axes.set(xlabel="right replies a second", ylabel="latency, ms", yscale="log", xlim=(0, None))
    axes.set_title(title, parse_math=False, wrap=True)
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.yaxis.set_minor_formatter(LogFormatter())
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(path, dpi=130)
