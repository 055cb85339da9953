"""`boosting.fit` and `boosting.train` give the models of the built-in objectives."""

import pickle

import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from sklearn.base import clone
from threadpoolctl import threadpool_limits

import lossd
from lossd import boosting

pytestmark = [pytest.mark.external, pytest.mark.filterwarnings("ignore:Cannot compute class probabilities")]

random = np.random.default_rng(0)
X, WEIGHT = random.normal(size=(600, 3)), random.uniform(0.5, 3, 600)
SIGNAL = X[:, 0] - 0.5 * X[:, 1] + random.normal(size=600)
AMOUNT = np.exp(SIGNAL / 2 + 2)
# loss: its options, its target, and XGBoost's and LightGBM's own objectives
TASKS = {
    "mse": ({}, SIGNAL + 50, {"objective": "reg:squarederror"}, {"objective": "l2"}),
    "poisson": ({}, random.poisson(AMOUNT), {"objective": "count:poisson"}, {"objective": "poisson"}),
    "gamma": ({}, AMOUNT, {"objective": "reg:gamma"}, {"objective": "gamma"}),
    "tweedie": (
        {"power": 1.3},
        AMOUNT * (SIGNAL > -1),
        {"objective": "reg:tweedie", "tweedie_variance_power": 1.3},
        {"objective": "tweedie", "tweedie_variance_power": 1.3},
    ),
    "binary_cross_entropy": ({}, 1 * (SIGNAL > 1), {"objective": "binary:logistic"}, {"objective": "binary"}),
    "cross_entropy": (
        {},
        np.digitize(SIGNAL, [0, 1.5]),
        {"objective": "multi:softprob"},
        {"objective": "multiclass"},
    ),
}


@pytest.fixture(scope="module")
def client(server):
    with lossd.Client(server.http, api_key="a-secret") as connected, threadpool_limits(1):
        yield connected


def same_margins(ours, theirs):
    if ours.ndim == 2:  # a softmax ignores what its classes share
        ours, theirs = ours - ours[:, :1], theirs - theirs[:, :1]
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("loss", TASKS)
def test_xgboost(client, loss):
    options, y, own, _ = TASKS[loss]
    shared = {"n_jobs": 1, "max_depth": 3} | ({"num_class": 3} if loss == "cross_entropy" else {})
    data = xgb.DMatrix(X, y, weight=WEIGHT)
    expected = xgb.train(shared | own, data, 8).predict(data, output_margin=True)
    remote = {"client": client, "loss": loss, "options": options}
    for parameters in (shared, shared | own):
        booster = boosting.train(parameters, data, **remote, num_boost_round=8)
        same_margins(booster.predict(data, output_margin=True), expected)
    kind = xgb.XGBClassifier if "entropy" in loss else xgb.XGBRegressor
    model = boosting.fit(kind(n_estimators=8, **shared), X, y, **remote, sample_weight=WEIGHT)
    same_margins(pickle.loads(pickle.dumps(model)).predict(X, output_margin=True), expected)


@pytest.mark.parametrize("loss", TASKS)
def test_lightgbm_also_stops_at_the_same_round(client, loss):
    options, y, _, own = TASKS[loss]
    shared = {
        "num_threads": 1,
        "verbose": -1,
        "learning_rate": 0.5,
        "num_leaves": 7,
        "early_stopping_round": 3,
    }
    shared |= {"num_class": 3} if loss == "cross_entropy" else {}
    remote = {"client": client, "loss": loss, "options": options}
    data = lgb.Dataset(X[:400], y[:400], weight=WEIGHT[:400])
    held_out = [lgb.Dataset(X[400:], y[400:], reference=data)]
    booster = boosting.train(shared, data, **remote, valid_sets=held_out)
    expected = lgb.train(
        shared | own, data, valid_sets=held_out
    )  # on the same data sets, which are unchanged
    kind = lgb.LGBMClassifier if "entropy" in loss else lgb.LGBMRegressor
    fitting = {"sample_weight": WEIGHT[:400], "eval_X": X[400:], "eval_y": y[400:]}
    model = boosting.fit(kind(**shared), X[:400], y[:400], **remote, **fitting)
    boosting.fit(model, X[:400], y[:400], **remote, **fitting)  # a second fit starts afresh
    assert booster.best_iteration == model.best_iteration_ == expected.best_iteration > 1
    for ours in (booster, model):
        same_margins(ours.predict(X, raw_score=True), expected.predict(X, raw_score=True))
    assert b"a-secret" not in pickle.dumps(model)


def test_xgboost_stops_on_a_small_metric_as_on_its_own(client):
    y = SIGNAL * 1e-3
    shared = xgb.XGBRegressor(n_jobs=1, max_depth=2, early_stopping_rounds=3)
    fitting = {"eval_set": [(X[:400], y[:400]), (X[400:], y[400:])], "verbose": False}
    ours = boosting.fit(clone(shared), X[:400], y[:400], client=client, loss="mse", **fitting)
    theirs = shared.fit(X[:400], y[:400], **fitting)
    assert ours.best_iteration == theirs.best_iteration > 1
    assert ours.best_score == pytest.approx(theirs.best_score**2, rel=1e-4)


@pytest.mark.parametrize(
    "model",
    [
        xgb.XGBClassifier(n_estimators=5, n_jobs=1, scale_pos_weight=4, base_score=0.3),
        lgb.LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1, scale_pos_weight=4),
        lgb.LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1, class_weight="balanced"),
    ],
)
def test_the_weights_of_classes_act(client, model):
    y, raw = SIGNAL > 1, {"output_margin" if isinstance(model, xgb.XGBModel) else "raw_score": True}
    ours = boosting.fit(clone(model), X, y, client=client, loss="binary_cross_entropy")
    same_margins(ours.predict(X, **raw), clone(model).fit(X, y).predict(X, **raw))


def test_any_other_loss_starts_near_its_best_constant(client):
    model, y = xgb.XGBRegressor(n_estimators=1, learning_rate=0, n_jobs=1), AMOUNT + 1000
    boosting.fit(model, X, y, client=client, loss="quantile", options={"quantile": 0.8})
    assert np.mean(y <= model.predict(X)) == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize(
    "option", [{"reduction": "mean"}, {"hessian": True}, {"sample_weight": 2}, {"wrt": "x"}]
)
def test_an_option_that_cannot_act_is_refused(client, option):
    with pytest.raises(lossd.InvalidArgument, match=next(iter(option))):
        boosting.xgboost_objective(client, "mse", **option)
