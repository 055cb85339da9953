import pytest

from lossd.report.shelf import Shelf
from lossd.report.workspace import Workspace


@pytest.fixture(params=["in memory", "in many parts on disk"])
def work(request, tmp_path):
    with Workspace(1 << 30 if request.param == "in memory" else 1 << 19, directory=tmp_path) as workspace:
        if request.param != "in memory":
            workspace.shelf = Shelf(20_000, tmp_path)
        yield workspace
    assert not list(tmp_path.glob("lossd-report-*"))
