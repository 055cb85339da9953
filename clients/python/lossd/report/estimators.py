"""How each kind of loss gets its value and its rows' influences, for one model.

An estimator sees the rows twice: `totals` adds them up by slice, `settle` takes the totals of all the parts,
and `influence` then says how far each row moves its slice's value.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lossd.report import inference
from lossd.report.columns import COUNT, PREDICTIONS, SUM, numbers
from lossd.report.rows import Loss
from lossd.report.sorting import Groups

BINS = 15


class Influence(NamedTuple):
    """Of arranged rows. A cluster counts if one of its rows is marked, and None marks them all."""

    values: np.ndarray
    counted: np.ndarray | None
    classes: tuple[np.ndarray, ...] = ()


class Estimator(ABC):
    higher_is_better = False
    has_error = True
    has_classes = False  # whether a verdict needs enough clusters of each
    width: int  # of the totals
    columns: tuple[str, ...] = PREDICTIONS
    columns_of_influence: tuple[str, ...] = ()
    weight_column = "weight"

    value: np.ndarray
    count: np.ndarray
    noise: np.ndarray  # how far rounding may have moved the value

    @abstractmethod
    def totals(self, rows: pa.Table, groups: Groups) -> list[np.ndarray]: ...

    @abstractmethod
    def settle(self, totals: np.ndarray) -> None: ...

    def influence(self, rows: pa.Table, groups: Groups, grouping: int) -> Influence | None:
        """None for a measure that has no standard error."""
        return None

    def fields(self) -> dict[str, list[Any]]:
        """What each slice's entry has beside its value and its error."""
        return {"sum": [None] * len(self.count), "count": self.count.tolist()}

    def weights(self, rows: pa.Table, groups: Groups) -> np.ndarray | None:
        weights = numbers(rows, self.weight_column, 1.0)
        return None if weights is None else groups.arrange(weights)


class Mean(Estimator):
    """A sum of terms over their count, with the loss's last step."""

    width = 2

    def __init__(self, loss: Loss) -> None:
        self.columns = self._sum_column, self.weight_column = SUM + loss.name, COUNT + loss.name
        self.columns_of_influence = self.columns
        self._finish = loss.finish

    def totals(self, rows: pa.Table, groups: Groups) -> list[np.ndarray]:
        counts = self.weights(rows, groups)
        sums = groups.arrange(rows[self._sum_column].to_numpy())
        return [groups.sum(sums), groups.sizes if counts is None else groups.sum(counts)]

    def settle(self, totals: np.ndarray) -> None:
        self._sum, self.count = totals
        self._mean = np.where(self.count > 0, self._sum / self.count, np.nan)
        self.value, slopes = inference.finished(self._mean, self._finish)
        self._scale = slopes / self.count
        self.noise = inference.ROUNDING * np.abs(self._mean * slopes)

    def influence(self, rows: pa.Table, groups: Groups, grouping: int) -> Influence:
        counts = self.weights(rows, groups)
        expected = groups.spread(self._mean) if counts is None else groups.spread(self._mean) * counts
        values = groups.arrange(rows[self._sum_column].to_numpy()) - expected
        values *= groups.spread(self._scale)
        return Influence(values, None if counts is None else counts > 0)

    def fields(self) -> dict[str, list[Any]]:
        return {**super().fields(), "sum": inference.nullable(self._sum)}


class Calibration(Estimator):
    """Σ share·|mean probability − frequency| over equal bins, each of which includes its lower edge."""

    has_error = False
    width = 3 * BINS

    def totals(self, rows: pa.Table, groups: Groups) -> list[np.ndarray]:
        probabilities, logits = numbers(rows, "probability", np.nan), numbers(rows, "logit", np.nan)
        if logits is not None:
            sigmoid = 1 / (1 + np.exp(-logits))
            probabilities = sigmoid if probabilities is None else np.fmax(probabilities, sigmoid)
        assert probabilities is not None
        probabilities, labels = groups.arrange(probabilities), groups.arrange(rows["label"].to_numpy())
        weights = self.weights(rows, groups)
        slices = len(groups.slices)
        cells = np.minimum((probabilities * BINS).astype(np.intp), BINS - 1) * slices
        cells += np.arange(slices).repeat(groups.sizes)
        amounts = [probabilities, labels] if weights is None else [probabilities * weights, labels * weights]
        sums = [np.bincount(cells, amount, BINS * slices) for amount in (weights, *amounts)]
        return list(np.reshape(sums, (self.width, slices)))

    def settle(self, totals: np.ndarray) -> None:
        self._bins = counts, predicted, happened = totals.reshape(3, BINS, -1)
        self.count = counts.sum(0)
        self.value = np.abs(predicted - happened).sum(0) / self.count
        self.noise = np.zeros_like(self.value)

    def fields(self) -> dict[str, list[Any]]:
        counts, predicted, happened = (totals.T for totals in self._bins)
        edges = (np.arange(BINS + 1) / BINS).tolist()
        bins = [
            inference.records(
                {
                    "lower": edges[:-1],
                    "upper": edges[1:],
                    "count": count.tolist(),
                    "probability": inference.nullable(probability),
                    "frequency": inference.nullable(frequency),
                }
            )
            for count, probability, frequency in zip(
                counts, predicted / counts, happened / counts, strict=True
            )
        ]
        return {**super().fields(), "bins": bins}
