"""The boosters' own objectives and metrics, against the same through the service."""

import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from sklearn import metrics
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_wine, make_friedman1
from threadpoolctl import threadpool_limits

import lossd
from lossd import boosting

pytestmark = [pytest.mark.external, pytest.mark.filterwarnings("ignore:Cannot compute class probabilities")]

XGB = {"n_jobs": 1, "max_depth": 4}
LGB = {"num_threads": 1, "verbose": -1, "boost_from_average": False}
TASKS = [
    (load_breast_cancer, "binary_cross_entropy"),
    (load_breast_cancer, "logistic"),
    (load_wine, "cross_entropy"),
]


@pytest.fixture(scope="module")
def client(server):
    with lossd.Client(server.grpc) as connected, threadpool_limits(1):  # idle OpenMP threads spin
        yield connected


def weighted(load):
    x, y = load(return_X_y=True)
    return x, y, np.random.default_rng(0).uniform(0.5, 3, len(y))


@pytest.mark.parametrize(("load", "loss"), TASKS)
def test_xgboost_classifies_as_with_its_own_objective(client, load, loss):
    x, y, weight = weighted(load)
    data, several = xgb.DMatrix(x, y, weight=weight), y.max() > 1
    shared = (
        XGB
        | {"base_score": 0.5}
        | ({"objective": "multi:softprob", "num_class": 3} if several else {"objective": "binary:logistic"})
    )
    theirs, ours = {}, {}
    expected = xgb.train(shared, data, 10, evals=[(data, "train")], evals_result=theirs, verbose_eval=False)
    objective, metric = boosting.xgboost_objective(client, loss), boosting.xgboost_metric(client, loss)
    model = xgb.train(
        shared,
        data,
        10,
        obj=objective,
        custom_metric=metric,
        evals=[(data, "train")],
        evals_result=ours,
        verbose_eval=False,
    )
    np.testing.assert_allclose(model.predict(data), expected.predict(data), atol=1e-5)
    np.testing.assert_allclose(
        ours["train"][loss], theirs["train"]["mlogloss" if several else "logloss"], atol=1e-5
    )

    estimator = clone(
        xgb.XGBClassifier(objective=objective, eval_metric=metric, n_estimators=10, base_score=0.5, **XGB)
    )
    estimator.fit(
        x, y, sample_weight=weight, eval_set=[(x, y)], sample_weight_eval_set=[weight], verbose=False
    )
    np.testing.assert_allclose(estimator.get_booster().predict(data), expected.predict(data), atol=1e-5)
    np.testing.assert_allclose(estimator.evals_result()["validation_0"][loss], ours["train"][loss], atol=1e-5)


@pytest.mark.parametrize(("load", "loss"), TASKS)
def test_lightgbm_classifies_as_with_its_own_objective(client, load, loss):
    x, y, weight = weighted(load)
    own = {"objective": "multiclass", "num_class": 3} if y.max() > 1 else {"objective": "binary"}

    def train(parameters, metric=None):
        data, record = lgb.Dataset(x, y, weight=weight), {}
        model = lgb.train(
            parameters, data, 10, [data], feval=metric, callbacks=[lgb.record_evaluation(record)]
        )
        return model.predict(x, raw_score=True), *record["training"].values()

    expected, curve = train(LGB | own)
    objective, metric = boosting.lightgbm_objective(client, loss), boosting.lightgbm_metric(client, loss)
    margins, ours = train(LGB | own | {"objective": objective}, metric)
    np.testing.assert_allclose(margins, expected, atol=1e-5)
    np.testing.assert_allclose(ours, curve, 1e-5)

    estimator = clone(lgb.LGBMClassifier(objective=objective, n_estimators=10, **LGB))
    estimator.fit(
        x, y, sample_weight=weight, eval_X=x, eval_y=y, eval_sample_weight=[weight], eval_metric=metric
    )
    np.testing.assert_allclose(estimator.predict(x, raw_score=True), expected, atol=1e-5)
    np.testing.assert_allclose(next(iter(estimator.evals_result_.values()))[loss], curve, 1e-5)


def regressor(library, client, loss, **options):
    if library == "xgboost":
        return xgb.XGBRegressor(
            objective=boosting.xgboost_objective(client, loss, **options), n_estimators=60, **XGB
        )
    return lgb.LGBMRegressor(
        objective=boosting.lightgbm_objective(client, loss, **options), n_estimators=100, **LGB
    )


LIBRARIES = pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
X, Y = make_friedman1(2000, noise=1, random_state=0)


