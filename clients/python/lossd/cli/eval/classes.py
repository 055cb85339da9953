"""Text labels, and the order that `classes=` gives them."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence

import numpy as np

from lossd.cli.eval.cells import as_labels, tidy_label
from lossd.cli.eval.readers.table import Cells, fold
from lossd.cli.eval.request import listed
from lossd.cli.terminal import CommandError


class Classes:
    """Turns labels into their places in the list. Any other cell becomes NaN."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = [tidy_label(name) or "" for name in names]
        if len(names) < 2 or "" in self.names or len(set(self.names)) < len(names):
            raise CommandError("classes needs two or more different labels, such as classes=cat,dog")
        self._exact = {name: index for index, name in enumerate(self.names)}
        alike = Counter(map(_loose, self.names))
        self._loose = {_loose(name): index for name, index in self._exact.items() if alike[_loose(name)] == 1}

    def read(self, column: str, cells: Cells) -> np.ndarray:
        labels, indices = as_labels(column, cells)
        places = [self._exact.get(it, self._loose.get(_loose(it), np.nan)) if it else np.nan for it in labels]
        return np.asarray(np.array(places, np.float64)[indices])

    def check_width(self, name: str, width: int) -> None:
        if len(self.names) != max(width, 2):
            has = "1 column, which tells 2 classes apart" if width == 1 else f"{width} columns"
            raise CommandError(
                f"classes has {len(self.names)} labels ({listed(self.names)}), but {name} has {has}"
            )

    def check_order(self, name: str, columns: Sequence[str], by_pattern: bool) -> list[str]:
        """Columns named after the classes in another order are an error, unless the user listed them."""
        named = _by_column_names(self.names, columns) if len(columns) > 1 else None
        if not named or named == self.names:
            return []
        clash = f"check the order: {name} is {listed(columns)}, but classes is {listed(self.names)}"
        if by_pattern:
            raise CommandError(f"{clash}; write classes={shlex.quote(','.join(named))}, or list the columns")
        return [clash]


def _by_column_names(labels: Sequence[str], columns: Sequence[str]) -> list[str] | None:
    """The label that each column is named after, if they are named like p_cat and p_dog."""
    if len(columns) > 100:
        return None
    order = []
    for column in columns:
        named = [
            it for it in labels if re.search(rf"(?<![^\W_]){re.escape(fold(it))}(?![^\W_])", fold(column))
        ]
        if not named:
            return None
        order.append(max(named, key=len))
    return order if len(set(order)) == len(order) else None


def ask_for_classes(column: str, cells: Cells, outputs: Sequence[str], width: int) -> CommandError:
    """The order can't be guessed, so show the argument to add."""
    labels = [label for label in as_labels(column, cells)[0] if label]
    if width == 1:
        labels.sort(key=lambda label: fold(label) in ("yes", "y", "pos", "positive", "spam", "fraud"))
        order = "with the negative class first and the positive one second"
    else:
        labels = _by_column_names(labels[:100], outputs) or labels
        order = f"with all {width} classes in the order of {listed(outputs)}"
    shown = [f'"{label}"' if "," in label else label[:60] for label in labels[:20]] + ["..."] * (
        len(labels) > 20
    )
    return CommandError(
        f"the column {column} holds text labels; add classes={shlex.quote(','.join(shown))} {order}"
    )


def _loose(label: str) -> str | float:
    """`Cat` is `cat`, and `2.0` is `2`."""
    return float(label) if re.fullmatch(r"[-+]?\d{1,15}(\.\d*)?", label) else fold(label)
