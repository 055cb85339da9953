"""Objectives and metrics for XGBoost and LightGBM, for their native and scikit-learn interfaces alike."""

import enum
from typing import Any, Literal, Self

import numpy as np

from lossd.client.blocking import Client
from lossd.errors import InvalidArgument

__all__ = ["lightgbm_metric", "lightgbm_objective", "xgboost_metric", "xgboost_objective"]

Curvature = Literal["learning", "exact"]

_RAW_OUTPUTS = ("log_prediction", "logits", "prediction")  # a raw margin is the first that a loss has
_ELEMENTS_A_CALL = 1 << 21


class _Booster(enum.Enum):
    """Each with the curvature that a mean row needs, for a leaf of 20 rows to pass its default limit."""

    XGBOOST = 0.05
    LIGHTGBM = 1e-3

    def softmax_factor(self, classes: int) -> float:
        """Its own softmax objective's curvature, over p(1 − p)."""
        return 2.0 if self is _Booster.XGBOOST else classes / (classes - 1)


def xgboost_objective(
    client: Client, loss: str, *, curvature: Curvature = "learning", **options: Any
) -> "_Objective":
    """For `xgboost.train(obj=…)` and `XGBRegressor(objective=…)`. `options` are the loss's own.

    Unless `curvature="exact"`, a positive stand-in replaces a Hessian that would stall or derail the booster.
    """
    return _Objective(client, loss, options, _Booster.XGBOOST, curvature)


def lightgbm_objective(
    client: Client, loss: str, *, curvature: Curvature = "learning", **options: Any
) -> "_Objective":
    """For `lightgbm.train({"objective": …})` and `LGBMRegressor(objective=…)`, as `xgboost_objective`."""
    return _Objective(client, loss, options, _Booster.LIGHTGBM, curvature)


def xgboost_metric(client: Client, loss: str, *, output: str | None = None, **options: Any) -> "_Metric":
    """For `xgboost.train(custom_metric=…)` and `XGBRegressor(eval_metric=…)`.

    Under a custom objective, a booster hands over raw margins. Under a built-in one it applies its link
    first: then say what the loss gets, with `output="probabilities"` or `output="prediction"`.
    """
    return _Metric(client, loss, options, _Booster.XGBOOST, output)


def lightgbm_metric(client: Client, loss: str, *, output: str | None = None, **options: Any) -> "_Metric":
    """For `lightgbm.train(feval=…)` and `LGBMRegressor.fit(eval_metric=…)`, as `xgboost_metric`."""
    return _Metric(client, loss, options, _Booster.LIGHTGBM, output)


class _Callback:
    def __init__(self, client: Client, loss: str, options: dict[str, Any], output: str | None = None) -> None:
        self.client, self.options, self.description = client, options, client.describe(loss)
        self.__name__ = loss  # XGBoost's scikit-learn interface names a metric by it
        offered = [form[0] for form in self.description["forms"]]
        usable = [name for name in ([output] if output else _RAW_OUTPUTS) if name in offered]
        if not usable:
            wanted = f"`{output}`" if output else "raw margins"
            raise InvalidArgument(f"{loss} takes `{offered[0]}`, not a booster's {wanted}", "loss")
        self.output = usable[0]

    def __deepcopy__(self, _: object) -> Self:
        """LightGBM and scikit-learn copy their parameters. Nothing here changes, so all share one client."""
        return self

    def __repr__(self) -> str:
        return f"lossd.boosting({self.__name__!r})"

    def inputs(self, first: Any, second: Any, weight: Any) -> dict[str, np.ndarray]:
        """Native interfaces pass (margins, data set), and scikit-learn's (target, margins, weight)."""
        native = hasattr(second, "get_label")
        margins, target, weight = (
            (first, second.get_label(), second.get_weight()) if native else (second, first, weight)
        )
        margins, target = np.asarray(margins), np.asarray(target)
        if margins.ndim == 1 and self.description["term"] != "element":
            raise InvalidArgument(
                f"{self.__name__} needs a margin for each class, but the booster has one a row: "
                "set its `num_class`, or for two classes use `binary_cross_entropy`",
                self.output,
            )
        # XGBoost flattens several targets.
        inputs = {
            self.output: margins,
            "target": target.reshape(margins.shape) if target.size == margins.size else target,
        }
        return inputs if weight is None or not len(weight) else inputs | {"sample_weight": np.asarray(weight)}


