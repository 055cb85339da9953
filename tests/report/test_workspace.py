"""Memory, disk, deadlines and failures."""

import errno
import os
import time
import tracemalloc

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from report.tables import request, run, whole

from lossd.errors import DataLoss, DeadlineExceeded, ResourceExhausted
from lossd.report.rows import Loss, Rows, Source
from lossd.report.shelf import Shelf
from lossd.report.summary import summarize
from lossd.report.workspace import Workspace

TABLE = request(range(5000), np.ones(5000))


@pytest.mark.parametrize("kind", ["shuffled", "one id", "one score"])
def test_rows_beyond_the_memory_go_to_disk(kind):
    rows, memory, arrow = 800_000, 16 << 20, []

    def read(names):
        for start in range(50):
            ids = np.arange(start, rows, 50) * (kind != "one id")
            yield request(ids, ids % 3, target=ids % 2, logits=np.sin(ids) * (kind != "one score"))

    class Watched(Workspace):
        def check(self):
            arrow.append(pa.total_allocated_bytes())

    source = Source(rows, ["id", "sum_mae", "target", "logit", "label"], read)
    before = pa.total_allocated_bytes()
    with Watched(memory) as work:
        summarize(work, run(TABLE), run(TABLE))  # imports what it needs
        tracemalloc.start()
        report = summarize(work, *[Rows("r", [Loss("mae"), Loss("auc")], [source])] * 2)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert report["rows"] + report["replaced"] == rows
    assert peak + max(arrow) - before < 2 * memory  # the two peaks need not coincide; the rows are 53 MB


def test_the_shelf_reuses_its_memory_and_its_file(tmp_path):
    shelf = Shelf(TABLE.nbytes + 1000, tmp_path)
    for _ in range(5):
        kept = [shelf.keep(rows) for rows in (TABLE, TABLE[:10], TABLE[10:])]
        assert pa.concat_tables(piece() for piece in kept) == pa.concat_tables([TABLE, TABLE])
        del kept
    assert TABLE.nbytes < os.fstat(shelf._file.fileno()).st_size < 2 * TABLE.nbytes
    assert not list(tmp_path.iterdir())
    shelf.close()


def test_the_shelf_does_not_hold_on_to_the_table_that_a_piece_is_from():
    before = pa.total_allocated_bytes()
    kept = Shelf(1 << 20, None).keep(pa.table({"a": pa.repeat(1, 1_000_000)})[:10])
    assert pa.total_allocated_bytes() - before < 10_000
    assert len(kept()) == 10


def test_a_spool_is_a_source(work):
    spool = work.spool()
    spool.add(TABLE)
    spool.add(request(["a"], [5002], by={"g": [1]}))
    assert whole(summarize(work, Rows("r", [Loss("mae")], [spool.source()]), by=["g"]))["value"] == 2


def test_a_full_disk_is_a_refusal(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(os, "pwrite", full)
    with Workspace(1 << 16) as work, pytest.raises(ResourceExhausted, match="disk"):
        summarize(work, run(TABLE))


def test_a_deadline_or_an_interruption_ends_the_work():
    with Workspace(deadline=time.monotonic()) as work, pytest.raises(DeadlineExceeded):
        summarize(work, run(TABLE))

    def endless(names):
        work.interrupt()
        while True:
            yield TABLE

    with Workspace() as work, pytest.raises(DeadlineExceeded):
        summarize(work, Rows("r", [Loss("mae")], [Source(5000, TABLE.column_names, endless)]))


def test_a_failure_to_read_passes_through(work):
    def damaged(names=None):
        yield TABLE
        raise DataLoss("a damaged file")

    with pytest.raises(DataLoss):
        summarize(work, Rows("r", [Loss("mae")], [Source(9000, TABLE.column_names, damaged)]))
    with pytest.raises(DataLoss):
        list(work.query("SELECT sum(id) FROM rows", damaged()))


def test_the_query_engine_reaches_no_files_and_keeps_its_settings(work, tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    with work.engine() as engine:
        for sql in (f"FROM read_csv('{tmp_path}/a.csv')", "SET enable_external_access = true"):
            with pytest.raises(duckdb.Error, match=r"disabled|locked"):
                engine.execute(sql)
