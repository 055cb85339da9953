"""Where a report's marks go, and which slices are in view."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from lossd.report.html.words import Json, badness, is_large, verdict

IN_VIEW = 25  # slices of one grouping
FOLDED = 500  # further ones, which a click shows
_MARGIN = 4  # percent of a plot's width, on each side


@dataclass(frozen=True)
class Axis:
    low: float
    high: float

    @classmethod
    def around(cls, values: Iterable[float | None]) -> "Axis":
        finite = [value for value in values if value is not None and abs(value) < 1e300] or [0.0]
        low, high = min(finite), max(finite)
        room = max(abs(low), abs(high))
        if high - low > max(room * 1e-9, 1e-300):
            return cls(low, high)
        room = room if room > 1e-300 else 1
        return cls(low - room, high + room)

    def place(self, value: float) -> float:
        """In percent of the width. What lies beyond the plot is at 0 or 100."""
        share = (value - self.low) / (self.high - self.low)
        return round(min(max(_MARGIN + share * (100 - 2 * _MARGIN), 0), 100), 1)

    def ticks(self) -> list[tuple[float, str]]:
        """Two to five round values, as places and labels."""
        least = (self.high - self.low) / 4.5
        power = 10.0 ** math.floor(math.log10(least))
        step = next(size * power for size in (1, 2, 5, 10) if size * power >= least)
        values = [i * step for i in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        return [(self.place(value), f"{value:,.10g}".replace("-", "−")) for value in values]


@dataclass(frozen=True)
class Grouping:
    """The slices of one `by`. Of many, the worst come first."""

    columns: tuple[str, ...]
    in_view: list[Json]
    folded: list[Json]
    left_out: int


@dataclass(frozen=True)
class Forest:
    """One loss over the slices: each is a dot with its interval, against a line at `reference`."""

    axis: Axis
    reference: float | None
    groupings: list[Grouping]


def estimate(entry: Json) -> Json:
    """What is plotted: the difference, or with no baseline the value."""
    return entry.get("difference", entry)


def forest(report: Json, loss: str) -> Forest:
    whole, *parts = report["slices"]
    groupings = [
        _grouping(columns, list(members), loss)
        for columns, members in groupby(parts, lambda part: tuple(part["by"]))
    ]
    in_view = [whole, *(part for grouping in groupings for part in grouping.in_view)]
    # A tiny slice's interval is wide enough to squash all the others, so it may run off the plot.
    large = [part for part in in_view if is_large(part, loss)]
    fitted = [estimate(part["losses"][loss]) for part in (large if len(large) > 1 else in_view)]
    reference = whole["losses"][loss]["value"] if report["baseline"] is None else 0.0
    ends = [end for it in fitted for end in it["interval"] or [it["value"]]]
    return Forest(Axis.around([reference, *ends]), reference, groupings)


def _grouping(columns: tuple[str, ...], parts: list[Json], loss: str) -> Grouping:
    def concern(part: Json) -> tuple[bool, bool, float]:
        entry = part["losses"][loss]
        return verdict(entry) == "worse", is_large(part, loss), badness(entry, estimate(entry)["value"])

    if len(parts) > IN_VIEW:
        parts.sort(key=concern, reverse=True)
    end = IN_VIEW + FOLDED
    return Grouping(columns, parts[:IN_VIEW], parts[IN_VIEW:end], len(parts[end:]))


def worst_rows(worst: Json | None) -> list[Json]:
    """Against a baseline, only those that did get worse."""
    return [row for row in (worst or {}).get("rows", ()) if float(row.get("difference", 1) or 0) > 0]


def calibration_points(bins: list[Json]) -> list[Json]:
    """The bins that hold rows, in a square of side 100. A dot's area grows with its bin's weight."""
    filled = [it for it in bins if it["probability"] is not None]
    most = max((it["count"] for it in filled), default=1)
    return [
        {
            **it,
            "x": round(100 * it["probability"], 2),
            "y": round(100 - 100 * it["frequency"], 2),
            "radius": round(0.7 + 1.8 * math.sqrt(it["count"] / most), 2),
        }
        for it in filled
    ]
