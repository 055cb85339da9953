"""The losses that promise scikit-learn's or SciPy's numbers. torch's are among the references."""

import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import jensenshannon
from sklearn import metrics

RANDOM = np.random.default_rng(0)
P, T, WEIGHTS = RANDOM.gamma(2, size=(3, 50))
Q, R = RANDOM.dirichlet(np.ones(4), (2, 50))
LABELS, COUNTS = RANDOM.integers(0, 4, 50), RANDOM.poisson(1, 50)


@pytest.mark.parametrize(
    ("loss", "theirs", "options", "their_options", "p", "t"),
    [
        ("mse", metrics.mean_squared_error, {}, {}, P, T),
        ("rmse", metrics.root_mean_squared_error, {}, {}, P, T),
        ("mae", metrics.mean_absolute_error, {}, {}, P, T),
        ("quantile", metrics.mean_pinball_loss, {"quantile": 0.9}, {"alpha": 0.9}, P, T),
        ("quantile", metrics.mean_pinball_loss, {"quantile": 0}, {"alpha": 0}, P, T),
        ("mape", metrics.mean_absolute_percentage_error, {}, {}, P, T - 2),
        ("msle", metrics.mean_squared_log_error, {}, {}, P - 1, T - 1),
        ("poisson", metrics.mean_poisson_deviance, {}, {}, P, COUNTS),
        ("gamma", metrics.mean_gamma_deviance, {}, {}, P, T),
        *[
            ("tweedie", metrics.mean_tweedie_deviance, {"power": power}, {"power": power}, p, t)
            for power, p, t in [
                (-1, P, T - 2),
                (0, P - 2, T - 2),
                (1, P, COUNTS),
                (1.7, P, COUNTS),
                (2, P, T),
                (3, P, T),
            ]
        ],
        ("hinge", metrics.hinge_loss, {}, {}, P - 2, LABELS % 2),
        ("multiclass_hinge", metrics.hinge_loss, {"variant": "crammer_singer"}, {}, Q * 4, LABELS),
    ],
)
def test_predictions_as_scikit_learn(engine, loss, theirs, options, their_options, p, t):
    ours = engine.loss(loss, prediction=p, target=t, sample_weight=WEIGHTS, **options)
    assert ours.value == pytest.approx(theirs(t, p, sample_weight=WEIGHTS, **their_options), rel=1e-12)


@pytest.mark.parametrize(
    ("loss", "theirs", "q", "t"),
    [
        ("cross_entropy", metrics.log_loss, Q, LABELS),
        ("binary_cross_entropy", metrics.log_loss, Q[:, 0].copy(), LABELS % 2),
        ("brier", metrics.brier_score_loss, Q, LABELS),
        ("brier", metrics.brier_score_loss, Q[:, 0].copy(), LABELS % 2),
        ("zero_one", lambda t, q, **rest: metrics.zero_one_loss(t, q.argmax(1), **rest), Q, LABELS),
    ],
)
def test_probabilities_as_scikit_learn(engine, loss, theirs, q, t):
    ours = engine.loss(loss, probabilities=q, target=t, sample_weight=WEIGHTS)
    assert ours.value == pytest.approx(theirs(t, q, sample_weight=WEIGHTS), rel=1e-12)


def test_divergences_as_scipy(engine):
    for loss, fields, expected in [
        ("entropy", {}, stats.entropy(Q, axis=1)),
        ("kl_divergence", {"target": R}, stats.entropy(R, Q, axis=1)),
        ("js_divergence", {"target": R}, jensenshannon(Q, R, axis=1) ** 2),
    ]:
        np.testing.assert_allclose(
            engine.loss(loss, probabilities=Q, **fields, reduction="none").terms, expected, 1e-12
        )
