"""The rules that docs/losses.md states, one by one."""

import itertools
import math

import known_answers
import numpy as np
import pytest
import torch
from losses import references
from losses.driver import close, same
from pytest import approx

from lossd import DeadlineExceeded, InvalidArgument
from lossd_service.losses import LOSSES, lattice, pairs

INF, NAN = math.inf, math.nan
Z = [[0.68, -0.8, 0.75]]
CTC = {
    "logits": np.zeros((2, 3, 4)),
    "target": [[1, 2], [3, 0]],
    "input_lengths": [3, 3],
    "target_lengths": [2, 1],
}
PAIR = {"prediction": [1, 2], "target": [1, 2]}


@pytest.mark.parametrize("vector", [it for it in known_answers.params() if "ragged" not in it.id])
def test_known_answers(engine, vector):
    known_answers.check(
        vector, *engine.together([(vector["loss"], known_answers.wants_gradient(vector), vector["request"])])
    )


def test_the_tutorials_example_is_label_0_s_loss(engine):
    assert engine.loss("cross_entropy", logits=Z, target=[2]).value == approx(0.762973, abs=5e-7)
    assert engine.loss("cross_entropy", logits=Z, target=[0]).value == approx(0.832973, abs=5e-7)


def test_cross_entropy_is_entropy_plus_divergence_and_not_symmetric(engine):
    t, q = [0.7, 0.2, 0.1], [0.3, 0.3, 0.4]
    cross = engine.loss("cross_entropy", probabilities=q, target=t).value
    parts = engine.loss("entropy", probabilities=t), engine.loss("kl_divergence", probabilities=q, target=t)
    assert cross == approx(sum(it.value for it in parts))
    assert abs(cross - engine.loss("cross_entropy", probabilities=t, target=q).value) > 0.3
    assert engine.loss("kl_divergence", probabilities=t, target=t).value == 0


def test_the_fused_softmax_loss_stays_exact_where_two_steps_underflow(engine):
    assert engine.loss("softmax_loss", logits=[[0, 800]], target=[0]).value == 800
    two_steps = engine.loss("multinomial_logistic", probabilities=[[math.exp(-800), 1]], target=[0])
    assert two_steps.value == approx(-math.log(1e-20))


def test_three_names_for_the_binary_log_loss(engine):
    z, t = [-3.0, 0.5, 40.0], [1, 0, 1]
    binary = engine.loss("binary_cross_entropy", logits=z, target=t, reduction="none").terms
    two_classes = engine.loss("cross_entropy", logits=[[0, it] for it in z], target=t, reduction="none")
    np.testing.assert_allclose(two_classes.terms, binary, 1e-14)
    np.testing.assert_allclose(
        engine.loss("logistic", logits=z, target=t, reduction="none").terms, binary, 1e-14
    )


@pytest.mark.parametrize("loss", ["hinge", "exponential", "zero_one"])
def test_the_negative_class_is_0_or_minus_1(engine, loss):
    same(*(engine.loss(loss, prediction=[0.3, -2], target=[it, it]) for it in (0, -1)))


def test_a_batch_axis_or_a_trailing_1_is_optional(engine):
    for logits, target in itertools.product((Z, Z[0]), ([2], 2)):
        assert engine.loss("cross_entropy", logits=logits, target=target).value == approx(0.762973, abs=5e-7)
    assert engine.loss("cross_entropy", logits=Z, target=[[2]]).count == 1
    assert engine.gradient("mse", prediction=3, target=1).gradients["prediction"].shape == ()
    assert engine.loss("mse", prediction=[1, 2], target=[[0], [0]], reduction="none").terms.tolist() == [1, 4]
    assert engine.loss("zero_one", probabilities=[[0.5], [0.6]], target=[1, 1]).value == 0.5


def test_probabilities_are_used_as_given(engine):
    assert engine.loss("cross_entropy", probabilities=[0.5, 0.54], target=0).value == approx(math.log(2))


def test_of_tied_maxima_the_first_counts(engine):
    assert engine.loss(
        "zero_one", logits=[[1, 1], [1, 1]], target=[0, 1], reduction="none"
    ).terms.tolist() == [0, 1]
    result = engine.gradient("multiclass_hinge", prediction=[[0, 2, 2]], target=[0], variant="crammer_singer")
    assert result.gradients["prediction"].tolist() == [[-1, 1, 0]]


