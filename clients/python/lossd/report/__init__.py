"""From tables of per-example rows to a report: values, errors, slices and verdicts.

`columns` makes the tables, `summary` the report and `listing` the lists of rows. They need the `eval` extra.
What this module exports does not.
"""

from lossd.report.decision import Decision, gate
from lossd.report.result import Report

__all__ = ["Decision", "Report", "gate"]
