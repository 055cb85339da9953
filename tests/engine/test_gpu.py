"""What only a GPU can show: stored tensors on it, the Triton path, and its faults."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from losses.driver import Driver
from raw_clients import eventually

from lossd.errors import InvalidArgument, Unavailable
from lossd.tensors import BFLOAT16
from lossd_service.engine.kernels import triton as handwritten

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
RANDOM = np.random.default_rng(0)


@pytest.fixture
def served(tmp_path):
    gpu = Driver("cuda", tmp_path, small_blocks=False)
    yield gpu
    gpu.close()


def close(got, expected, tolerance):
    got, expected = np.asarray(got, np.float64), expected.cpu().numpy()
    assert np.abs(got - expected).max() <= tolerance * np.abs(expected).max()


def leaf(array):
    return torch.from_numpy(array.astype(np.float64)).cuda().requires_grad_()


def wide_call():
    logits, target = 3 * RANDOM.standard_normal((300, 50257), np.float32), RANDOM.integers(50257, size=300)
    target[::7] = -100
    z = leaf(logits)
    value = F.cross_entropy(z, torch.from_numpy(target).cuda())
    value.backward()
    return {"logits": logits, "target": target}, value.item(), z.grad


def test_wide_rows_run_in_triton_and_a_bad_label_never_gets_there(served):
    call, value, gradient = wide_call()
    for logits in (call["logits"], served.put(call["logits"])):
        result = served.settled("cross_entropy", **call | {"logits": logits})
        assert served.ran == {("triton", "cuda:0")}
        assert result.value == pytest.approx(value, rel=1e-6)
        close(result.gradients["logits"], gradient, 1e-6)
        with pytest.raises(InvalidArgument, match=r"target\[1\] is 50257"):
            served.gradient(
                "cross_entropy", **call | {"target": np.where(np.arange(300) == 1, 50257, call["target"])}
            )


def test_a_kernel_that_disagrees_never_serves(served, monkeypatch, caplog):
    monkeypatch.setattr(handwritten, "make", lambda variant: lambda arguments: arguments["sum"].fill_(1))
    call, value, _ = wide_call()
    assert served.settled("cross_entropy", **call).value == pytest.approx(value, rel=1e-6)
    assert served.ran == {("eager", "cuda:0")}
    assert "differs from the eager definition" in caplog.text


def logistic_call(served, rows=100_003):
    features, target = RANDOM.standard_normal((rows, 50), np.float32), RANDOM.integers(2, size=rows)
    coefficients = RANDOM.standard_normal(50)
    w, b = leaf(coefficients), leaf(np.array(0.5))
    value = F.binary_cross_entropy_with_logits(leaf(features).detach() @ w + b, leaf(target).detach())
    (value := value + 0.05 * w.square().sum()).backward()
    call = {"features": served.put(features), "target": served.put(target), "coefficients": coefficients}
    return call | {"intercept": np.array(0.5)}, value.item(), w.grad, b.grad


def test_a_linear_model_s_features_stay_until_deleted(served):
    call, value, slope, bias_slope = logistic_call(served)
    result = served.settled("logistic", **call, l2=0.1)
    assert ("compiled", "cuda:0") in served.ran
    assert result.value == pytest.approx(value, rel=1e-6)
    close(result.gradients["coefficients"], slope, 1e-5)
    close(result.gradients["intercept"], bias_slope, 1e-5)
    assert served.engine.gpu.copies.size == 100_003 * (50 * 4 + 8)
    served.store.clear()
    eventually(lambda: served.engine.gpu.copies.size == 0)


@pytest.mark.parametrize("block", [800 << 20, 1 << 20])
def test_the_output_layer_in_bfloat16(served, block):
    served.engine.gpu.output_bytes = block
    hidden = RANDOM.standard_normal((700, 256)).astype(BFLOAT16)
    layer, target = (
        (RANDOM.standard_normal((9000, 256)) / 4).astype(BFLOAT16),
        RANDOM.integers(9000, size=700),
    )
    x, w = leaf(hidden), leaf(layer)
    (value := F.cross_entropy(x @ w.T, torch.from_numpy(target).cuda())).backward()
    call = {"features": hidden, "coefficients": served.put(layer), "target": target}
    result = served.settled("cross_entropy", **call, wrt="features,coefficients")
    assert served.ran == {("triton", "cuda:0")}
    assert result.value == pytest.approx(value.item(), rel=1e-5)
    close(result.gradients["features"], x.grad, 2**-7)
    close(result.gradients["coefficients"], w.grad, 2**-7)


def test_out_of_memory_evicts_and_shrinks_and_then_falls_back_to_the_cpu():
    served = Driver("cuda", small_blocks=False)
    call, value, *_ = logistic_call(served, 2_000_000)
    try:
        for room, device in (250 << 20, "cuda:0"), (0, "cpu"):
            torch.cuda.empty_cache()
            allowed = (torch.cuda.memory_reserved() + room) / torch.cuda.mem_get_info()[1]
            torch.cuda.set_per_process_memory_fraction(allowed if room else 1e-9)
            assert served.gradient("logistic", **call, l2=0.1).value == pytest.approx(value, rel=1e-6)
            assert served.ran == {("eager", device)}
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        served.close()


def test_auto_keeps_slight_calls_on_the_host_and_sends_heavy_stored_ones_over():
    served = Driver("auto", small_blocks=False)
    served.gradient("mse", **{"prediction": np.ones(100_000), "target": np.zeros(100_000)})
    assert served.ran == {("eager", "cpu")}
    served.gradient("logistic", **logistic_call(served, 2_000_000)[0])
    assert served.ran == {("eager", "cuda:0")}
    served.close()


def test_a_broken_context_is_reported_so_that_the_worker_is_replaced():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert (
        "lost"
        in subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True).stdout
    )


if __name__ == "__main__":
    broken = Driver("cuda", small_blocks=False)
    torch.zeros(1, device="cuda")[torch.tensor([1], device="cuda")]  # a device-side assertion
    with pytest.raises(Unavailable):
        for _ in range(100):
            broken.gradient("mse", **{"prediction": np.ones(100_000), "target": np.zeros(100_000)})
    print("lost" if broken.lost else "", flush=True)
