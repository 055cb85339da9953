import pytest
from losses.driver import Driver


@pytest.fixture(scope="module")
def engine():
    driver = Driver("cpu", small_blocks=False)
    yield driver
    driver.close()
