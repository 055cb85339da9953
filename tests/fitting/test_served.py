"""A long fit logs its progress, lets small calls by, and stops when it is no longer wanted."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from raw_clients import eventually
from servers import Server

import lossd

PLUGIN = """
import time
from lossd_service.engine.fitting import newton
from lossd_service.losses import Real, Traits, loss

newton._LOG_EVERY = 0


@loss(Traits(compiled=False), prediction=Real, target=Real)
def slow(prediction, target):
    time.sleep(0.1)
    return (prediction - target).abs() ** 200  # Newton's steps on it are very short
"""
CALL = {
    "features": np.linspace(0, 1, 40_000)[:, None],
    "target": np.full(40_000, 3.0),
    "max_iterations": 10_000,
}


@pytest.fixture(scope="module")
def slow_server(tmp_path_factory):

    folder = tmp_path_factory.mktemp("slow")
    (folder / "slow_loss.py").write_text(PLUGIN)
    (info := folder / "slow-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: slow\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[lossd.losses]\nslow = slow_loss\n")
    path = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    with Server(folder, env={"PYTHONPATH": path}) as server:
        yield server


def steps(server):
    return server.log().count("fitting slow")


def falls_silent(server):
    before = -1
    for _ in range(20):
        if before == (before := steps(server)):
            return True
        time.sleep(1)
    return False


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_a_fit_stops_when_its_caller_leaves(slow_server, transport):
    url, before = getattr(slow_server, transport), steps(slow_server)
    with ThreadPoolExecutor(1) as thread, lossd.Client(url) as other:
        with lossd.Client(url) as client:
            fitting = thread.submit(client.fit, "slow", **CALL)
            eventually(lambda: steps(slow_server) > before + 1)
            assert other.loss("mae", prediction=[1], target=[3]).value == 2
            assert not fitting.done()
        assert "closed" in str(fitting.exception())
    assert falls_silent(slow_server)


def test_a_fit_obeys_its_deadline(slow_server):
    with lossd.Client(slow_server.grpc, timeout=1) as client, pytest.raises(lossd.DeadlineExceeded):
        client.fit("slow", **CALL)
    assert falls_silent(slow_server)
