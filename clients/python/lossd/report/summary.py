"""The report: one pass over the matched rows for the values, and one more for their errors."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lossd.errors import InvalidArgument
from lossd.report import inference, variance
from lossd.report.auc import Auc
from lossd.report.columns import BY, IDS, SCORES, numbers, selected
from lossd.report.entries import entries, series
from lossd.report.estimators import Calibration, Estimator, Mean
from lossd.report.labels import id_values
from lossd.report.matching import Latest, Matching
from lossd.report.result import Report
from lossd.report.rows import Loss, Rows, shared_losses
from lossd.report.slices import Part, Slices
from lossd.report.sorting import Groups, arranged, stable_sort
from lossd.report.workspace import Workspace

_LIKE_COUNTS = 1e-6  # relatively, since one side's weights may have come as float32


@np.errstate(all="ignore")
def summarize(
    work: Workspace,
    run: Rows,
    baseline: Rows | None = None,
    by: Sequence[str | Sequence[str]] = (),
    cluster: str | None = None,
    confidence: float = 0.95,
    same_targets: bool = True,
) -> Report:
    """Each entry of `by` is a column, or several to be crossed. `cluster` is a column."""
    inference.check_confidence(confidence)
    losses = shared_losses(run, baseline)
    matching = Matching(work, [run] if baseline is None else [run, baseline], same_targets)
    summary = _Summary(
        matching, losses, Slices(run, losses, [by] if isinstance(by, str) else by, cluster), cluster
    )
    summary.add_up()
    summary.rank()
    tallies = summary.tally_influences()
    found = {}
    for loss in losses:
        key = _key(loss)
        found[loss.name] = entries(key, summary.estimators[key], tallies, confidence)
        work.check()
    paired = baseline is not None
    slices = {"by": summary.names, "rows": summary.rows.tolist(), "losses": inference.records(found)}
    return Report(
        {
            "run": run.name,
            "baseline": None if baseline is None else baseline.name,
            "rows": matching.rows,
            "replaced": matching.replaced,
            "unmatched": dict(zip(("run", "baseline"), matching.unmatched, strict=True)) if paired else None,
            "counts_differ": summary.counts_differ if paired else None,
            "confidence": confidence,
            "cluster": cluster,
            "slices": inference.records(slices),
        }
    )


def _key(loss: Loss) -> tuple[str, str]:
    """A measure under two names is estimated once."""
    return (loss.measure, "") if loss.measure else ("mean", loss.name)


def _estimator(loss: Loss) -> Estimator:
    return Mean(loss) if loss.measure is None else Auc() if loss.measure == "auc" else Calibration()


class _Totals(NamedTuple):
    """What one part adds."""

    part: Part
    counts_differ: int
    groupings: list[tuple[np.ndarray, np.ndarray]]  # slices, and their rows and every estimator's totals


class _Summary:
    def __init__(self, matching: Matching, losses: list[Loss], slices: Slices, cluster: str | None) -> None:
        self.work, self.matching, self.slices, self.cluster = matching.work, matching, slices, cluster
        self.estimators = {_key(loss): [_estimator(loss) for _ in matching.runs] for loss in losses}
        self.all = [(side, one) for sides in self.estimators.values() for side, one in enumerate(sides)]
        self.columns = {name for _, estimator in self.all for name in estimator.columns}
        self.aucs = [(side, one) for side, one in self.all if isinstance(one, Auc)]
        self.parts: list[Part] = []
        self.counts_differ = 0

    def add_up(self) -> None:
        """Matches the rows, keeps them in parts, and settles every estimator's totals."""
        widths = np.cumsum([1, *(estimator.width for _, estimator in self.all)])
        totals = np.zeros((1, widths[-1]))
        of_run = self.slices.columns | ({BY + self.cluster} if self.cluster is not None else set())
        wanted = [self.columns | of_run, self.columns][: len(self.matching.runs)]
        for added in self.matching.map(wanted, self._add_part):
            added.part.index = len(self.parts)
            self.parts.append(added.part)
            self.counts_differ += added.counts_differ
            for slices, sums in added.groupings:
                if slices.max() >= len(totals):
                    totals = np.pad(totals, ((0, slices.max() + 1), (0, 0)))
                totals[slices] += sums
        order, self.names = self.slices.in_order()
        places = order.argsort().astype(np.int32)
        for part in self.parts:
            part.slices = [places[slices] for slices in part.slices]
        rows, *others = np.split(totals[order].T, widths[:-1])
        self.rows = rows[0].astype(np.int64)
        for (_, estimator), own in zip(self.all, others, strict=True):
            estimator.settle(own)

    def _add_part(self, sides: list[Latest]) -> _Totals:
        coded = self.slices.code(sides[0].table(self.slices.columns), len(sides[0].keys))
        order, _ = stable_sort(coded[min(1, len(coded) - 1)][0])  # the first `by` then needs no arranging
        codes = pa.table({str(at): arranged(codes, order) for at, (codes, _) in enumerate(coded)})
        if self.cluster is not None:
            codes = codes.append_column("cluster", self._clusters(sides[0], order))
        tables = [side.table(self.columns, order) for side in sides]
        keep, later = self.work.shelf.keep, {name for _, one in self.all for name in one.columns_of_influence}
        kept = [keep(selected(table, later)) for table in tables]
        scores = {side: keep(selected(tables[side], SCORES)) for side, _ in self.aucs}
        part = Part(0, kept, scores, keep(codes), [slices for _, slices in coded])
        for side, auc in self.aucs:
            auc.sample(tables[side], self.matching.part_rows)
        groupings = []
        for groups in part.groups(codes):
            sums = [total for side, one in self.all for total in one.totals(tables[side], groups)]
            groupings.append((groups.slices, np.stack([groups.sizes, *sums], 1)))
        return _Totals(part, self._unlike_counts(tables) if len(tables) == 2 else 0, groupings)

    def _clusters(self, run: Latest, order: np.ndarray | None) -> pa.ChunkedArray:
        name = f"{BY}{self.cluster}"
        column = run.table([name], order)[name] if name in run.rows.column_names else None
        if column is None or column.null_count:
            ids = run.table(IDS, order)
            one = id_values((ids if column is None else ids.filter(column.is_null()))[:1])[0]
            fault = f"id {one!r} has a null for {self.cluster!r}, but every row needs its cluster"
            raise InvalidArgument(fault, "cluster")
        return column.cast(pa.string())

    def _unlike_counts(self, tables: list[pa.Table]) -> int:
        differ = np.zeros(len(tables[0]), bool)
        for name in {estimator.weight_column for _, estimator in self.all}:
            ours, theirs = (numbers(table, name, 1.0) for table in tables)
            if ours is not None or theirs is not None:
                ours, theirs = (np.ones(1) if counts is None else counts for counts in (ours, theirs))
                differ |= np.abs(ours - theirs) > _LIKE_COUNTS * ours
        return int(np.count_nonzero(differ))

    def rank(self) -> None:
        """Gives `auc` its values. A sweep is serial, so the two models' run side by side."""
        jobs = [(auc, auc.sort(self.work, self.parts, side)) for side, auc in self.aucs if self.parts]
        list(self.work.map(lambda job: job[0].sweep(job[1], self.matching.part_rows), jobs))

    def tally_influences(self) -> dict[variance.Tally, np.ndarray]:
        needed = self.parts and any(estimator.has_error for _, estimator in self.all)
        tally = variance.by_row if self.cluster is None else variance.by_cluster
        found = tally(self.work, self.parts, self._influences, len(self.names)) if needed else {}
        return defaultdict(lambda: np.zeros(len(self.names)), found)

    def _influences(self, part: Part) -> Iterator[tuple[Groups, pa.Table, variance.Series]]:
        tables, codes = [side() for side in part.sides], part.codes()
        for side, auc in self.aucs:
            tables[side] = auc.with_ranks(tables[side], part)

        def of_grouping(grouping: int, groups: Groups) -> variance.Series:
            for key, sides in self.estimators.items():
                both = zip(sides, tables, strict=True)
                yield from series(key, [one.influence(rows, groups, grouping) for one, rows in both])

        for grouping, groups in enumerate(part.groups(codes)):
            yield groups, codes, of_grouping(grouping, groups)
