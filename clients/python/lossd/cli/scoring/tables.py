"""A model's blocks as the row tables that a report is made from."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from lossd.cli.scoring.blocks import Block
from lossd.cli.scoring.labels import as_coded, as_ids
from lossd.cli.scoring.mapping import Keys, Model
from lossd.cli.scoring.request import MEASURE_INPUTS
from lossd.cli.scoring.scorer import Scorer, in_the_file
from lossd.cli.terminal import CommandError
from lossd.errors import InvalidArgument
from lossd.report import columns, rows, targets
from lossd.report.predictions import prediction_columns
from lossd.report.workspace import Workspace
from lossd.result import Result

_CALIBRATION = "calibration_error"


class RowTables:
    """Collects one model's rows.

    `untyped` is for a CSV, `with_targets` for a check of the pairing, and `with_calibration` adds
    `calibration_error` if the model turns out to be a classifier.
    """

    def __init__(
        self,
        client: Any,
        work: Workspace,
        model: Model,
        keys: Keys,
        untyped: bool,
        with_targets: bool = False,
        with_calibration: bool = False,
    ) -> None:
        self._model, self._keys, self._untyped, self._with_targets = model, keys, untyped, with_targets
        self._scorers = [Scorer(client, model, loss) for loss in model.request.losses]
        self._measures = {it.loss.description["name"] for it in self._scorers if it.loss.is_measure}
        self._adds_calibration = with_calibration and _CALIBRATION not in {*self._measures, *model.taken}
        self._spool = work.spool()

    def score(self, block: Block) -> dict[str, Result]:
        return {it.loss.name: it.score(block) for it in self._scorers if not it.loss.is_measure}

    def table(self, block: Block, results: Mapping[str, Result]) -> pa.Table:
        losses = {name: (result.sums, result.counts) for name, result in results.items()}
        with in_the_file(self._model, block):
            predictions = self._predictions(block)
        try:
            checked = columns.check_rows(
                self.ids(block), losses, self.by(block), self._targets(block), predictions
            )
        except InvalidArgument as error:
            if not error.index:
                raise
            raise CommandError(f"{block.place(error.index[0] or 0)}: {error.at(()).message}") from None
        return columns.row_table([checked])

    def add(self, table: pa.Table) -> None:
        self._spool.add(table)

    def rows(self, name: str) -> rows.Rows:
        losses = [rows.Loss(it.loss.name, it.loss.definition, it.finish) for it in self._scorers]
        losses += [rows.Loss(_CALIBRATION)] * self._adds_calibration
        return rows.Rows(name, losses, [self._spool.source()], unique=True)

    def ids(self, block: Block) -> pa.Array | np.ndarray:
        """With no column of ids, a row's number stands for one."""
        column = self._keys.id
        return as_ids(column, block.cells[column], self._untyped) if column else block.rows

    def by(self, block: Block) -> dict[str, pa.Array]:
        return {column: as_coded(column, block.cells[column]) for column in self._keys.grouping}

    def _predictions(self, block: Block) -> dict[str, np.ndarray] | None:
        if not (self._measures or self._adds_calibration):
            return None
        inputs: dict[str, Any] = {name: block.inputs.get(name) for name in MEASURE_INPUTS}
        for scorer in self._scorers:
            if "ignore_index" in scorer.loss.options:
                inputs["ignore_index"] = scorer.loss.option("ignore_index")
        try:
            if inputs["probabilities"] is not None and inputs["logits"] is not None:
                raise InvalidArgument("auc and calibration_error take probabilities or logits, not both")
            return prediction_columns(self._measures or [_CALIBRATION], **inputs)
        except InvalidArgument:
            if self._measures:
                raise
        self._adds_calibration = False
        return None

    def _targets(self, block: Block) -> np.ndarray | None:
        takers = [it for it in self._scorers if "target" in self._model.taken[it.loss.name]]
        if not (self._with_targets and takers):
            return None
        loss, inputs = takers[0].loss, takers[0].inputs(block)
        target = inputs["target"]
        holds_labels = target.size < np.size(next(iter(inputs.values())))
        has_classes = "axis" in loss.defaults and not holds_labels
        counted = targets.counted_targets(
            target,
            inputs.get("sample_weight"),
            ignore_index=None if has_classes else loss.option("ignore_index"),
            lengths=inputs.get("target_lengths"),
            axis=(loss.option("axis") or -1) if has_classes else None,
        )
        return targets.fingerprints(target, counted)