@pytest.mark.parametrize("ignored", [-100, 255, 1])
def test_ignore_index_gives_weight_0(engine, ignored):
    result = engine.gradient(
        "cross_entropy", logits=[Z[0], [NAN] * 3], target=[2, ignored], ignore_index=ignored
    )
    assert (result.value, result.count) == (approx(0.762973, abs=5e-7), 1)
    assert not result.gradients["logits"][1].any()
    assert engine.loss("brier", probabilities=[0.5, 0.9], target=[0, 255], ignore_index=255).value == 0.25


def test_pos_weight_is_per_column(engine):
    result = engine.loss(
        "binary_cross_entropy",
        logits=np.zeros((2, 2)),
        target=[[1, 1], [0, 1]],
        pos_weight=[2, 3],
        reduction="none",
    )
    close(result.terms / math.log(2), [[2, 3], [1, 3]])


@pytest.mark.parametrize(("normalization", "count"), [("valid", 11), ("full", 12), ("batch_size", 2)])
def test_normalization_picks_the_count(engine, normalization, count):
    target = np.zeros((2, 3, 2))
    target[0, 0, 0] = -100
    for loss, logits in {"softmax_loss": np.zeros((2, 2, 3, 2)), "sigmoid_cross_entropy": 0 * target}.items():
        result = engine.loss(loss, logits=logits, target=target, normalization=normalization)
        assert (result.count, result.value) == (count, approx(11 * math.log(2) / count))


@pytest.mark.parametrize("rows", [2, 3000])
def test_dice_leaves_out_ignored_pixels_whatever_they_hold(engine, rows):
    random = np.random.default_rng(0)
    logits, target = random.normal(size=(rows, 3, 5)), random.integers(0, 3, (rows, 5))
    expected = engine.gradient("dice", logits=logits[..., :3].copy(), target=target[:, :3].copy(), axis=1)
    logits[..., 3], logits[..., 4], target[:, 3:] = NAN, -INF, 255
    result = engine.gradient("dice", logits=logits, target=target, axis=1, ignore_index=255)
    assert result.value == approx(expected.value, rel=1e-12)
    close(result.gradients["logits"], np.pad(expected.gradients["logits"], [(0, 0), (0, 0), (0, 2)]))
    logits[1, 2, 1] = NAN
    with pytest.raises(InvalidArgument, match=r"^logits\[1, 2, 1\] is NaN"):
        engine.loss("dice", logits=logits, target=target, axis=1, ignore_index=255)


@pytest.mark.parametrize("rows", [2, 9000])
@pytest.mark.parametrize("first", ["logits", "probabilities"])
def test_dice_leaves_out_a_mask_s_ignored_pixels(engine, first, rows):
    output, target = np.random.default_rng(0).random((2, rows, 5))
    expected = engine.gradient("dice", **{first: output[:, :3].copy()}, target=target[:, :3].copy())
    output[:, 3], target[:, 3:] = NAN, 255
    result = engine.gradient("dice", **{first: output}, target=target, ignore_index=255)
    assert result.value == approx(expected.value, rel=1e-12)
    close(result.gradients[first], np.pad(expected.gradients[first], [(0, 0), (0, 2)]))


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (70, 3, 20, 10)])
@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("loss", ["dice", "brier", "zero_one"])
def test_one_hot_rows_along_an_axis_are_their_labels(engine, loss, axis, shape):
    scores, truth = np.random.default_rng(0).random((2, *shape))
    fields = {"probabilities": scores / scores.sum(axis, keepdims=True), "axis": axis, "reduction": "none"}
    call = engine.loss if loss == "zero_one" else engine.gradient
    hot = truth == truth.max(axis, keepdims=True)
    same(call(loss, **fields, target=hot), call(loss, **fields, target=truth.argmax(axis)))


def test_ctc_sums_every_alignment(engine):
    logits = np.random.default_rng(0).normal(size=(4, 3))
    logits[2, 2] = -INF
    q = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    for target in ([1, 2], [1, 1], [2], []):
        paths = [
            path
            for path in itertools.product(range(3), repeat=4)
            if [label for label, _ in itertools.groupby(path) if label] == target
        ]
        chances = np.array([q[range(4), path].prod() for path in paths])
        result = engine.gradient(
            "ctc", logits=logits, target=target, input_lengths=4, target_lengths=len(target)
        )
        assert result.value == approx(-math.log(chances.sum()))
        close(result.gradients["logits"], q - np.tensordot(chances, np.eye(3)[paths], 1) / chances.sum())


