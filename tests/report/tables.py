"""Runs for the tests, made as the service and the command line make them."""

import numpy as np

from lossd.report.columns import check_rows, row_table
from lossd.report.predictions import MEASURES, prediction_columns
from lossd.report.rows import Loss, Rows, Source, square_root
from lossd.report.targets import fingerprints


def request(id, sums=None, counts=None, by=None, target=None, name="mae", **scores):
    losses = (
        {} if sums is None else {name: (np.asarray(sums), None if counts is None else np.asarray(counts))}
    )
    targets = None if target is None else fingerprints(np.asarray(target))
    predictions = prediction_columns(MEASURES, target, **scores) if scores else None
    return row_table([check_rows(id, losses, by, targets, predictions)])


def run(*tables, losses=("mae",), name="new", **options):
    losses = [Loss(loss, {"loss": loss}, square_root if loss == "rmse" else None) for loss in losses]
    return Rows(name, losses, [Source.of_table(table) for table in tables], **options)


def whole(report, loss="mae"):
    return report["slices"][0]["losses"][loss]
