"""The GPU's way through the engine, with host memory standing in for the GPU's, so that it runs anywhere.

It covers staging, tiles, resident tensors, Triton and faults. test_gpu.py has CUDA itself.
"""

import contextlib
import math
import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from losses.calls import FORMS, draw, weights
from losses.driver import Driver, close, same
from raw_clients import eventually

from lossd.errors import Unavailable
from lossd.tensors import BFLOAT16
from lossd_service.engine.devices import cuda
from lossd_service.engine.devices.arrays import torch_dtype
from lossd_service.engine.devices.cpu import Cpu
from lossd_service.engine.kernels.gpu import naming_lack_of_memory
from lossd_service.engine.kernels.variant import Variant
from lossd_service.engine.placement import open_gpu
from lossd_service.engine.planning import partition

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py runs the real thing")
RANDOM = np.random.default_rng(0)


@pytest.fixture(scope="module")
def host():
    driver = Driver("cpu")
    yield driver
    driver.close()


@pytest.fixture
def stand_in(host, monkeypatch):
    for name in ("set_device", "set_stream", "Stream", "current_stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="", total_memory=1 << 30)
    )
    monkeypatch.setattr(cuda, "_pinned", lambda shape, dtype: torch.empty(shape, dtype=torch_dtype(dtype)))
    monkeypatch.setattr(
        cuda.Cuda, "device", property(lambda _: torch.device("cpu"), lambda *_: None), raising=False
    )
    monkeypatch.setattr(partition, "SMALL", 0)


@pytest.fixture
def gpu(stand_in):
    driver = Driver("cuda")
    driver.engine.gpu.tile_terms = 64
    yield driver
    driver.close()