@pytest.mark.parametrize("stepwise", [False, True])
def test_long_ctc_sequences_keep_their_digits_in_float32(engine, monkeypatch, stepwise):
    monkeypatch.setattr(lattice, "_LONG", 0 if stepwise else 1 << 30)
    monkeypatch.setattr(lattice, "_WIDE", 0)
    random = np.random.default_rng(0)
    fields = {
        "logits": 3 * random.standard_normal((5, 600, 30), np.float32),
        "target": random.integers(1, 30, (5, 120)),
        "input_lengths": np.array([600, 333, 1, 0, 599]),
        "target_lengths": np.array([120, 7, 1, 0, 0]),
    }
    result = engine.gradient("ctc", **fields, reduction="none")
    tensors = {name: torch.from_numpy(it) for name, it in fields.items()}
    tensors["logits"] = tensors["logits"].double().requires_grad_()
    terms = references.ctc(**tensors)
    close(result.terms, terms.detach(), 2e-7)
    close(result.gradients["logits"], torch.autograd.grad(terms.sum(), tensors["logits"])[0], 1e-6)


def test_ctc_on_20000_even_steps_counts_its_alignments(engine):
    fields = {"target": [1, 2, 3, 4, 1], "input_lengths": 20_000, "target_lengths": 5}
    result = engine.gradient("ctc", logits=np.zeros((20_000, 5), np.float32), **fields)
    assert result.value == approx(20_000 * math.log(5) - math.log(math.comb(20_005, 10)), rel=1e-10)
    # Of the alignments, those that start with a blank are the alignments of one step less.
    blank = math.comb(20_004, 10) / math.comb(20_005, 10)
    close(result.gradients["logits"][0], 0.2 - np.array([blank, 1 - blank, 0, 0, 0]), 1e-6)


@pytest.mark.parametrize("symmetric", [False, True])
def test_info_nce_is_the_same_in_strips_kept_or_not(engine, monkeypatch, symmetric):
    left, right = np.random.default_rng(0).normal(size=(2, 200, 8))
    fields = {"left": left, "right": right, "symmetric": symmetric, "sample_weight": np.arange(200) % 7}
    whole = engine.gradient("info_nce", **fields, reduction="none")
    monkeypatch.setattr(pairs, "_STRIP", 1)
    monkeypatch.setattr(pairs, "_KEPT", 200 * 100)
    same(engine.gradient("info_nce", **fields, reduction="none"), whole)


@pytest.mark.parametrize(
    ("loss", "module", "fields"),
    [
        ("info_nce", pairs, {"left": np.ones((6000, 2)), "right": np.ones((6000, 2))}),
        (
            "ctc",
            lattice,
            {
                "logits": np.zeros((2000, 3)),
                "target": np.resize([1, 2], 500),
                "input_lengths": 2000,
                "target_lengths": 500,
            },
        ),
    ],
    ids=["info_nce", "ctc"],
)
def test_a_long_single_block_can_be_stopped_midway(engine, monkeypatch, loss, module, fields):
    passed = []

    def checkpoint():
        passed.append(None)
        if len(passed) == 4:
            raise DeadlineExceeded("too late")

    monkeypatch.setattr(module, "checkpoint", checkpoint)
    with pytest.raises(DeadlineExceeded):
        engine.loss(loss, **fields)


def test_info_nce_s_memory_does_not_grow_with_the_square():
    held = [LOSSES["info_nce"].traits.scratch({"left": (rows, 8)}) for rows in (100_000, 1_000_000)]
    assert held[0] < 50e6 and held[1] < 10 * held[0]


def test_ctc_s_padding_may_hold_any_number(engine):
    fields = CTC | {"input_lengths": [3, 2]}
    padded = np.zeros((2, 3, 4))
    padded[1, 2] = -INF
    same(
        engine.gradient("ctc", **fields | {"logits": padded, "target": [[1, 2], [3, -100]]}),
        engine.gradient("ctc", **fields),
    )


