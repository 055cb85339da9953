"""Each row of the manual's table for Keras, which runs on torch here and computes in float32."""

import importlib

import numpy as np
import pytest
from losses import manual

pytestmark = pytest.mark.external

ROWS = manual.rows("Keras")
_RANDOM = np.random.default_rng(0)
X, Y = _RANDOM.normal(size=(2, 6, 4))
P, T = np.exp(X), np.exp(Y)
Q, R = P / P.sum(1, keepdims=True), T / T.sum(1, keepdims=True)
LABELS, BITS, WEIGHTS = Y.argmax(1), (Y > 0) * 1.0, T[:, 0].copy()
HOT, SURE = np.eye(4)[LABELS], np.eye(4)[X.argmax(1)]
STEPS, TRANSCRIPTS = _RANDOM.normal(size=(2, 5, 4)), np.array([[1, 1], [3, 0]])
LOGITS = {"from_logits": True}

# Keras's name, its options, y_true and y_pred, our fields, and what turns our value into theirs.
CHECKS = [
    ("MeanSquaredError", {}, Y, X, {"prediction": X, "target": Y}),
    ("MeanAbsoluteError", {}, Y, X, {"prediction": X, "target": Y}),
    ("MeanAbsolutePercentageError", {}, Y, X, {"prediction": X, "target": Y, "scale": 100}),
    ("MeanSquaredLogarithmicError", {}, T, X, {"prediction": X.clip(1e-7), "target": T}),
    ("Huber", {}, Y, X, {"prediction": X, "target": Y}),
    ("LogCosh", {}, Y, X, {"prediction": X, "target": Y}),
    ("Poisson", {}, T, P, {"prediction": P, "target": T}, lambda it: it / 2 + (T - T * Y).mean()),
    ("BinaryCrossentropy", LOGITS, BITS, X, {"logits": X, "target": BITS}),
    (
        "BinaryCrossentropy",
        {},
        BITS,
        Q * BITS[::-1],
        {"probabilities": Q * BITS[::-1], "target": BITS, "epsilon": 1e-7},
    ),
    ("CategoricalCrossentropy", LOGITS, R, X, {"logits": X, "target": R}),
    ("CategoricalCrossentropy", {}, R, P, {"probabilities": Q, "target": R}),
    ("CategoricalCrossentropy", {}, R, SURE, {"probabilities": SURE, "target": R, "epsilon": 1e-7}),
    ("SparseCategoricalCrossentropy", {}, LABELS, Q, {"probabilities": Q, "target": LABELS}),
    (
        "SparseCategoricalCrossentropy",
        LOGITS | {"ignore_class": int(LABELS[0])},
        LABELS,
        X,
        {"logits": X, "target": LABELS, "ignore_index": int(LABELS[0])},
    ),
    ("BinaryFocalCrossentropy", LOGITS, BITS, X, {"logits": X, "target": BITS}),
    (
        "BinaryFocalCrossentropy",
        LOGITS | {"apply_class_balancing": True},
        BITS,
        X,
        {"logits": X, "target": BITS, "alpha": 0.25},
    ),
    ("CategoricalFocalCrossentropy", LOGITS, HOT, X, {"logits": X, "target": LABELS, "scale": 0.25}),
    ("KLDivergence", {}, R, Q, {"probabilities": Q, "target": R}),
    ("KLDivergence", {}, R, SURE, {"probabilities": SURE, "target": R, "epsilon": 1e-7}),
    ("Hinge", {}, BITS, X, {"prediction": X, "target": BITS}),
    ("SquaredHinge", {}, BITS, X, {"prediction": X, "target": BITS, "squared": True}),
    (
        "CategoricalHinge",
        {},
        HOT,
        X - 1,
        {"prediction": np.where(HOT, X - 1, (X - 1).clip(0)), "target": LABELS, "variant": "crammer_singer"},
    ),
    ("CosineSimilarity", {}, Y, X, {"prediction": X, "target": Y}, lambda it: it - 1),
    ("Dice", {}, BITS, Q, {"probabilities": Q[None], "target": BITS[None], "smooth": 0}),
    (
        "Tversky",
        {"alpha": 0.3, "beta": 0.7},
        BITS,
        Q,
        {"probabilities": Q[None], "target": BITS[None], "smooth": 0, "alpha": 0.3, "beta": 0.7},
    ),
    (
        "CTC",
        {},
        TRANSCRIPTS,
        STEPS,
        {"logits": STEPS, "target": TRANSCRIPTS, "input_lengths": [5, 5], "target_lengths": [2, 1]},
    ),
]


@pytest.fixture(scope="module")
def keras(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "torch")
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        return importlib.import_module("keras")


def test_every_row_is_checked():
    assert {name for name, *_ in CHECKS} == ROWS.keys()


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check[0])
def test_the_row_is_true(engine, keras, check):
    name, options, y_true, y_pred, fields, *turned = check
    ours = engine.loss(ROWS[name], **fields).value
    theirs = getattr(keras.losses, name)(**options)(y_true, y_pred).item()
    assert (turned[0](ours) if turned else ours) == pytest.approx(theirs, rel=1e-5)


def test_the_weighted_reductions(engine, keras):
    ours = engine.loss("mse", prediction=X, target=Y, sample_weight=WEIGHTS)
    usual, weighted = (
        keras.losses.MeanSquaredError(**it)(Y, X, WEIGHTS).item()
        for it in ({}, {"reduction": "mean_with_sample_weight"})
    )
    assert (ours.sum / X.size, ours.value) == pytest.approx((usual, weighted), rel=1e-5)
