"""`--plot`: the distribution of the rows' losses, gathered in fixed memory."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from lossd.report.text import printable

_DROPPED_BITS = 12  # a float32's first 20 bits make a million fine bins, each 0.05% wide
_BARS = 60
_INK, _BAR, _MARK = "#334155", "#6366f1", "#e11d48"


class Histogram:
    def __init__(self) -> None:
        self._counts = np.zeros(1 << (32 - _DROPPED_BITS), np.int64)
        self._infinite = 0

    def add(self, losses: np.ndarray) -> None:
        finite = losses[np.isfinite(losses)]
        self._infinite += len(losses) - len(finite)
        largest = np.finfo(np.float32).max
        np.add.at(
            self._counts,
            finite.clip(-largest, largest).astype(np.float32).view(np.uint32) >> _DROPPED_BITS,
            1,
        )

    def bins(self) -> tuple[np.ndarray, np.ndarray]:
        """The values that occur, in order, and how often."""
        codes = np.flatnonzero(self._counts).astype(np.uint32)
        values = (codes << _DROPPED_BITS).view(np.float32).astype(np.float64)
        order = np.argsort(values)
        return values[order], self._counts[codes][order]

    def save(self, path: Path, title: str) -> None:
        values, counts = self.bins()
        figure = Figure(figsize=(8, 4.5), dpi=150, layout="constrained")
        axes = figure.subplots()
        axes.set_title(printable(title), loc="left", color=_INK, parse_math=False)
        left_out = f" ({self._infinite:,} infinite, not drawn)" if self._infinite else ""
        axes.set(xlabel=f"a row's loss{left_out}", ylabel="rows")
        axes.spines[["top", "right"]].set_visible(False)
        if len(values):
            heights, _, _ = axes.hist(values, _BARS, weights=counts, color=_BAR, rwidth=0.92)
            heights = np.asarray(heights)
            if heights.max() > 100 * heights[heights > 0].min():  # or the costly tail would be invisible
                axes.set(yscale="log", ylabel="rows (log scale)", ylim=(0.7, None))
            else:
                axes.locator_params("y", integer=True)
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
            shares = np.cumsum(counts) / counts.sum()
            for name, share, style in (("median", 0.5, "-"), ("99th percentile", 0.99, ":")):
                value = values[np.searchsorted(shares, share)]
                axes.axvline(value, color=_MARK, linestyle=style, linewidth=1.2, label=f"{name} {value:.3g}")
            axes.legend(frameon=False)
        figure.savefig(path)
