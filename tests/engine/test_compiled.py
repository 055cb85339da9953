"""Compiled kernels against eager ones, over the registry and on every device present."""

import math

import numpy as np
import pytest
import torch
from losses.calls import FORMS, Case, draw, per_term, weights
from losses.driver import Driver, full_call, same

from lossd.errors import InvalidArgument
from lossd_service.engine.kernels import cache, lowering
from lossd_service.engine.running import joined

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
# A build takes seconds, so each function is compiled in one of its forms.
COMPILED = list({case.form.function: case for case in FORMS[::-1] if case.loss.traits.compiled}.values())


def both(driver, call):
    """The call's outcome from the compiled kernel, and from the eager one that served before it."""
    (eager,) = driver.together([call])
    assert {path for path, _ in driver.ran} == {"eager"}
    driver.engine.kernels.wait()
    (compiled,) = driver.together([call])
    assert {path for path, _ in driver.ran} == {"compiled"}
    return compiled, eager


@pytest.fixture
def compiling(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "WORTH_COMPILING", -1)
    drivers = []

    def start(device="cpu", small=0):
        monkeypatch.setattr(joined, "SMALL", small)
        drivers.append(Driver(device, tmp_path, small_blocks=False))
        return drivers[-1]

    yield start
    for driver in drivers:
        driver.close()


def narrowed(fields):
    return {
        name: it.astype(np.float32) if getattr(it, "dtype", 0) == np.float64 else it
        for name, it in fields.items()
    }


@pytest.mark.compiled
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", COMPILED, ids=str)
def test_every_loss_compiles_and_agrees(case, device, compiling):
    """Losses take turns at the two types, and at narrow rows, which are turned, and wide ones."""
    turn = COMPILED.index(case)
    fields = draw(case, 1024, 5 if turn % 4 < 2 else 41) | {"sample_weight": weights(1024)}
    fields[case.form.first][1] = math.nan  # under weight 0
    fields, tolerance = (narrowed(fields), 2e-5) if turn % 2 else (fields, 1e-12)
    driver = compiling(device)
    if case.loss.traits.finish:
        driver.together([(case.name, False, fields)])
    same(*both(driver, full_call(case, fields)), tolerance)

    for name in per_term(case, fields):
        if fields[name].dtype.kind == "f":
            spoilt = fields[name].copy()
            spoilt[1023] = spoilt[1022] = math.nan
            (outcome,) = driver.together([full_call(case, fields | {name: spoilt})])
            assert isinstance(outcome, InvalidArgument)
            assert outcome.message.startswith(f"{name}[102")


def test_joined_calls_compile_once_and_the_cache_serves_the_next_engine(compiling):
    case = Case("cross_entropy", 0, {"label_smoothing": 0.1})
    driver = compiling(small=1 << 15)
    same(*both(driver, full_call(case, draw(case))))

    # Other sizes and another number, on a new engine.
    case, later = case._replace(options={"label_smoothing": 0.3}), compiling(small=1 << 15)
    fields = draw(case, 1, 77)
    result = later.full(case, fields)
    assert later.ran == {("compiled", "cpu")}
    expected = torch.nn.functional.cross_entropy(
        torch.from_numpy(fields["logits"]), torch.from_numpy(fields["target"]), label_smoothing=0.3
    )
    assert result.value == pytest.approx(expected.item(), rel=1e-13)


def test_without_a_compiler_eager_keeps_serving(compiling, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    driver = compiling()
    for _ in range(2):
        assert driver.loss("mae", prediction=[1, 2, 3], target=[3, 5, 1]).sum == 7
        driver.engine.kernels.wait()
    assert driver.ran == {("eager", "cpu")}
    assert "stays eager" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh"])
def test_written_out_functions_are_accurate(name, dtype):
    limits = torch.finfo(dtype)
    sizes = torch.linspace(
        math.log(limits.tiny) - 5, math.log(limits.max) - 1e-3, 50_000, dtype=torch.float64
    ).exp()
    edges = torch.tensor([0, 1, math.inf, math.nan])
    x = torch.cat([sizes, torch.linspace(0, 4, 50_000), torch.linspace(4, 800, 50_000), edges]).to(dtype)
    x = torch.cat([x, -x])
    got = lowering.WRITTEN_OUT[getattr(torch.ops.aten, name).default](x)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.numpy().astype(np.longdouble)).astype(got.numpy().dtype)
    np.testing.assert_allclose(got, expected, rtol=4 * limits.eps, atol=3 * limits.tiny)


@pytest.mark.parametrize("bounds", [(), (0.0, math.inf, -math.inf), (math.nan, 0.0), (1.0, 2.0, 3.0)])
def test_nan_to_num_is_torch_s(bounds):
    x = torch.tensor([0.5, math.nan, math.inf, -math.inf])
    got = lowering.SIMPLER[torch.ops.aten.nan_to_num.default](x, *bounds)
    np.testing.assert_array_equal(got, x.nan_to_num(*bounds))