class _Metric(_Callback):
    def __init__(
        self, client: Client, loss: str, options: dict[str, Any], booster: _Booster, output: str | None
    ) -> None:
        super().__init__(client, loss, options, output)
        self._is_lightgbm = booster is _Booster.LIGHTGBM

    def __call__(self, first: Any, second: Any, sample_weight: Any = None) -> Any:
        inputs = self.inputs(first, second, sample_weight)
        value = self.client.evaluate(self.__name__, [inputs], **self.options).value
        if self._is_lightgbm:
            return self.__name__, value, False  # lower is better
        return (self.__name__, value) if hasattr(second, "get_label") else value


class _Objective(_Callback):
    def __init__(
        self, client: Client, loss: str, options: dict[str, Any], booster: _Booster, curvature: Curvature
    ) -> None:
        super().__init__(client, loss, options)
        if curvature not in ("learning", "exact"):
            raise InvalidArgument(
                f"curvature is {curvature!r}, but must be 'learning' or 'exact'", "curvature"
            )
        if self.description["root"]:
            raise InvalidArgument(
                f"{loss} has no derivative per row; train with `mse`, which has the same best model", "loss"
            )
        self._booster, self._exact = booster, curvature == "exact"

    def __call__(self, first: Any, second: Any, sample_weight: Any = None) -> tuple[np.ndarray, np.ndarray]:
        inputs = self.inputs(first, second, sample_weight)
        terms, gradient, hessian = self._derivatives(inputs)
        if self.description["term"] == "row" and self.output == "logits":
            hessian *= self._booster.softmax_factor(gradient.shape[1])
        if self._exact:
            return gradient, hessian
        weight = _per_row(inputs.get("sample_weight", np.ones(len(gradient))), gradient) * np.ones_like(
            gradient
        )
        if self.output == "log_prediction":
            return gradient, _log_link(inputs["target"], inputs[self.output], gradient, hessian)
        secant = _secant(terms, gradient, weight)
        # A parabola's secant is twice its Hessian. The boosters' own log losses use theirs however small.
        flat = hessian <= (0.4 * secant if self.output == "prediction" else 0)
        curvature = np.where(flat, secant, hessian).astype(gradient.dtype, copy=False)
        # Far from large targets, curvatures fall below what a leaf needs. A common factor changes no step.
        mean = (
            curvature.sum() / weight.sum()
            if self.output == "prediction" and flat.any() and weight.any()
            else 0
        )
        lift = max(1.0, self._booster.value / float(mean)) if mean else 1.0
        return gradient * lift, curvature * lift

    def _derivatives(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Each row's weighted terms, gradient and Hessian, undivided. A loss with no Hessian gets zeros."""
        margins, parts = inputs[self.output], []
        step = max(1, _ELEMENTS_A_CALL // margins[0].size)
        options = self.options | {"reduction": "none", "hessian": self.description["hessian"] or self._exact}
        for start in range(0, len(margins), step):
            rows = {name: array[start : start + step] for name, array in inputs.items()}
            try:
                result = self.client.gradient(self.__name__, **rows, **options)
            except InvalidArgument as error:
                counted = f" (counting from row {start})" if start else ""
                raise InvalidArgument(error.message + counted, error.field) from None
            gradient = result.gradients[self.output]
            parts.append((result.terms, gradient, result.hessians.get(self.output, np.zeros_like(gradient))))
        return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def _per_row(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    return values[:, None] if values.ndim < like.ndim else values


def _log_link(target: np.ndarray, log: np.ndarray, gradient: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    """Far from its target, Newton's step along an exponential leaps or crawls. This makes it log(t / p)."""
    way = np.abs(np.log(target, out=log.copy(), where=target > 0) - log)
    return np.where((way > 1.5) | (hessian <= 0), np.abs(gradient) / np.maximum(way, 1), hessian)


def _secant(terms: np.ndarray, gradient: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The curvature whose Newton step goes to where a term's tangent reaches 0: 1 / |p − t| for `mae`.

    Rows that are nearly there would pin their leaves, so distances have a floor.
    """
    slope = np.abs(gradient)
    steepest = slope.max(1) if terms.ndim < slope.ndim else slope
    sloped = steepest > 0
    distance = np.abs(terms) / np.where(sloped, steepest, 1)
    floor = np.median(distance[sloped]) / 4 if sloped.any() else 1.0
    secant = slope / _per_row(np.maximum(distance, floor or 1.0), slope)
    # A row with nothing to gain holds its leaf lightly.
    return np.where(secant > 0, secant, weight * (0.1 * secant.sum() / weight.sum() if secant.any() else 1.0))
