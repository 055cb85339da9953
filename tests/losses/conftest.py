import pytest
import torch
from losses.driver import Driver

from lossd_service.engine.planning.plan import make_plan
from lossd_service.engine.running import joined


@pytest.fixture(scope="module", params=["cpu", *["cuda"] * torch.cuda.is_available()])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def engine(device):
    with pytest.MonkeyPatch.context() as patch:
        if device == "cuda":
            patch.setattr(joined, "SMALL", 0)  # else small calls would stay on the host
        make_plan.cache_clear()  # a plan remembers whether it is joined
        driver = Driver(device)
        yield driver
        driver.close()
    make_plan.cache_clear()
