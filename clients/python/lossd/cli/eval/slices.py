"""The loss of the whole file and of each slice, gathered in one pass."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lossd.cli.scoring.blocks import Block
from lossd.cli.scoring.labels import as_labels
from lossd.cli.scoring.scorer import Scorer
from lossd.cli.terminal import CommandError
from lossd.client.reduction import Reduction
from lossd.report.running import RunningMeans
from lossd.report.text import natural_order
from lossd.result import Result

Slice = dict[str, Any]  # by, rows, value, sum, count, standard_error and interval
Key = tuple[str | None, ...]  # a slice's value in each column


def nothing_counts() -> CommandError:
    return CommandError("no row counts: each has weight 0 or an ignored label")


class Slices:
    def __init__(self, scorer: Scorer, by: Sequence[tuple[str, ...]]) -> None:
        self._scorer = scorer
        self._reduction = Reduction(scorer.client, scorer.loss.description, scorer.loss.options)
        self._groupings = [_Grouping(columns) for columns in by or [()]]

    @property
    def penalty(self) -> float | None:
        return self._reduction.penalty

    def add(self, block: Block, result: Result) -> None:
        self._reduction.add(result)
        for grouping in self._groupings:
            codes = grouping.codes(block)
            if codes is not None and self._scorer.loss.rows_interact:
                grouping.means.add(*self._each_alone(block, codes), codes)
            else:
                grouping.means.add(result.sums, result.counts, codes)

    def slices(self, confidence: float) -> list[Slice]:
        """The whole file comes first."""
        if not self._reduction.count:
            raise nothing_counts()
        total = self._reduction.result()
        (whole,) = self._entries(self._groupings[0].means.whole(), confidence)
        slices = [{"by": {}, **whole, "value": total.value, "sum": total.sum, "count": total.count}]
        for grouping in self._groupings:
            found = zip(grouping.keys, self._entries(grouping.means, confidence), strict=False)
            for key, entry in sorted(found, key=lambda pair: [*map(natural_order, pair[0])]):
                if entry["rows"]:
                    slices.append({"by": dict(zip(grouping.columns, key, strict=True)), **entry})
        return slices

    def _entries(self, means: RunningMeans, confidence: float) -> Iterator[Slice]:
        """Only a mean over independent rows has a standard error."""
        loss, entries = self._scorer.loss, means.entries(confidence, self._scorer.finish)
        sums, counts = (np.array([it[key] for it in entries], np.float64) for key in ("sum", "count"))
        values = self._reduction.values(sums, counts) + (self.penalty or 0.0)
        has_error = loss.option("reduction") == "mean" and not loss.rows_interact
        scale = abs(loss.option("scale"))
        for entry, value in zip(entries, values.tolist(), strict=True):
            error, interval = None, None
            if has_error and entry["interval"]:
                error, reach = (
                    scale * entry["standard_error"],
                    scale * (entry["interval"][1] - entry["value"]),
                )
                interval = [value - reach, value + reach]
            yield entry | {
                "value": None if np.isnan(value) else value,
                "standard_error": error,
                "interval": interval,
            }

    def _each_alone(self, block: Block, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where rows interact, a slice's loss is that of a call on its rows alone."""
        sums, counts = np.zeros((2, len(block)))
        for rows in np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1]):
            if len(rows):
                result = self._scorer.score(block.take(rows))
                sums[rows], counts[rows] = result.sums, result.counts
        return sums, counts


class _Grouping:
    """One `--by`. It numbers the slices as they appear."""

    def __init__(self, columns: tuple[str, ...]) -> None:
        self.columns = columns
        self.keys: dict[Key, int] = {}
        self.means = RunningMeans()

    def codes(self, block: Block) -> np.ndarray | None:
        if not self.columns:
            return None
        labels, indices = as_labels(self.columns[0], block.cells[self.columns[0]])
        keys: list[Key] = [(label,) for label in labels]
        for column in self.columns[1:]:
            labels, inner = as_labels(column, block.cells[column])
            pairs = pa.array(indices.astype(np.int64) * len(labels) + inner).dictionary_encode()
            keys = [
                (*keys[it // len(labels)], labels[it % len(labels)]) for it in pairs.dictionary.to_pylist()
            ]
            indices = np.from_dlpack(pairs.indices)
        return np.array([self.keys.setdefault(key, len(self.keys)) for key in keys], np.intp).take(indices)
