"""Adds up the results of a data set's pieces, and finishes them as one call on all of it would."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lossd.errors import InvalidArgument
from lossd.result import Result


class _Sum:
    """A sum that carries its rounding errors along, so that the number of batches does not show in it."""

    def __init__(self) -> None:
        self._high = self._low = 0.0

    def add(self, number: float) -> None:
        total = self._high + number
        if math.isfinite(total):
            taken = total - self._high
            self._low += (self._high - (total - taken)) + (number - taken)
        self._high = total

    def __float__(self) -> float:
        return self._high + self._low


class Tally:
    def __init__(self, is_root: bool, options: Mapping[str, Any]) -> None:
        self._is_root = is_root
        self._options = options
        self._sum, self._count = _Sum(), _Sum()
        self._penalty: float | None = None
        self._terms: list[np.ndarray] = []
        self._keeps_rows = True

    def add(self, result: Result, is_whole_rows: bool) -> None:
        self._sum.add(result.sum)
        self._count.add(result.count)
        if self._penalty is None:
            self._penalty = result.penalty
        elif not math.isclose(result.penalty or 0.0, self._penalty, rel_tol=1e-5):
            message = "coefficients differ from the earlier batches', so there is no one penalty to add"
            raise InvalidArgument(message, "coefficients")
        if result.terms is not None and result.terms.size:
            self._terms.append(np.atleast_1d(result.terms))
            self._keeps_rows &= is_whole_rows and self._terms[-1].shape[1:] == self._terms[0].shape[1:]

    def result(self, batches: int) -> Result:
        total, count = float(self._sum), float(self._count)
        if not batches:
            raise InvalidArgument(
                "there were no batches, so no term counted; was the iterator already used up?"
            )
        if not count:
            raise InvalidArgument("no term counted: every batch was empty, ignored or of weight 0")
        if math.isnan(total):
            raise InvalidArgument("the terms hold both Infinity and -Infinity, so their sum is not defined")
        value = total / count if self._options["reduction"] == "mean" else total
        if self._is_root:
            value = math.sqrt(value)
        scale = float(self._options["scale"])
        value = (scale * value if scale else 0.0) + (self._penalty or 0.0)
        terms = np.concatenate(self._terms, axis=0 if self._keeps_rows else None) if self._terms else None
        return Result(value, total, count, terms=terms, penalty=self._penalty)
