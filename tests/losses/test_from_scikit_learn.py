"""Each row of the manual's table for scikit-learn, and the losses that promise SciPy's numbers."""

import numpy as np
import pytest
from losses import manual
from scipy import stats
from scipy.spatial.distance import jensenshannon
from sklearn import metrics

from lossd import InvalidArgument

RANDOM = np.random.default_rng(0)
P, T, WEIGHTS = RANDOM.gamma(2, size=(3, 50))
Q, R = RANDOM.dirichlet(np.ones(4), (2, 50))
LABELS, COUNTS = RANDOM.integers(0, 4, 50), RANDOM.poisson(1, 50)
HOT, YES, GUESSES = np.eye(4)[LABELS], Q[:, 0].copy(), Q.argmax(1)
TWO = np.stack([1 - YES, YES], 1)
ROWS = manual.rows("scikit-learn")


def predicted(name, p, t, their_options=None, **options):
    return name, t, p, their_options or {}, {"prediction": p, "target": t, **options}


def probable(name, q, t, **options):
    return name, t, q, {}, {"probabilities": q, "target": t, **options}


# scikit-learn's name, its two arguments and its options, and our fields. `loss` is the row's other choice.
CHECKS = [
    predicted("mean_squared_error", P, T),
    predicted("root_mean_squared_error", P, T),
    predicted("mean_absolute_error", P, T),
    predicted("mean_pinball_loss", P, T, {"alpha": 0.9}, quantile=0.9),
    predicted("mean_pinball_loss", P, T, {"alpha": 0}, quantile=0),
    predicted("mean_absolute_percentage_error", P, T - 2),
    predicted("mean_squared_log_error", P - 1, T - 1),
    predicted("mean_poisson_deviance", P, COUNTS),
    predicted("mean_gamma_deviance", P, T),
    predicted("mean_tweedie_deviance", P - 2, T - 2, power=0),
    predicted("mean_tweedie_deviance", P, T, {"power": 1.5}),
    *[
        predicted("mean_tweedie_deviance", P, t, {"power": power}, power=power)
        for power, t in [(-1, T - 2), (1, COUNTS), (1.7, COUNTS), (2, T), (3, T)]
    ],
    predicted("hinge_loss", P - 2, LABELS % 2),
    predicted("hinge_loss", Q * 4, LABELS, loss="multiclass_hinge", variant="crammer_singer"),
    probable("log_loss", YES, LABELS % 2),
    probable("log_loss", YES.round(), LABELS % 2, epsilon=np.finfo(float).eps),
    probable("log_loss", Q, LABELS, loss="cross_entropy"),
    probable("brier_score_loss", YES, LABELS % 2),
    probable("brier_score_loss", TWO, LABELS % 2, scale=0.5),
    probable("brier_score_loss", Q, LABELS),
    probable("brier_score_loss", Q, LABELS, target=HOT, axis=1),
    ("zero_one_loss", LABELS, GUESSES, {}, {"predicted_class": GUESSES, "target": LABELS}),
    ("zero_one_loss", LABELS, GUESSES, {}, {"probabilities": Q, "target": LABELS}),
    ("zero_one_loss", LABELS, GUESSES, {}, {"logits": np.log(Q), "target": HOT, "axis": -1}),
    ("hamming_loss", R > 0.2, Q > 0.5, {}, {"probabilities": Q, "target": R > 0.2, "elementwise": True}),
]


def test_every_row_is_checked():
    assert {name for name, *_ in CHECKS} | {"ndcg_score"} == ROWS.keys()


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check[0])
def test_the_row_is_true(engine, check):
    name, truth, output, options, fields = check
    fields = {"loss": ROWS[name], "sample_weight": WEIGHTS} | fields
    theirs = getattr(metrics, name)(truth, output, sample_weight=WEIGHTS, **options)
    assert engine.loss(fields.pop("loss"), **fields).value == pytest.approx(theirs, rel=1e-12)


def test_ndcg_of_plain_gains(engine):
    ours = engine.loss(ROWS["ndcg_score"], prediction=Q, target=np.log2(1 + R), sample_weight=WEIGHTS)
    assert 1 - ours.value == pytest.approx(metrics.ndcg_score(R, Q, sample_weight=WEIGHTS))


def test_rmse_takes_one_root_of_all_columns(engine):
    columns = [
        engine.loss("rmse", prediction=q.copy(), target=r.copy()).value for q, r in zip(Q.T, R.T, strict=True)
    ]
    assert metrics.root_mean_squared_error(R, Q) == pytest.approx(np.mean(columns))
    assert engine.loss("rmse", prediction=Q, target=R).value == pytest.approx(
        metrics.mean_squared_error(R, Q) ** 0.5
    )


def test_mape_refuses_a_target_of_0(engine):
    assert metrics.mean_absolute_percentage_error([0], [1]) > 1e15
    with pytest.raises(InvalidArgument, match="not 0"):
        engine.loss("mape", prediction=[1], target=[0])


def test_divergences_as_scipy(engine):
    for loss, fields, expected in [
        ("entropy", {}, stats.entropy(Q, axis=1)),
        ("kl_divergence", {"target": R}, stats.entropy(R, Q, axis=1)),
        ("js_divergence", {"target": R}, jensenshannon(Q, R, axis=1) ** 2),
    ]:
        np.testing.assert_allclose(
            engine.loss(loss, probabilities=Q, **fields, reduction="none").terms, expected, 1e-12
        )
