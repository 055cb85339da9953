"""A GPU proves itself before it serves. One that torch finds may still be too old to run its kernels."""

import functools

import numpy as np
import torch

from ..kernels.formula import Arguments, Formula
from ..kernels.variant import Sizes, Variant, is_output
from .arrays import as_array
from .device import Device

_FLOAT, _SUMS = torch.float32, (("factor", torch.float64, 0), ("sum", torch.float64, 0))
_TRIALS = {
    "mse": (("prediction", _FLOAT, 1), ("target", _FLOAT, 1), ("gradients.prediction", _FLOAT, 1)),
    "logistic": (("logits", _FLOAT, 1), ("target", _FLOAT, 1), ("gradients.logits", _FLOAT, 1)),
    "cross_entropy": (("logits", _FLOAT, 2), ("target", torch.int64, 1), ("gradients.logits", _FLOAT, 2)),
}


def prove(device: Device) -> None:
    """Raises unless a few losses and a matrix product come back as the CPU computes them."""
    for loss, arguments in _TRIALS.items():
        variant = Variant(Formula(loss, 0, (), "float32", False), arguments + _SUMS, "cpu")
        try:
            variant.check(functools.partial(_run, device, variant.formula), Sizes(300, 70, 1))
        except RuntimeError as error:
            raise RuntimeError(f"{loss} fails there: {error}") from None

    left, right = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
    product = np.empty_like(left)
    with device.transfer() as transfer:
        operands = [transfer.send(it, it.shape, it.dtype) for it in (left, right)]
        device.product(operands[0], operands[1], transfer.receive(product, product.shape))
    worst = np.abs(product - left.astype(np.float64) @ right).max()
    if not worst < 1e-3:  # float32 is off by 0.00005, and TF32 by 0.02
        raise RuntimeError(f"a float32 matrix product is off by {worst:.1g} there")


def _run(device: Device, formula: Formula, arguments: Arguments) -> None:
    arrays = {name: as_array(tensor) for name, tensor in arguments.items()}
    with device.transfer() as transfer:
        formula(
            {
                name: transfer.receive(it, it.shape)
                if is_output(name)
                else transfer.send(it, it.shape, it.dtype)
                for name, it in arrays.items()
            }
        )