@pytest.mark.parametrize(
    ("loss", "fields", "message"),
    [
        ("cross_entropy", {"logits": [[1], [2]], "target": [0, 0]}, "at least two classes"),
        ("cross_entropy", {"logits": np.zeros((2, 3, 4)), "target": np.zeros((2, 4))}, "would fit axis=1"),
        ("cross_entropy", {"logits": Z, "target": [3]}, "target[0] is 3, but there are 3 classes (0 to 2)"),
        (
            "cross_entropy",
            {"logits": [[INF, INF]], "target": [0]},
            "logits[0, 0] is Infinity and logits[0, 1]",
        ),
        (
            "cross_entropy",
            {"probabilities": [[0.5, 0.6]], "target": [0]},
            "probabilities[0] does not sum to 1",
        ),
        (
            "cross_entropy",
            {"probabilities": [0.5, 0.5], "target": 0, "softcap": 3},
            "only to a call with `logits`",
        ),
        ("cross_entropy", {"logits": Z, "target": [[1, 0, 0]], "ignore_index": 0}, "applies to labels"),
        (
            "cross_entropy",
            {"logits": Z, "target": [0], "from_logits": True},
            "use `logits` or `probabilities`",
        ),
        ("cross_entropy", {"logits": Z, "target": [0], "weight": [1]}, "`class_weight` or `sample_weight`"),
        ("binary_cross_entropy", PAIR, "it takes `logits` or `probabilities`"),
        (
            "binary_cross_entropy",
            {"logits": [0], "target": np.float32([1.1])},
            "target[0] is 1.1, but must be",
        ),
        ("logistic", {"probabilities": [0.5], "target": [1]}, "`binary_cross_entropy`"),
        ("softmax_loss", {"logits": Z, "target": [0], "ignore_label": 1}, "`ignore_index`"),
        ("softmax_loss", {"logits": Z, "target": [0], "loss_weight": 2}, "`scale`"),
        ("zero_one", PAIR, "train with `hinge` or `logistic`"),
        ("rmse", PAIR | {"reduction": "sum"}, "'mean'"),
        (
            "mse",
            {"prediction": [INF], "target": [INF]},
            "prediction[0] is Infinity and target[0] is Infinity",
        ),
        ("mse", PAIR | {"wrt": "target"}, "there are gradients for `prediction`"),
        ("mse", PAIR | {"l2": 1}, "only to a call with `features`"),
        ("cosine", PAIR | {"hessian": True}, "`hessian` is not offered"),
        ("dice", {"features": Z, "coefficients": Z, "target": [1]}, "no linear form"),
        (
            "dice",
            {"probabilities": [[1, 0], [0, 0]], "target": [[1, 0], [0, 0]], "smooth": 0},
            "target[1] has no Dice",
        ),
        ("tweedie", PAIR | {"power": 0.5}, "must not lie between 0 and 1"),
        ("tweedie", PAIR | {"target": [1, -1]}, "target[1] is -1, but must be at least 0"),
        ("tweedie", PAIR | {"target": [0, 1], "power": 2}, "target[0] is 0, but must be above 0"),
        ("tweedie", PAIR | {"prediction": [1, 0], "power": -1}, "prediction[1] is 0, but must be above 0"),
        (
            "ctc",
            CTC | {"target": [[1, 1], [3, 0]], "input_lengths": [2, 3]},
            "target[0] has no possible alignment",
        ),
        (
            "ctc",
            CTC | {"target": [[1], [3]], "target_lengths": [1, 1], "input_lengths": [3, 0]},
            "target[1] has no possible",
        ),
        ("ctc", CTC | {"target": [[1, 4], [3, 0]]}, "target[0, 1] is 4, but there are 4 classes"),
        ("ctc", CTC | {"target_lengths": [2, 2]}, "target[1, 1] is 0, which is the blank"),
        ("ctc", CTC | {"target_lengths": [2, 1e9]}, "target_lengths[1] is 1000000000, but target has 2"),
        ("ctc", CTC | {"input_lengths": [4, 3]}, "input_lengths[0] is 4, but logits has 3 steps"),
        ("ctc", CTC | {"logits": np.full((2, 3, 4), -INF)}, "logits[0, 0] masks every class"),
        ("ctc", CTC | {"blank": 4}, "blank is 4, but there are 4 classes"),
    ],
)
def test_a_refusal_says_why(engine, loss, fields, message):
    with pytest.raises(InvalidArgument) as refusal:
        engine.gradient(loss, **fields)
    assert message in refusal.value.message
