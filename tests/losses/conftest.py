import pytest
import torch
from losses.driver import Driver

from lossd_service.engine.planning import partition


@pytest.fixture(scope="module", params=["cpu", *["cuda"] * torch.cuda.is_available()])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def engine(device):
    with pytest.MonkeyPatch.context() as patch:
        if device == "cuda":
            patch.setattr(partition, "SMALL", 0)  # else small calls would stay on the host
        driver = Driver(device)
        yield driver
        driver.close()
