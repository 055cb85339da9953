"""Adds up the results of a data set's pieces, and finishes them as one call on all of it would."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lossd.client.calls import Calls
from lossd.client.geometry import with_defaults
from lossd.errors import InvalidArgument
from lossd.result import Result

FINISHED_AT_ONCE = 1 << 14


class Reduction:
    """`options` are those that the pieces were sent with, so their penalty is scaled already."""

    def __init__(self, client: Calls, description: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        self._client, self._description = client, description
        self._options = with_defaults(description, options)
        self._sums, self._counts = [0.0, 0.0], [0.0, 0.0]
        self.penalty: float | None = None
        # For each piece's call: a last step, such as a log, may be undefined on a piece alone.
        self.unfinished = {"finish": False} if description["finish"] else {}

    @property
    def sum(self) -> float:
        return sum(self._sums)

    @property
    def count(self) -> float:
        return sum(self._counts)

    def add(self, result: Result) -> None:
        _add_compensated(self._sums, result.sum)
        _add_compensated(self._counts, result.count)
        if self.penalty is None:
            self.penalty = result.penalty
        elif not math.isclose(result.penalty or 0.0, self.penalty, rel_tol=1e-5):
            message = "coefficients differ from the earlier batches', so there is no one penalty to add"
            raise InvalidArgument(message, "coefficients")

    def result(self) -> Result:
        if not self.count:
            raise InvalidArgument("no term counted: all were empty, ignored or of weight 0")
        if math.isnan(self.sum):
            raise InvalidArgument("the terms hold both Infinity and -Infinity, so their sum is not defined")
        value = self.values(np.array([self.sum]), np.array([self.count])).item() + (self.penalty or 0.0)
        return Result(value, self.sum, self.count, penalty=self.penalty)

    def values(self, sums: np.ndarray, counts: np.ndarray, uncounted: float = math.nan) -> np.ndarray:
        """The value of each sum and count, without the penalty."""
        values, counted = np.full(sums.shape, uncounted), (counts != 0) & ~np.isnan(sums)
        sums, counts, scale = sums[counted], counts[counted], float(self._options["scale"])
        if str(self._options.get("finish", False)).lower() not in ("false", "0"):
            for start in range(0, len(sums), FINISHED_AT_ONCE):  # only the service has the last step
                part = slice(start, start + FINISHED_AT_ONCE)
                totals = {"sum": sums[part], "count": counts[part], "reduction": self._options["reduction"]}
                sums[part] = self._client.loss(self._description["name"], **totals, scale=scale).values
            values[counted] = sums
        else:
            reduced = sums / counts if self._options["reduction"] == "mean" else sums
            values[counted] = scale * reduced if scale else 0.0
        return values


def _add_compensated(total: list[float], number: float) -> None:
    """Carries the rounding errors along, so that the number of pieces does not show in a sum."""
    high = total[0] + number
    if math.isfinite(high):
        taken = high - total[0]
        total[1] += (total[0] - (high - taken)) + (number - taken)
    total[0] = high
