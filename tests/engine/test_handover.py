"""A worker with no GPU hands heavy calls to one that has. Here a second CPU engine takes that part."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from lossd.errors import DeadlineExceeded, InvalidArgument
from lossd.tensors import Ref
from lossd_service.engine import Engine, handover, placement

FEATURES = np.random.default_rng(0).standard_normal((4000, 300))
TARGET, COEFFICIENTS = FEATURES[:, 0].astype(np.float32), np.full(300, 0.01)
STORE = SimpleNamespace(open={"sha256:features": (FEATURES, None), "sha256:target": (TARGET, None)}.get)
CALL = {"features": Ref("sha256:features"), "target": Ref("sha256:target"), "coefficients": COEFFICIENTS}
RESIDUAL = FEATURES @ COEFFICIENTS - TARGET


@pytest.fixture
def with_engines(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "_MUCH_WORK", 1 << 20)

    def run(test):
        async def main():
            near, far = Engine("cpu", store=STORE, gpu_sockets=tmp_path), Engine("cpu", store=STORE)
            try:
                await test(near, far, tmp_path / "gpu")
            finally:
                near.close()
                far.close()

        asyncio.run(main())

    return run


def test_heavy_calls_are_handed_over_and_run_here_once_nobody_answers(with_engines):
    async def test(near, far, path):
        seen = []
        listener = handover.listen(path, lambda *call: seen.append(call) or far.run(far.prepare(*call)))
        for calls in (1, 2):
            result = await near.run(near.prepare("mse", True, CALL, {"reduction": "sum"}))
            assert result.value == pytest.approx(RESIDUAL @ RESIDUAL)
            np.testing.assert_allclose(result.gradients["coefficients"], 2 * RESIDUAL @ FEATURES, atol=1e-9)
            if calls == 1:
                with pytest.raises(InvalidArgument, match=r"target\[0\]"):
                    await near.run(near.prepare("hinge", True, CALL, {}))
                listener.cancel()
                await asyncio.wait([listener])
        assert [call[2]["features"] for call in seen] == ["sha256:features"] * 2

    with_engines(test)


def test_a_cancelled_call_is_cancelled_over_there(with_engines):
    async def test(near, far, path):
        stopped = asyncio.Event()

        async def never(*call):
            job.cancel(DeadlineExceeded("too late"))
            try:
                await asyncio.Future()
            finally:
                stopped.set()

        listener, job = handover.listen(path, never), near.prepare("mse", True, CALL, {})
        with pytest.raises(DeadlineExceeded):
            await near.run(job)
        await asyncio.wait_for(stopped.wait(), 30)
        listener.cancel()

    with_engines(test)
