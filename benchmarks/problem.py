"""Calls with known answers."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import log_softmax

import lossd
from benchmarks.harness import WrongReply

SMALL = (32, 10)
WIDE = (128, 32_000)  # 16 MB, as a language model's logits
NARROW = (409_600, 10)  # 16 MB, as a classifier's
HUGE = (1_563, 32_000)  # 200 MB


@dataclass
class Problem:
    """A call and its right answer. With no `gradients`, it asks for the value alone."""

    loss: str
    inputs: dict[str, np.ndarray]
    value: float
    gradients: dict[str, np.ndarray]
    options: dict[str, Any] = field(default_factory=dict)

    def check_value(self, value: float) -> None:
        if not abs(value - self.value) <= 1e-5 * abs(self.value) + 1e-9:
            raise WrongReply(f"{self.loss}: the value is {value}, not {self.value}")

    def check(self, value: Any, gradients: dict[str, Any]) -> None:
        self.check_value(np.asarray(value).item())
        for name, right in self.gradients.items():
            gradient = np.asarray(gradients[name]).reshape(right.shape).astype(np.float32, copy=False)
            if not (np.abs(gradient - right) <= self._tolerances[name]).all():
                raise WrongReply(f"{self.loss}: the gradient of {name} is wrong")

    @cached_property
    def _tolerances(self) -> dict[str, np.ndarray]:
        """Relative to each element, with a floor for those that cancel, and wider for the half types."""
        tolerances = {}
        for name, right in self.gradients.items():
            size = np.abs(right)
            half = self.inputs[name].itemsize == 2
            tolerances[name] = 1e-2 * size + 1e-7 if half else 1e-4 * (size + 0.1 * size.mean())
        return tolerances


def cross_entropy(shape: tuple[int, int]) -> Problem:
    """The usual job: mean cross-entropy and its gradient on new float32 logits, solved in float64."""
    rows, classes = shape
    random = np.random.default_rng()
    logits = random.standard_normal(shape, np.float32)
    target = random.integers(classes, size=rows)
    log_q = log_softmax(logits.astype(np.float64), axis=1)
    gradient = np.exp(log_q)
    gradient[np.arange(rows), target] -= 1
    value = float(-log_q[np.arange(rows), target].mean())
    inputs = {"logits": logits, "target": target}
    return Problem("cross_entropy", inputs, value, {"logits": (gradient / rows).astype(np.float32)})


def solved_by(reference: lossd.Client, loss: str, call: dict[str, Any], gradient: bool) -> Problem:
    """Any call, with the float64 answer of an idle server that never compiles, which the tests vouch for."""
    inputs = {name: value for name, value in call.items() if isinstance(value, np.ndarray)}
    options = {name: value for name, value in call.items() if name not in inputs}
    result = (reference.gradient if gradient else reference.loss)(loss, **call, dtype="float64")
    gradients = {name: array.astype(np.float32) for name, array in result.gradients.items()}
    return Problem(loss, inputs, result.value, gradients, options)
