"""Engines that compile. They share one cache, and so one builder."""

import pytest
from losses.driver import Driver

from lossd_service.engine.kernels import cache
from lossd_service.engine.planning import partition


@pytest.fixture(scope="session")
def kernel_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(scope="session")
def eager():
    driver = Driver("cpu")
    yield driver
    driver.close()


@pytest.fixture
def compiling(kernel_cache, monkeypatch):
    """Starts an engine that compiles for every call. Calls of up to `small` elements are joined."""
    monkeypatch.setattr(cache, "WORTH_COMPILING", -1)
    monkeypatch.setattr(cache, "URGENT_WAIT", -1)
    drivers = []

    def start(device="cpu", small=0, folder=kernel_cache):
        monkeypatch.setattr(partition, "SMALL", small)
        drivers.append(Driver(device, folder, small_blocks=False))
        return drivers[-1]

    yield start
    for driver in drivers:
        driver.close()
