"""Doing what an error advises gives the right result."""

import math
import re

import numpy as np
import pytest
from pytest import approx

from lossd import InvalidArgument, NotFound
from lossd_service.engine import catalogue
from lossd_service.losses import LOSSES
from lossd_service.losses.aliases import FIELD_ALIASES, LOSS_ALIASES

LOG_2, EVEN = math.log(2), [[0.0, 0.0]]
FORECASTS = {"probabilities": [[0.4, 0.3, 0.3], [0.6, 0.3, 0.1]], "target": [[1, 0, 0], [0, 1, 0]]}
IMAGE = {"logits": np.zeros((1, 2, 3, 4)), "target": np.zeros((1, 3, 4))}

# A refused call, words of its error, what they advise (None drops a field), and the value then.
ADVICE = [
    ("zero_one", FORECASTS, "`axis`", {"axis": -1}, 1 / 2),
    ("zero_one", FORECASTS, "`elementwise=true`", {"elementwise": True}, 3 / 6),
    ("brier", FORECASTS, "`axis`", {"axis": -1}, (0.54 + 0.86) / 2),
    ("brier", FORECASTS, "`elementwise=true`", {"elementwise": True}, (0.54 + 0.86) / 6),
    (
        "zero_one",
        {"prediction": [2, 1, 0], "target": [2, 0, 1]},
        "`predicted_class`",
        {"prediction": None, "predicted_class": [2, 1, 0]},
        2 / 3,
    ),
    (
        "zero_one",
        {"predicted_class": [2, 1, 0], "target": [2, -100, 1]},
        "`ignore_index`",
        {"ignore_index": -100},
        1 / 2,
    ),
    (
        "dice",
        {"probabilities": [[1, 1, 0.3]], "target": [[1, 0, 255]]},
        "`ignore_index`",
        {"ignore_index": 255},
        1 / 4,
    ),
    (
        "cross_entropy",
        {"probabilities": [[2, 2]], "target": [0]},
        "send raw scores as `logits`",
        {"probabilities": None, "logits": [[2, 2]]},
        LOG_2,
    ),
    (
        "cross_entropy",
        {"logits": [*EVEN, [9, 0]], "target": [[1, 0], [0, 1]], "ignore_index": 1},
        "`sample_weight`",
        {"ignore_index": None, "sample_weight": [1, 0]},
        LOG_2,
    ),
    ("cross_entropy", IMAGE, "1 for NCHW", {"axis": 1}, LOG_2),
    ("cross_entropy", IMAGE | {"axis": -1}, "would fit axis=1", {"axis": 1}, LOG_2),
    (
        "cross_entropy",
        {"logits": [[0], [0]], "target": [0, 1]},
        "`binary_cross_entropy`",
        {"loss": "binary_cross_entropy"},
        LOG_2,
    ),
    (
        "cross_entropy",
        {"logits": EVEN, "probabilities": [[0.5, 0.5]], "target": [0]},
        "give one of them",
        {"logits": None},
        LOG_2,
    ),
    (
        "brier",
        {"probabilities": [[0.5, 0.5]], "target": [0], "elementwise": True},
        "leave it out",
        {"elementwise": None},
        0.5,
    ),
    (
        "logistic",
        {"probabilities": [0.5], "target": [1]},
        "`binary_cross_entropy`",
        {"loss": "binary_cross_entropy"},
        LOG_2,
    ),
    (
        "softmax_loss",
        {"probabilities": [[0.5, 0.5]], "target": [0]},
        "`multinomial_logistic`",
        {"loss": "multinomial_logistic"},
        LOG_2,
    ),
    (
        "multinomial_logistic",
        {"logits": EVEN, "target": [0]},
        "`softmax_loss`",
        {"loss": "softmax_loss"},
        LOG_2,
    ),
    ("mse", {"y_pred": [3], "target": [1]}, "use `prediction`", {"y_pred": None, "prediction": [3]}, 4),
    ("mse", {"predicton": [3], "target": [1]}, "`prediction`?", {"predicton": None, "prediction": [3]}, 4),
    (
        "multiclass_hinge",
        {"prediction": EVEN, "target": [0]},
        "`crammer_singer`",
        {"variant": "crammer_singer"},
        1,
    ),
    (
        "ctc",
        {"logits": EVEN * 3, "target": [1, 1], "input_lengths": 2, "target_lengths": 2},
        "a blank between repeats",
        {"input_lengths": 3},
        3 * LOG_2,
    ),
    (
        "ctc",
        {"logits": EVEN * 2, "target": [1, 1], "input_lengths": 2, "target_lengths": 2},
        "`zero_infinity`",
        {"zero_infinity": True},
        0,
    ),
    (
        "cox",
        {"prediction": [0, 0], "target": [1, 2]},
        "`time`, and `event`",
        {"target": None, "time": [1, 2], "event": [1, 0]},
        LOG_2,
    ),
]


@pytest.mark.parametrize(
    ("loss", "fields", "words", "change", "value"), ADVICE, ids=[f"{it[0]}: {it[2]}" for it in ADVICE]
)
def test_the_advice_works(engine, loss, fields, words, change, value):
    with pytest.raises(InvalidArgument, match=re.escape(words)):
        engine.loss(loss, **fields)
    mended = {name: it for name, it in ({"loss": loss} | fields | change).items() if it is not None}
    assert engine.loss(mended.pop("loss"), **mended).value == approx(value)


@pytest.mark.parametrize("advised", ["hinge", "logistic"])
def test_the_losses_advised_for_zero_one_s_gradient_have_one(engine, advised):
    with pytest.raises(InvalidArgument, match=f"`{advised}`"):
        engine.gradient("zero_one", logits=[0.5], target=[1])
    assert catalogue.describe(advised)["differentiable"]


def test_every_name_that_an_alias_advises_exists():
    def fields(name):
        about = catalogue.describe(name)
        return {each["name"] for each in (*about["inputs"], *about["options"])}

    for advice in set(LOSS_ALIASES.values()):
        named = set(re.findall(r"`(\w+)`", advice))
        losses = named & LOSSES.keys()
        assert named - losses <= set().union(*map(fields, losses)), advice
    assert {name for names in FIELD_ALIASES.values() for name in names} <= set().union(*map(fields, LOSSES))


@pytest.mark.parametrize("name", ["ndcg", "ece", "ppo", "auc"])
def test_an_unrelated_loss_is_not_suggested(name):
    try:
        said = catalogue.describe(name)["name"]
    except NotFound as error:
        said = error.message
    assert not re.search("`(dice|dpo|mae|mape|ctc)`", said)


def test_probabilities_that_miss_1_show_their_sum(engine):
    with pytest.raises(InvalidArgument, match=r"probabilities\[1\] does not sum to 1.* 0\.75"):
        engine.loss("brier", probabilities=[[0.5, 0.5], [0.5, 0.25]], target=[0, 1])
