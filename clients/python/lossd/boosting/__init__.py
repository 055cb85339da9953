"""XGBoost and LightGBM on any loss, through their native and scikit-learn interfaces alike."""

from collections.abc import Mapping
from typing import Any

from lossd.boosting import settings
from lossd.boosting.callbacks import Curvature, _Booster, _Metric, _Objective  # saved models name these
from lossd.client.blocking import Client
from lossd.client.request import refuse

__all__ = ["fit", "lightgbm_metric", "lightgbm_objective", "train", "xgboost_metric", "xgboost_objective"]


def fit(
    model: Any,
    x: Any,
    y: Any,
    *,
    client: Client,
    loss: str,
    options: Mapping[str, Any] = {},
    **arguments: Any,
) -> Any:
    """`model.fit(x, y, **arguments)`, with the loss as objective and metric, and from its best constant.

    `model` is a scikit-learn estimator of XGBoost or LightGBM, and `options` are those of an objective.
    """
    if hasattr(model, "get_booster"):
        booster, run = _Booster.XGBOOST, settings.fit_xgboost
    else:
        booster, run = _Booster.LIGHTGBM, settings.fit_lightgbm
    return run(*_callbacks(client, loss, options, booster, model.get_params()), model, x, y, arguments)


def train(
    parameters: Mapping[str, Any],
    data: Any,
    *,
    client: Client,
    loss: str,
    options: Mapping[str, Any] = {},
    **arguments: Any,
) -> Any:
    """As `fit`, for `xgboost.train` if `data` is a DMatrix and `lightgbm.train` if it is a Dataset."""
    parameters = dict(parameters)
    if hasattr(data, "get_base_margin"):
        booster, run = _Booster.XGBOOST, settings.train_xgboost
    else:
        booster, run = _Booster.LIGHTGBM, settings.train_lightgbm
    return run(*_callbacks(client, loss, options, booster, parameters), parameters, data, arguments)


def _callbacks(
    client: Client, loss: str, options: Mapping[str, Any], booster: _Booster, parameters: Mapping[str, Any]
) -> tuple[_Objective, _Metric]:
    refuse(parameters, "a custom objective, unlike `scale_pos_weight`,", "is_unbalance", "unbalance")
    options = dict(options)
    curvature = options.pop("curvature", "built-in")
    positive = {"scale_pos_weight": options.pop("scale_pos_weight", parameters.get("scale_pos_weight"))}
    objective = _Objective(client, loss, options | positive, booster, curvature)
    return objective, _Metric(client, loss, options, booster, None)


def xgboost_objective(
    client: Client, loss: str, *, curvature: Curvature = "learning", **options: Any
) -> _Objective:
    """For `xgboost.train(obj=…)` and `XGBRegressor(objective=…)`. `options` are the loss's own.

    Unless `curvature="exact"`, a positive stand-in replaces a Hessian that would stall or derail the booster.
    """
    return _Objective(client, loss, options, _Booster.XGBOOST, curvature)


def lightgbm_objective(
    client: Client, loss: str, *, curvature: Curvature = "learning", **options: Any
) -> _Objective:
    """For `lightgbm.train({"objective": …})` and `LGBMRegressor(objective=…)`, as `xgboost_objective`."""
    return _Objective(client, loss, options, _Booster.LIGHTGBM, curvature)


def xgboost_metric(client: Client, loss: str, *, output: str | None = None, **options: Any) -> _Metric:
    """For `xgboost.train(custom_metric=…)` and `XGBRegressor(eval_metric=…)`.

    Under a custom objective, a booster hands over raw margins. Under a built-in one it applies its link
    first: then say what the loss gets, with `output="probabilities"` or `output="prediction"`.
    """
    return _Metric(client, loss, options, _Booster.XGBOOST, output)


def lightgbm_metric(client: Client, loss: str, *, output: str | None = None, **options: Any) -> _Metric:
    """For `lightgbm.train(feval=…)` and `LGBMRegressor.fit(eval_metric=…)`, as `xgboost_metric`."""
    return _Metric(client, loss, options, _Booster.LIGHTGBM, output)
