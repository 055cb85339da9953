"""The row of totals that ends many spreadsheets."""

from collections.abc import Mapping

import numpy as np

_ROUNDING = 2e-3


class Totals:
    """Adds up a file's columns. A label such as Total may be honest data, so the numbers must agree too."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, tuple[int, ...]], np.ndarray] = {}

    def agree(self, values: Mapping[str, np.ndarray], above: int) -> bool:
        """Adds a batch, and tells whether its last row holds the sums or means of the rows `above` it."""
        agreements: list[bool] = []
        for column, array in values.items():
            key, last = (column, array.shape[1:]), array[-1]
            with np.errstate(all="ignore"):
                sums = self._sums.get(key, 0.0) + np.nansum(array[:-1], axis=0)
                self._sums[key] = sums + np.nan_to_num(last)
                agree = np.isclose(last, sums, _ROUNDING, 0) | np.isclose(last * above, sums, _ROUNDING, 0)
            agreements += np.extract(~np.isnan(last), agree).tolist()
        return above > 1 and bool(agreements) and all(agreements)
