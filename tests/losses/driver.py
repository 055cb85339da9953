"""The engine, driven from ordinary test code with no server."""

import asyncio

import numpy as np

from lossd.errors import LossdError
from lossd.tensors import Ref
from lossd_service.engine import Engine
from lossd_service.losses import LOSSES


class Driver:
    """An engine with a store. `ran` has the paths and devices of the last calls' blocks."""

    def __init__(self, device, kernel_cache=None, small_blocks=True):
        async def make():
            return Engine(device, 2, self, kernel_cache, observer=self)

        self.store, self.ran, self.lost = {}, set(), False
        self._loop = asyncio.new_event_loop()
        self.engine = self._loop.run_until_complete(make())
        for place in filter(None, (self.engine.cpu, self.engine.gpu)) if small_blocks else ():
            place.block_elements = place.resident_elements = 1 << 13  # several blocks a large call

    def block(self, path, device, *_):
        self.ran.add((path, device))

    def device_lost(self):
        self.lost = True

    def open(self, ref):
        return self.store[ref], None

    def put(self, array):
        self.store[ref := Ref(f"sha256:{id(array)}")] = array
        return ref

    def together(self, calls):
        """The outcome of each (loss, gradient, fields), submitted in one turn of the loop."""

        async def one(loss, gradient, fields):  # a `gradient` of None makes it a fit
            tensors = {
                name: value if isinstance(value, np.ndarray) else np.array(value, np.float64)
                for name, value in fields.items()
                if isinstance(value, np.ndarray | list) and name != "wrt"
            }
            options = {name: value for name, value in fields.items() if name not in tensors}
            try:
                if gradient is None:
                    return await self.engine.run(self.engine.prepare_fit(loss, tensors, options))
                return await self.engine.run(self.engine.prepare(loss, gradient, tensors, options))
            except LossdError as error:
                return error

        async def every():
            return await asyncio.gather(*(one(*call) for call in calls))

        self.ran.clear()
        return self._loop.run_until_complete(every())

    def loss(self, loss, /, **fields):
        return _raised(*self.together([(loss, False, fields)]))

    def gradient(self, loss, /, **fields):
        return _raised(*self.together([(loss, True, fields)]))

    def fit(self, loss, /, **fields):
        return _raised(*self.together([(loss, None, fields)]))

    def settled(self, loss, /, **fields):
        """The gradient, once the kernels that it asks for are built."""
        self.gradient(loss, **fields)
        self.engine.kernels.wait()
        return self.gradient(loss, **fields)

    def full(self, case, fields):
        """The reply with all that the case offers."""
        return _raised(*self.together([full_call(case, fields)]))

    def close(self):
        self.engine.close()
        self._loop.close()


def full_call(case, fields):
    most = {"hessian": case.loss.has_hessian(case.form) and "features" not in fields}
    if not LOSSES[case.name].traits.finish:
        most["reduction"] = "none"
    return case.name, bool(case.form.outputs), most | fields


def _raised(outcome):
    if isinstance(outcome, LossdError):
        raise outcome
    return outcome


def arrays(result):
    """A reply's numbers, by name."""
    found = {"value": result.value, "sum": result.sum, "count": result.count, **result.outputs}
    return {name: np.asarray(it).astype(np.float64) for name, it in found.items()}


def close(got, expected, tolerance=1e-11, name=""):
    """Equal to within `tolerance` of the largest finite magnitude, and with no NaN."""
    got, expected = np.asarray(got).astype(np.float64), np.asarray(expected, np.float64)
    assert got.shape == expected.shape, name
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(got, expected, 0, tolerance * largest, equal_nan=False, err_msg=name)


def same(got, expected, tolerance=1e-11):
    got, expected = arrays(got), arrays(expected)
    assert got.keys() == expected.keys()
    for name in expected:
        close(got[name], expected[name], tolerance, name)
