"""Trains XGBoost or LightGBM with a given objective and metric, set up as a built-in objective would be."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from lossd.errors import InvalidArgument

_XGBOOST_LOG_LINKS = ("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox")


def fit_xgboost(objective: Any, metric: Any, model: Any, x: Any, y: Any, arguments: dict[str, Any]) -> Any:
    parameters = model.get_params()
    classes = len(np.unique(y)) if hasattr(model, "predict_proba") and np.ndim(y) == 1 else 0
    settings: dict[str, Any] = {"objective": objective}
    if parameters["max_delta_step"] is None:
        settings["max_delta_step"] = objective.max_step
    if parameters["eval_metric"] is None:
        settings["eval_metric"], exact = _exact_in_xgboost(metric)
        settings["callbacks"] = [exact, *(parameters["callbacks"] or ())]
        settings["kwargs"] = {"disable_default_eval_metric": True, **getattr(model, "kwargs", {})}
    given = parameters["base_score"], arguments.get("base_margin"), arguments.get("xgb_model")
    if all(start is None for start in given):
        start = objective.start(y, arguments.get("sample_weight"), classes if classes > 2 else 0)
        is_binary = hasattr(model, "predict_proba") and classes <= 2
        settings["base_score"] = _base_score(start, "binary:logistic" if is_binary else "")
    with _attributes(model, settings):
        return model.fit(x, y, **arguments)


def train_xgboost(
    objective: Any, metric: Any, parameters: dict[str, Any], data: Any, arguments: dict[str, Any]
) -> Any:
    import xgboost

    if "eval_metric" not in parameters and "custom_metric" not in arguments:
        arguments["custom_metric"], exact = _exact_in_xgboost(metric)
        arguments["callbacks"] = [exact, *(arguments.get("callbacks") or ())]
    if objective.max_step:
        parameters.setdefault("max_delta_step", objective.max_step)
    parameters.setdefault("disable_default_eval_metric", True)
    if not ("base_score" in parameters or data.get_base_margin().size or arguments.get("xgb_model")):
        target = data.get_label()
        target = target if len(target) == data.num_row() else target.reshape(data.num_row(), -1)
        start = objective.start(target, data.get_weight(), parameters.get("num_class", 0))
        parameters["base_score"] = _base_score(start, parameters.get("objective", ""))
    return xgboost.train(parameters, data, obj=objective, **arguments)


def fit_lightgbm(objective: Any, metric: Any, model: Any, x: Any, y: Any, arguments: dict[str, Any]) -> Any:
    from sklearn.utils.class_weight import compute_sample_weight

    parameters = model.get_params()
    model.set_params(objective=objective)  # for good, as its predictions depend on it
    if _lightgbm_needs_metric(parameters):
        model.set_params(metric="None")
        arguments.setdefault("eval_metric", metric)
    start = None
    if _lightgbm_needs_start(parameters, arguments.get("init_score"), arguments):
        target, weight, classes = np.ravel(y), arguments.get("sample_weight"), 0
        if hasattr(model, "predict_proba"):
            names, target = np.unique(target, return_inverse=True)
            classes = len(names) if len(names) > 2 else 0
        if model.class_weight is not None:
            weight = compute_sample_weight(model.class_weight, y) * (
                1 if weight is None else np.ravel(weight)
            )
        start = objective.start(target, weight, classes)
        arguments["init_score"] = _init_score(start, len(target))
        pairs, targets = arguments.get("eval_set") or [], arguments.get("eval_y")
        if targets is None:
            targets = tuple(pair[1] for pair in ([pairs] if isinstance(pairs, tuple) else pairs))
        targets = targets if isinstance(targets, tuple) else (targets,)
        arguments.setdefault("eval_init_score", [_init_score(start, len(each)) for each in targets])
    model.fit(x, y, **arguments)
    _add_to_first_trees(model.booster_, start)
    return model


def train_lightgbm(
    objective: Any, metric: Any, parameters: dict[str, Any], data: Any, arguments: dict[str, Any]
) -> Any:
    import lightgbm

    if _lightgbm_needs_metric(parameters):
        parameters["metric"] = "None"
        arguments.setdefault("feval", metric)
    start, started = None, []
    if _lightgbm_needs_start(parameters, data.init_score, arguments):
        if data.label is None:
            raise InvalidArgument("the Dataset has no labels yet: pass label=, or construct() it", "target")
        start = objective.start(np.ravel(data.label), data.weight, parameters.get("num_class", 0))
        others = arguments.get("valid_sets") or []
        data_sets = {data, *(others if isinstance(others, list) else [others])}
        started = [each for each in data_sets if each.init_score is None]
    try:
        for each in started:
            each.set_init_score(_init_score(start, len(each.label)))
        booster = lightgbm.train(parameters | {"objective": objective}, data, **arguments)
    finally:
        for each in started:
            each.init_score = None
            if each._handle:
                each.set_field("init_score", None)
    _add_to_first_trees(booster, start)
    return booster


def _exact_in_xgboost(metric: Any) -> tuple[Any, Any]:
    """XGBoost keeps six decimals of a custom metric. The callback puts the rest back before others look."""
    import xgboost

    values: list[float] = []

    def recorded(*data: Any, **weight: Any) -> Any:
        reply = metric(*data, **weight)
        values.append(reply[1] if isinstance(reply, tuple) else reply)
        return reply

    class Restore(xgboost.callback.TrainingCallback):
        def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
            for history, value in zip(evals_log.values(), values, strict=True):
                history[metric.__name__][-1] = value
            values.clear()
            return False

    recorded.__name__ = metric.__name__
    return recorded, Restore()


def _base_score(start: np.ndarray, built_in: str) -> Any:
    """XGBoost takes the start as a prediction of the objective that its parameters name."""
    if built_in.endswith(":logistic"):
        start = np.clip(1 / (1 + np.exp(-start)), 1e-6, 1 - 1e-6)
    return (np.exp(start) if built_in in _XGBOOST_LOG_LINKS else start).tolist()


def _lightgbm_needs_metric(parameters: Mapping[str, Any]) -> bool:
    """Unless told "None", it would then also track one of its own, on raw margins."""
    return all(parameters.get(name) in (None, "None") for name in ("metric", "metrics", "metric_types"))


def _lightgbm_needs_start(parameters: Mapping[str, Any], given: Any, arguments: Mapping[str, Any]) -> bool:
    is_wanted = parameters.get("boost_from_average", True) and not parameters.get("linear_tree")
    return is_wanted and given is None and arguments.get("init_model") is None


def _init_score(start: Any, rows: int) -> np.ndarray:
    return np.full((rows, *start.shape), start)


def _add_to_first_trees(booster: Any, start: np.ndarray | None) -> None:
    """LightGBM's predictions leave `init_score` out. Its own objectives keep their start in these leaves."""
    if start is not None:
        for number, tree in enumerate(booster.dump_model(num_iteration=1)["tree_info"]):
            for leaf in range(tree["num_leaves"]):
                booster.set_leaf_output(
                    number, leaf, booster.get_leaf_output(number, leaf) + start.flat[number]
                )


@contextmanager
def _attributes(model: Any, settings: Mapping[str, Any]) -> Iterator[None]:
    """They hold for one fit, so the next works its own start out."""
    before = {name: vars(model)[name] for name in settings if name in vars(model)}
    vars(model).update(settings)
    try:
        yield
    finally:
        for name in settings:
            del vars(model)[name]
        vars(model).update(before)
