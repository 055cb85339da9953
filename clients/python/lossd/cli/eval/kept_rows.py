"""For what one pass cannot give: clusters, the measures, a check of the ids, and a run."""

from lossd.cli.eval.feeding import Feed
from lossd.cli.eval.slices import Slice, nothing_counts
from lossd.cli.scoring.blocks import Block
from lossd.cli.scoring.progress import stage
from lossd.cli.scoring.rows import Rows
from lossd.cli.scoring.scorer import Scorer
from lossd.cli.scoring.tables import RowTables
from lossd.cli.terminal import CommandError
from lossd.report.summary import summarize
from lossd.report.workspace import Workspace
from lossd.result import Result


class KeptRows:
    """Stands in for `Slices`."""

    penalty = None

    def __init__(self, work: Workspace, scorer: Scorer, rows: Rows, file: str, run: str | None) -> None:
        self._work, self._scorer, self._keys, self._file = work, scorer, rows.keys, file
        self._tables = RowTables(scorer.client, work, scorer.model, rows.keys, rows.untyped)
        self._feed = None if run is None else Feed(scorer.client, run, scorer.loss)

    def add(self, block: Block, result: Result | None) -> None:
        self._tables.add(self._tables.table(block, {self._scorer.loss.name: result} if result else {}))
        if self._feed:
            self._feed.add(
                id=self._tables.ids(block), by=self._tables.by(block), **self._scorer.inputs(block)
            )

    def slices(self, confidence: float) -> list[Slice]:
        name, rows = self._scorer.loss.name, self._tables.rows(self._file)
        with stage("adding up"):
            report = summarize(self._work, rows, None, self._keys.by, self._keys.cluster, confidence)
        slices = [{"by": it["by"], "rows": it["rows"], **it["losses"][name]} for it in report["slices"]]
        if not slices[0]["count"]:
            raise nothing_counts()
        if slices[0]["value"] is None and not self._feed:  # a run may have other rows
            raise CommandError(f"{name} has no value, as when auc sees only one class")
        if self._feed:
            with stage("sending the rows"):
                self._feed.send()
        return slices

    def close(self) -> None:
        if self._feed:
            self._feed.close()
