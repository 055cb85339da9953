"""The tables of docs/coming-from.md."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "coming-from.md"
TABLES = (
    "torch",
    "Keras",
    "scikit-learn",
    "Caffe",
    "scoringrules and statsmodels",
    "Policy losses",
    "Others",
)


def rows(library):
    """For each name in that library's table, the loss that it leads to."""
    section = PAGE.read_text("utf-8").partition(f"\n## {library}\n")[2].partition("\n## ")[0]
    found = re.findall(r"^\| (`.*?) \| `(\w+)`", section, re.M)
    assert found, library
    return {name: ours for theirs, ours in found for name in re.findall(r"`(\w+)`", theirs)}
