"""A linear model's objective on stored data, as a function for `scipy.optimize.minimize`."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lossd.client.arrays import to_array
from lossd.client.calls import Calls
from lossd.client.request import Fields, refuse
from lossd.client.sparse import INDPTR, WIDTH
from lossd.client.temporary import TemporaryTensors
from lossd.errors import InvalidArgument
from lossd.tensors import Ref


class Objective:
    """`x` holds the coefficients, then the intercept.

    With `l1`, the coefficients are the difference of two halves that are bounded at 0. That makes the
    penalty smooth, and a coefficient whose halves both rest on their bound is exactly 0.
    """

    x0: np.ndarray
    bounds: list[tuple[float | None, None]] | None

    def __init__(self, client: Calls, loss: str, fit_intercept: bool, fields: Mapping[str, Any]) -> None:
        self._client, self._loss, self._fit_intercept = client, loss, fit_intercept
        description = client.describe(loss)
        if not (description["linear"] and description["differentiable"]):
            lacks = "gradient" if description["linear"] else "form with features and coefficients"
            raise InvalidArgument(f"{loss} has no {lacks}, so it cannot be an objective", "loss")
        refuse(fields, "an objective", "wrt", "keep_axes", "hessian", reduction="none")
        fields = dict(fields)
        start, intercept = fields.pop("coefficients", None), fields.pop("intercept", None)
        self._l1 = _number(fields, "l1", 0.0)
        if not 0 <= self._l1 < np.inf:
            raise InvalidArgument(f"l1 is {self._l1}, but must be finite and at least 0", "l1")
        self._l1_slope = self._l1 * _number(fields, "scale", 1.0)
        given = Fields(fields | {"l1": None})
        if given.tensors.keys().isdisjoint(("features", INDPTR)):
            raise InvalidArgument("an objective needs features", "features")
        if intercept is not None and not fit_intercept:
            raise InvalidArgument("intercept is a starting point, so it needs fit_intercept", "intercept")

        self._options = dict(given.options)
        weights = (
            np.zeros(self._find_shape(description, given))
            if start is None
            else to_array(start, "coefficients")
        )
        self._shape = weights.shape
        self._start_at(weights.astype(np.float64).ravel(), intercept)
        self._tensors = given.tensors
        self._stored = TemporaryTensors(
            client, {n: t for n, t in given.tensors.items() if isinstance(t, np.ndarray) and t.ndim}
        )

    def unpack(self, x: Any) -> tuple[np.ndarray, Any]:
        """The coefficients, (D,) or (C, D), and the intercept: a number or (C,), and 0 if none is fitted."""
        x = np.asarray(x, np.float64)
        if x.shape != self.x0.shape:
            raise InvalidArgument(f"x has the shape {x.shape}, but must be like x0, {self.x0.shape}", "x")
        halves = x[: self._weights_end].reshape(2 if self._l1 else 1, *self._shape)
        coefficients = halves[0] - halves[1] if self._l1 else halves[0].copy()
        intercept = x[self._weights_end :].copy() if self._fit_intercept else np.zeros(self._shape[:-1] or 1)
        return coefficients, intercept if len(self._shape) > 1 else float(intercept[0])

    def __call__(self, x: Any) -> tuple[float, np.ndarray]:
        """The value and its gradient."""
        coefficients, intercept = self.unpack(x)
        model = {
            "coefficients": coefficients,
            "intercept": np.asarray(intercept) if self._fit_intercept else None,
        }
        result = self._stored.call(self._loss, True, self._tensors | self._options | model)
        value, slope = result.value, result.gradients["coefficients"].astype(np.float64).ravel()
        parts = [slope]
        if self._l1:
            value += self._l1_slope * float(np.sum(x[: self._weights_end]))
            parts = [self._l1_slope + slope, self._l1_slope - slope]
        if self._fit_intercept:
            parts.append(result.gradients["intercept"].astype(np.float64).ravel())
        return value, np.concatenate(parts)

    def _start_at(self, weights: np.ndarray, intercept: Any) -> None:
        if self._l1:
            weights = np.concatenate([weights.clip(min=0), (-weights).clip(min=0)])
        offsets = np.zeros(int(np.prod(self._shape[:-1])) if self._fit_intercept else 0)
        if intercept is not None:
            given = to_array(intercept, "intercept").ravel()
            if given.size not in (1, offsets.size):
                raise InvalidArgument(f"intercept has {given.size} numbers, not {offsets.size}", "intercept")
            offsets[:] = given
        self._weights_end = weights.size
        self.x0 = np.concatenate([weights, offsets])
        self.bounds = [(0.0, None)] * weights.size + [(None, None)] * offsets.size if self._l1 else None

    def _find_shape(self, description: Mapping[str, Any], given: Fields) -> tuple[int, ...]:
        """One row of coefficients for each class or each column of the target, or else a single vector."""
        shapes = {
            name: self._client.tensor(tensor).shape if isinstance(tensor, Ref) else tensor.shape
            for name, tensor in given.tensors.items()
        }
        if INDPTR in shapes:
            if WIDTH not in self._options:
                raise InvalidArgument("sparse features need n_features, or coefficients to start from", WIDTH)
            shapes["features"] = (math.prod(shapes[INDPTR]) - 1, int(_number(self._options, WIDTH, 0)))
        if len(shapes["features"]) < 2:
            message = f"features has the shape {shapes['features']}, but needs a row for each example: (N, D)"
            raise InvalidArgument(message, "features")
        *rows, width = shapes["features"]
        others = description["forms"][0][1:]
        for name in (*others, "offset"):
            if len(shapes.get(name, ())) > len(rows) and shapes[name][-1] > 1:
                return shapes[name][-1], width
        for name, axes in itertools.chain(*description["layouts"]):
            if axes in ("per_class", "class_pairs") and shapes.get(name):
                return shapes[name][0], width
        kinds = {each["name"]: each["kind"] for each in description["inputs"]}
        if kinds.get("target") != "label" or "target" not in shapes:
            if not others:
                raise InvalidArgument(
                    "pass coefficients= as a starting point, to give their shape", "coefficients"
                )
            return (width,)
        return self._count_classes(given), width

    def _count_classes(self, given: Fields) -> int:
        labels = self._values(given.tensors["target"])
        counts = np.isfinite(labels) & (labels != _number(self._options, "ignore_index", -100))
        if "sample_weight" in given.tensors:
            weights = self._values(given.tensors["sample_weight"])
            if weights.shape == labels.shape[: weights.ndim]:
                counts &= (weights != 0).reshape(weights.shape + (1,) * (labels.ndim - weights.ndim))
        classes = max(2, int(labels[counts].max(initial=0)) + 1)
        if classes > max(labels.size, 1 << 20):
            message = f"target holds the label {classes - 1}, but labels number the classes from 0"
            raise InvalidArgument(message, "target")
        return classes

    def _values(self, tensor: np.ndarray | Ref) -> np.ndarray:
        return self._client.get(tensor) if isinstance(tensor, Ref) else tensor


def _number(fields: Mapping[str, Any], name: str, default: float) -> float:
    try:
        return default if fields.get(name) is None else float(fields[name])
    except (TypeError, ValueError):
        raise InvalidArgument(f"{name} must be a number", name) from None