@LIBRARIES
@pytest.mark.parametrize("unit", [0.01, 1, 1e5])
@pytest.mark.parametrize("loss", ["huber", "mae", "log_cosh", "mape"])
def test_flat_losses_learn_targets_of_any_size(client, library, loss, unit):
    y = (Y + 50) * unit
    model = regressor(library, client, loss).fit(X[:1500], y[:1500])
    assert metrics.r2_score(y[1500:], model.predict(X[1500:])) > 0.8


@LIBRARIES
@pytest.mark.parametrize("quantile", [0.1, 0.5, 0.9])
def test_quantiles_are_learnt_nearly_as_well_as_by_the_booster_itself(client, library, quantile):
    ours = regressor(library, client, "quantile", quantile=quantile)
    own = {
        "xgboost": {"objective": "reg:quantileerror", "quantile_alpha": quantile},
        "lightgbm": {"objective": "quantile", "alpha": quantile, "boost_from_average": True},
    }
    models = ours, clone(ours).set_params(**own[library])
    predictions = [model.fit(X[:1500], Y[:1500]).predict(X[1500:]) for model in models]
    losses = [metrics.mean_pinball_loss(Y[1500:], it, alpha=quantile) for it in predictions]
    assert losses[0] < 1.25 * losses[1]  # theirs also starts at the quantile, and refits each leaf


@LIBRARIES
@pytest.mark.parametrize("loss", ["poisson", "gamma", "tweedie"])
def test_a_log_link_reaches_large_means_from_0(client, library, loss):
    y = np.exp(Y / 10 + 8)
    model = regressor(library, client, loss).fit(X[:1500], y[:1500])
    assert metrics.r2_score(np.log(y[1500:]), model.predict(X[1500:])) > 0.8


@LIBRARIES
@pytest.mark.parametrize("loss", ["hinge", "focal", "exponential"])
def test_other_binary_losses_learn(client, library, loss):
    y = np.median(Y) < Y
    model = regressor(library, client, loss).fit(X[:1500], y[:1500])
    assert np.mean((model.predict(X[1500:]) > 0) == y[1500:]) > 0.85


@pytest.mark.parametrize(
    ("loss", "options"), [("multiclass_focal", {}), ("multiclass_hinge", {"variant": "crammer_singer"})]
)
def test_losses_with_no_hessian_learn(client, loss, options):
    y = np.digitize(Y, np.quantile(Y, [1 / 3, 2 / 3]))
    model = xgb.XGBClassifier(
        objective=boosting.xgboost_objective(client, loss, **options), n_estimators=60, **XGB
    )
    assert model.fit(X[:1500], y[:1500]).score(X[1500:], y[1500:]) > 0.72


def test_derivatives_are_per_row_and_weighted(client, monkeypatch):
    monkeypatch.setattr(boosting.callbacks, "_ELEMENTS_A_CALL", 2)
    arguments = np.array([0, 0, np.nan]), np.array([0.5, -4, 1]), np.array([2, 3, 0])
    gradient, hessian = boosting.xgboost_objective(client, "huber", curvature="exact")(*arguments)
    assert (gradient.tolist(), hessian.tolist()) == ([1, -3, 0], [2, 0, 0])
    gradient, hessian = boosting.xgboost_objective(client, "huber")(*arguments)
    assert gradient.tolist() == [1, -3, 0] and hessian[0] == 2 and hessian[1] > hessian[2] == 0


def test_xgboost_fits_several_targets(client):
    data = xgb.DMatrix(X, np.stack([Y, -2 * Y], 1))
    shared = XGB | {"base_score": 0}
    ours = xgb.train(shared, data, 5, obj=boosting.xgboost_objective(client, "mse", scale=0.5))
    np.testing.assert_allclose(ours.predict(data), xgb.train(shared, data, 5).predict(data), 1e-5)


def test_a_metric_beside_a_built_in_objective_takes_its_probabilities(client):
    x, y, _ = weighted(load_wine)
    metric = boosting.xgboost_metric(client, "brier", output="probabilities")
    model = xgb.XGBClassifier(n_estimators=3, eval_metric=metric, **XGB).fit(
        x, y, eval_set=[(x, y)], verbose=False
    )
    expected = metrics.brier_score_loss(y, model.predict_proba(x))
    assert model.evals_result()["validation_0"]["brier"][-1] == pytest.approx(expected, abs=1e-6)


def test_what_a_booster_cannot_use_is_refused(client):
    for loss, message in {"brier": "raw margins", "rmse": "train with `mse`"}.items():
        with pytest.raises(lossd.InvalidArgument, match=message):
            boosting.lightgbm_objective(client, loss)
    with pytest.raises(lossd.InvalidArgument, match="binary_cross_entropy"):
        boosting.lightgbm_objective(client, "cross_entropy")(np.array([0, 1]), np.zeros(2))
