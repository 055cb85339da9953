"""The comparison's figures as a table and as a chart."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmarks.compare.rows import Limit, Row
from benchmarks.compare.servers import TITLES
from benchmarks.harness import figure, machine, markdown_table


@dataclass(frozen=True)
class Outcome:
    row: Row
    rounds: dict[str, list[float]]  # by server

    def median(self, server: str) -> float:
        return statistics.median(self.rounds[server])

    def shown(self, server: str) -> str:
        return f"{figure(self.median(server))} {self.row.unit}"

    def ratio(self, peer: str) -> float:
        """How many times faster lossd is."""
        ratio = self.median("lossd") / self.median(peer)
        return ratio if self.row.unit == "calls/s" else 1 / ratio

    @property
    def rival(self) -> str | None:
        """The peer that the target is about, if both it and lossd ran."""
        peers = [name for name in self.rounds if name != "lossd" and self.row.against in (None, name)]
        return min(peers, key=self.ratio) if peers and "lossd" in self.rounds else None


def speed_table(outcomes: list[Outcome]) -> str:
    lines = []
    for outcome in outcomes:
        rival, must = outcome.rival, outcome.row.must
        peers = sorted((name for name in outcome.rounds if name != "lossd"), key=lambda name: name != rival)
        lines.append(
            [
                outcome.row.title,
                outcome.shown("lossd") if "lossd" in outcome.rounds else "",
                "; ".join(f"{TITLES[name]} {figure(outcome.median(name))}" for name in peers),
                f"**{outcome.ratio(rival):.2f}×**" if rival else "",
                _verdict(f"{must}×", outcome.ratio(rival) >= must) if rival else "",
            ]
        )
    return markdown_table(["case", "lossd", "peers", "against the first", "target"], lines)


def memory_table(figures: list[tuple[Limit, float]]) -> str:
    lines = [
        [limit.title, f"{figure(used)} {limit.unit}", _verdict(f"at most {limit.most}", used <= limit.most)]
        for limit, used in figures
    ]
    return markdown_table(["memory", "lossd", "target"], lines)


def _verdict(target: str, met: bool) -> str:
    return f"{target}, {'met' if met else 'missed'}"


def draw(outcomes: list[Outcome], path: Path) -> None:
    """A bar for each row, against its fastest real server whatever the target is about."""
    from matplotlib.figure import Figure

    bars = []
    for outcome in outcomes:
        peers = [name for name in outcome.rounds if name not in ("lossd", "empty")]
        if peers and "lossd" in outcome.rounds:
            best = min(peers, key=outcome.ratio)
            label = f"{outcome.row.title}\n{outcome.shown('lossd')}; {TITLES[best]} {outcome.shown(best)}"
            bars.append((label, outcome.ratio(best)))
    labels, ratios = zip(*reversed(bars), strict=True)

    chart = Figure(figsize=(9.5, 1.2 + 0.5 * len(bars)), layout="constrained")
    axes = chart.subplots()
    drawn = axes.barh(labels, ratios, height=0.6, color=["#2563eb" if r >= 1 else "#9ca3af" for r in ratios])
    axes.bar_label(drawn, fmt="%.1f×", padding=4, fontweight="bold", backgroundcolor="white")
    axes.axvline(1, color="#111827", linewidth=1, linestyle="--", zorder=1)
    axes.margins(x=0.1, y=0.02)
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("lossd's speed over the fastest peer's (the dashed line is the peer)")
    chart.suptitle(f"Cross-entropy with its gradient, on {machine()}", fontsize=11)
    chart.savefig(path, dpi=130)
