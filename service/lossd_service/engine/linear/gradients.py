"""The gradients of a linear model, gathered over its steps."""

import math
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossd_service.losses import PENALTIES

from ..devices.arrays import as_tensor, torch_dtype
from ..devices.device import Device
from ..planning.outputs import FLOAT64
from .features import STRIPE, product

_HALF_SUMS = 8  # additions that a bfloat16 sum takes before its rounding shows


class Gradients:
    """Steps add to each stripe in their own order, so that the rounding is the same every time."""

    def __init__(
        self, replies: Mapping[str, np.ndarray], coefficients: Tensor, device: Device, steps: int
    ) -> None:
        self._replies, self._coefficients, self._device = replies, coefficients, device
        self._change = threading.Condition()
        self._totals: dict[str, Tensor] = {}
        if "features" in replies:
            self._totals["features"] = self._like("features", torch_dtype(replies["features"].dtype))
        if "intercept" in replies:
            self._totals["intercept"] = coefficients.new_empty(len(coefficients), dtype=torch.float64)
        if "coefficients" in replies:
            dtype = (
                coefficients.dtype
                if steps <= _HALF_SUMS
                else torch.promote_types(coefficients.dtype, torch.float32)
            )
            self._totals["coefficients"] = self._like(
                "coefficients", dtype if coefficients.numel() > STRIPE else torch.float64
            )
        self.clear()

    def clear(self) -> None:
        self._passed: dict[int, float] = {-1: math.inf}
        for total in self._totals.values():
            total.zero_()

    def add(self, step: int, first_row: int, features: Any, slopes: Tensor) -> None:
        """Adds a step's share, given the derivative of the value by the model's output."""
        device, totals = self._device, self._totals
        if "features" in totals:
            own = totals["features"][first_row : first_row + len(features)]
            own.copy_(device.product(slopes, self._coefficients, own if own.dtype == slopes.dtype else None))
        if "intercept" in totals:
            part = slopes.sum(0, dtype=torch.promote_types(slopes.dtype, torch.float32))
            self._wait(step, 0)
            totals["intercept"] += part
        if "coefficients" in totals:
            total = totals["coefficients"]
            stripe = max(1, STRIPE // total.shape[1]) if device.is_host else len(total)
            for index, start in enumerate(range(0, len(total), stripe)):
                own, left = total[start : start + stripe], slopes[:, start : start + stripe].T
                if not device.is_host and own.dtype == left.dtype:
                    own.addmm_(left, features)  # one lane, and no room for a second copy
                    continue
                part = product(device, left, features)
                self._wait(step, 1 + index)
                own += part
        self.passed(step)

    def add_sums(self, step: int, sums: Mapping[str, Tensor]) -> None:
        """Adds a step's share that is already summed."""
        self._wait(step, 1)
        for name, total in self._totals.items():
            total += sums[name]

    def passed(self, step: int, stripes: float = math.inf) -> None:
        """Every step must end with this, or the next one waits for ever."""
        with self._change:
            self._passed[step] = stripes
            self._change.notify_all()

    def spoilt(self) -> bool:
        return any(total.numel() and math.isnan(total.amax()) for total in self._totals.values())

    def penalise(self, coefficients: np.ndarray, strengths: Mapping[str, float], scale: float) -> float:
        """Adds the gradients of the named penalties, and returns their unscaled value."""
        flat, penalty = coefficients.reshape(-1), 0.0
        strengths = {name: strength for name, strength in strengths.items() if strength}
        for start in range(0, len(flat) if strengths else 0, STRIPE):
            stripe = self._device.whole(flat[start : start + STRIPE], FLOAT64, False)
            for name, strength in strengths.items():
                value, gradient, *_ = PENALTIES[name].forms[0].evaluate({"coefficients": stripe})
                penalty += strength * value.sum().item()
                if gradient and "coefficients" in self._totals:
                    self._totals["coefficients"].view(-1)[start : start + STRIPE] += (
                        scale * strength * gradient()
                    )
        return penalty

    def deliver(self) -> None:
        for name, total in self._totals.items():
            reply = self._replies[name].reshape(-1)
            total = (
                total.view(-1) if total.numel() == len(reply) else total.sum()[None]
            )  # one intercept for all
            for start in range(0, len(reply), 16 * STRIPE):
                with self._device.transfer() as transfer:
                    part = reply[start : start + 16 * STRIPE]
                    transfer.receive(part, part.shape).copy_(total[start : start + len(part)])

    def _like(self, name: str, dtype: torch.dtype) -> Tensor:
        """The reply's own memory where it will do."""
        reply = self._replies[name].reshape(-1, self._coefficients.shape[1])
        if self._device.is_host and torch_dtype(reply.dtype) == dtype:
            return as_tensor(reply)
        return self._coefficients.new_empty(reply.shape, dtype=dtype)

    def _wait(self, step: int, stripe: int) -> None:
        self.passed(step, stripe)
        with self._change:
            self._change.wait_for(lambda: self._passed.get(step - 1, 0) > stripe)
