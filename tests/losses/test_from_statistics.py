"""Each row of the manual's table for scoringrules and statsmodels."""

import numpy as np
import pytest
from losses import manual
from losses.driver import close

pytestmark = pytest.mark.external

ROWS = manual.rows("scoringrules and statsmodels")
RANDOM = np.random.default_rng(0)
MEMBERS, TRUTH = RANDOM.normal(size=(40, 9)).round(1), RANDOM.normal(size=40).round(1)  # with ties
MEAN, SPREAD, LEVELS = MEMBERS.mean(1), MEMBERS.std(1), np.linspace(0.1, 0.9, 9)
FORECASTS = [
    *[
        (
            "crps_ensemble",
            lambda score, estimator=estimator: score(TRUTH, MEMBERS, estimator=estimator),
            {"prediction": MEMBERS, "fair": fair},
        )
        for estimator, fair in [("nrg", False), ("qd", False), ("fair", True), ("pwm", True)]
    ],
    ("crps_normal", lambda score: score(TRUTH, MEAN, SPREAD), {"prediction": MEAN, "variance": SPREAD**2}),
    (
        "quantile_score",
        lambda score: score(TRUTH[:, None], MEMBERS, LEVELS).mean(1),
        {"prediction": MEMBERS, "quantiles": LEVELS},
    ),
    (
        "crps_quantile",
        lambda score: score(TRUTH, MEMBERS, LEVELS),
        {"prediction": MEMBERS, "quantiles": LEVELS, "scale": 2},
    ),
]


def test_every_row_is_checked():
    assert {name for name, *_ in FORECASTS} | {"PHReg"} == ROWS.keys()


@pytest.mark.parametrize(("name", "theirs", "fields"), FORECASTS, ids=[it[0] for it in FORECASTS])
def test_forecasts_as_scoringrules(engine, name, theirs, fields):
    import scoringrules

    ours = engine.loss(ROWS[name], **fields, target=TRUTH, reduction="none")
    close(ours.terms, theirs(getattr(scoringrules, name)))


@pytest.mark.parametrize("ties", ["efron", "breslow"])
@pytest.mark.parametrize("distinct", [12, 10**9])
def test_cox_as_statsmodels(engine, ties, distinct):
    from statsmodels.duration.hazard_regression import PHReg

    x, w = RANDOM.normal(size=(300, 3)), RANDOM.normal(size=3)
    time, event = RANDOM.integers(1, distinct, 300), RANDOM.random(300) < 0.7
    model = PHReg(time, x, event, ties=ties)
    fields = {"features": x, "coefficients": w, "time": time, "event": event}
    result = engine.gradient(ROWS["PHReg"], **fields, ties=ties, reduction="sum")
    assert (result.value, result.count) == (pytest.approx(-model.loglike(w), rel=1e-11), event.sum())
    close(result.gradients["coefficients"], -model.score(w))
