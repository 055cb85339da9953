"""Questions to runs, which `lossd.report` answers from a snapshot of their files."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lossd.report import listing, summary
from lossd.report.rows import Loss, Rows
from lossd.report.workspace import Workspace
from lossd_service.engine.planning import fields
from lossd_service.runs.definition import RunLoss
from lossd_service.runs.disk.directory import Run


@dataclass(frozen=True)
class Query:
    run: str
    baseline: str | None = None
    same_targets: bool = True


@dataclass(frozen=True)
class ReportQuery(Query):
    by: Sequence[tuple[str, ...]] = ()
    cluster: str | None = None
    confidence: float = 0.95

    def answer(self, work: Workspace, run: Rows, baseline: Rows | None) -> dict[str, Any]:
        arguments = self.by, self.cluster, self.confidence, self.same_targets
        return summary.summarize(work, run, baseline, *arguments).to_dict()


@dataclass(frozen=True)
class WorstQuery(Query):
    count: int = 20
    loss: str | None = None

    def answer(self, work: Workspace, run: Rows, baseline: Rows | None) -> dict[str, Any]:
        return listing.worst(work, run, baseline, self.count, self.loss, self.same_targets)


@dataclass(frozen=True)
class Export(Query):
    def pieces(self, work: Workspace, run: Rows) -> Generator[bytes, None, None]:
        yield from listing.export(work, run, self.same_targets)


def snapshot(run: Run) -> Rows:
    losses = [Loss(loss.name, loss.meaning, _last_step(loss)) for loss in run.definition.losses]
    return Rows(run.name, losses, run.folder.snapshot())


def _last_step(loss: RunLoss) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]] | None:
    if loss.is_measure or (finish := fields.find_loss(loss.loss).traits.finish) is None:
        return None
    return np.vectorize(lambda mean: finish(float(mean))[:2], otypes=[float, float])