@pytest.fixture
def with_triton(gpu, monkeypatch, tmp_path):
    """Variants are told that they are on a GPU, so that Triton's interpreter gets them."""
    on_host = Variant.of

    def as_if(formula, arguments):
        return on_host(formula, arguments)._replace(
            device="cpu:0", width=arguments[formula.form.first].shape[-1]
        )

    monkeypatch.setattr(Variant, "of", as_if)
    monkeypatch.setattr(gpu.engine.kernels, "_directory", tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def settled(loss, **fields):
        result = gpu.settled(loss, **fields)
        assert gpu.ran == {("triton", "cuda:0")}
        return result

    return settled


@pytest.mark.parametrize("case", FORMS, ids=str)
def test_sent_and_stored_tensors_give_the_hosts_numbers(case, gpu, host):
    fields = draw(case, 200) | {"sample_weight": weights(200)}
    gpu.engine.gpu.block_elements = 150
    stored = {name: gpu.put(it) if isinstance(it, np.ndarray) else it for name, it in fields.items()}
    for given in (fields, stored):
        same(gpu.full(case, given), host.full(case, fields))
        assert gpu.ran == {("eager", "cuda:0")}


@pytest.mark.parametrize("case", [case for case in FORMS if case.form in case.loss.linear_forms()], ids=str)
def test_linear_models_give_the_hosts_numbers(case, gpu, host):
    fields = draw(case, 200) | {"sample_weight": weights(200), "l1": 0.1, "l2": 0.2}
    outputs = fields.pop(case.form.first).shape[1:]
    fields |= {"coefficients": RANDOM.random((*outputs, 7)), "intercept": RANDOM.random(outputs)}
    fields["features"] = RANDOM.random((200, 7))
    fields["features"][1] = math.nan  # under weight 0
    if case.form.outputs:
        # Where a shift changes nothing, the intercept's gradient is rounding alone.
        fields["wrt"] = ["features", "coefficients", *["intercept"] * case.loss.traits.intercept]
    gpu.engine.gpu.feature_bytes = 4000
    for features in (fields["features"], gpu.put(fields["features"])):
        same(gpu.full(case, fields | {"features": features}), host.full(case, fields))
        assert gpu.ran == {("eager", "cuda:0")}


@pytest.mark.triton
def test_the_output_layer_in_bfloat16(gpu, with_triton, monkeypatch):
    def mm(left, right, out=None, out_dtype=None):  # only CUDA has `out_dtype`
        product = left.float() @ right.float()
        return product.to(left.dtype) if out is None else out.copy_(product)

    monkeypatch.setattr(torch, "mm", mm)
    hidden, layer = (
        RANDOM.standard_normal((rows, 520)).astype(BFLOAT16) / BFLOAT16.type(3) for rows in (12, 2100)
    )
    x, w = (torch.from_numpy(it.astype(float)).requires_grad_() for it in (hidden, layer))
    target = RANDOM.integers(2100, size=12)
    (value := F.cross_entropy(x @ w.T, torch.from_numpy(target))).backward()
    gpu.engine.gpu.output_bytes, gpu.engine.gpu.resident_elements = 70_000, 1 << 20
    monkeypatch.setattr("lossd_service.engine.large.block.LARGE", 1)
    call = {
        "features": hidden,
        "coefficients": gpu.put(layer),
        "target": target,
        "wrt": "features,coefficients",
    }
    result = with_triton("cross_entropy", **call)
    assert result.value == pytest.approx(value.item(), rel=1e-5)
    close(result.gradients["features"], x.grad, 2**-6)
    close(result.gradients["coefficients"], w.grad, 2**-6)


def test_stored_tensors_give_way_in_order_of_use_and_go_with_their_files(gpu):
    copies, refs = gpu.engine.gpu.copies, [gpu.put(np.full(100, float(n))) for n in range(3)]
    copies.budget = 1600
    for n in (0, 1, 0, 2):
        assert gpu.loss("l1_penalty", coefficients=refs[n]).value == 100 * n
    assert [copies.peek(gpu.store[ref], np.dtype(float)) is not None for ref in refs] == [True, False, True]
    gpu.store.clear()
    eventually(lambda: copies.size == 0)  # a pool thread lets go of the call just after its reply


@pytest.mark.parametrize(
    ("faults", "device"),
    [([torch.OutOfMemoryError], "cuda:0"), ([torch.OutOfMemoryError] * 2, "cpu"), ([RuntimeError], "cpu")],
)
def test_a_call_outlives_a_fault_of_the_gpu(faults, device, gpu, monkeypatch):
    send, pending = cuda._Transfer.send, list(faults)

    def failing(*arguments):
        if pending:
            raise pending.pop()
        return send(*arguments)

    monkeypatch.setattr(cuda._Transfer, "send", failing)
    assert gpu.loss("mae", prediction=[1, 2, 3], target=[3, 5, 1]).sum == 7
    assert (gpu.ran, gpu.lost) == ({("eager", device)}, False)


def test_a_broken_context_ends_the_worker(gpu, monkeypatch):
    monkeypatch.setattr(cuda._Transfer, "send", mock.Mock(side_effect=RuntimeError))
    torch.cuda.synchronize.side_effect = RuntimeError
    with pytest.raises(Unavailable):
        gpu.loss("mae", prediction=[1], target=[3])
    assert gpu.lost


def test_a_gpu_that_keeps_failing_is_given_up(gpu, monkeypatch, caplog):
    monkeypatch.setattr(cuda._Transfer, "send", send := mock.Mock(side_effect=RuntimeError))
    for _ in range(12):
        assert gpu.loss("mae", prediction=[1, 2, 3], target=[3, 5, 1]).sum == 7
    assert send.call_count == 5
    assert "the CPU serves from now on" in caplog.text


def with_ten_bits(_, left, right, out):
    return out.copy_((left.half().float()) @ right.half().float())


def scrambled(_, array, shape, dtype):
    return torch.tensor(np.flip(array).copy())


@pytest.mark.parametrize(
    ("owner", "method", "fault", "reason"),
    [
        (cuda.Cuda, "product", with_ten_bits, "matrix product is off"),
        (cuda._Transfer, "send", scrambled, "mse fails there"),
        (cuda._Transfer, "send", mock.Mock(side_effect=RuntimeError("no kernel image")), "no kernel image"),
    ],
)
def test_a_gpu_that_fails_its_proof_never_serves(owner, method, fault, reason, stand_in, monkeypatch, caplog):
    monkeypatch.setattr(owner, method, fault)
    assert open_gpu("auto", Cpu(1)) is None
    assert reason in caplog.text
    with pytest.raises(ValueError, match=reason):
        open_gpu("cuda", Cpu(1))


def test_products_keep_every_digit_whatever_was_set(stand_in, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    products = torch.backends.cuda.matmul
    products.allow_tf32 = products.allow_bf16_reduced_precision_reduction = True
    assert open_gpu("cuda", Cpu(1))
    assert not (products.allow_tf32 or products.allow_bf16_reduced_precision_reduction)
    assert os.environ["NVIDIA_TF32_OVERRIDE"] == "0"


def test_out_of_memory_in_a_compiled_kernel_takes_the_same_recovery(gpu):
    assert gpu.loss("mae", prediction=[1, 2, 3], target=[3, 5, 1]).sum == 7
    (variant,), kernels = gpu.engine.kernels.variants(), gpu.engine.kernels
    # Triton's launcher has no error type for it.
    faults = [RuntimeError("Triton Error [CUDA]: out of memory")]

    def kernel(arguments):
        if faults:
            raise faults.pop()
        variant.formula(arguments)

    kernels._kernels[variant].compiled = naming_lack_of_memory(kernel)
    assert gpu.loss("mae", prediction=[1, 2, 3], target=[3, 5, 1]).sum == 7
    assert gpu.ran == {("compiled", "cuda:0")}  # on the second try
