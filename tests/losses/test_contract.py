"""What a loss declares holds in every runner: rows that interact, a last step, kept axes."""

import math

import numpy as np
import pytest
import torch
from losses.calls import FORMS, LARGE, SMALL, draw, rows_for, take, weights
from losses.driver import close, same

from lossd import InvalidArgument
from lossd_service.losses import LOSSES, Labels, Logits, Real, Terms, Traits, loss

RANDOM = np.random.default_rng(0)
SIZES = pytest.mark.parametrize("size", [SMALL, LARGE])


@pytest.fixture(scope="module", autouse=True)
def plugins():
    before = set(LOSSES)

    @loss(Traits(coupled=True), prediction=Real, target=Real)
    def listwise(prediction, target):
        return -target * prediction.log_softmax(-1)

    @loss(Traits(coupled=True), prediction=Real, target=Real)
    def listwise_with_own_slopes(prediction, target):
        return Terms(-target * prediction.log_softmax(-1), lambda: -target * (1 - prediction.softmax(-1)))

    @loss(Traits(coupled=True, hessian=True), logits=Logits, target=Labels)
    def centred(logits, target):
        return torch.nn.functional.cross_entropy(logits - logits.mean(0), target, reduction="none")

    @loss(Traits(finish=lambda mean: (math.exp(mean),) * 3), prediction=Real, target=Real)
    def exp_mse(prediction, target):
        return (prediction - target) ** 2

    yield
    for name in set(LOSSES) - before:
        del LOSSES[name]


@pytest.mark.parametrize("name", ["listwise", "listwise_with_own_slopes"])
@pytest.mark.parametrize(("rows", "width"), [(6, 3), (20_000, 100)])
def test_rows_that_interact_are_never_cut_behind_a_linear_model(engine, name, rows, width):
    x, target, weight = RANDOM.normal(size=(rows, width)), RANDOM.random(rows), weights(rows)
    w = torch.tensor(RANDOM.normal(size=width) / 10, requires_grad=True)
    (output := torch.tensor(x) @ w).retain_grad()
    (value := (-torch.tensor(target * weight) * output.log_softmax(0)).sum() / weight.sum()).backward()
    call = {"target": target, "sample_weight": weight}
    model = {"features": x, "coefficients": w.detach().numpy()}
    assert engine.loss(name, **call, **model).value == pytest.approx(value.item())
    linear = engine.gradient(name, **call, **model)
    assert linear.value == pytest.approx(value.item())
    close(linear.gradients["coefficients"], w.grad)
    close(
        engine.gradient(name, **call, prediction=output.detach().numpy()).gradients["prediction"], output.grad
    )


def test_rows_that_interact_are_never_joined(engine):
    calls = [("listwise", False, {"prediction": [0.0] * n, "target": [1.0] * n}) for n in (2, 3)]
    assert [it.value for it in engine.together(calls)] == pytest.approx([math.log(2), math.log(3)])


@pytest.mark.parametrize("shape", [(4, 3, 2), (300, 5, 40)])
def test_rows_that_interact_reach_their_function_along_one_axis(engine, shape):
    logits, target = RANDOM.normal(size=shape), RANDOM.integers(shape[1], size=shape[::2])
    rows = np.moveaxis(logits, 1, -1).reshape(-1, shape[1])
    expected = torch.nn.functional.cross_entropy(
        torch.tensor(rows - rows.mean(0)), torch.tensor(target.ravel())
    )
    assert engine.loss("centred", logits=logits, target=target, axis=1).value == pytest.approx(
        expected.item()
    )


def test_a_hessian_that_autograd_cannot_give_exactly_is_refused(engine):
    with pytest.raises(InvalidArgument, match="`hessian` is not offered"):
        engine.gradient("listwise", prediction=[1, 2], target=[0, 1], hessian=True)
    with pytest.raises(InvalidArgument, match="`hessian` is not offered"):
        engine.gradient("centred", logits=[[1, 2], [0, 1]], target=[0, 1], hessian=True)


@pytest.mark.parametrize("weight", [1, 0])
def test_of_rows_that_interact_the_bad_one_is_named(engine, weight):
    x, weighed = np.ones((50_000, 2)), np.ones(50_000)
    x[40_000, 1], weighed[40_000] = math.nan, weight  # a function that does not take `counted` reads them all
    call = {"target": np.ones(50_000), "sample_weight": weighed}
    with pytest.raises(InvalidArgument) as direct:
        engine.gradient("listwise", prediction=x[:, 1].copy(), **call)
    with pytest.raises(InvalidArgument) as linear:
        engine.gradient("listwise", features=x, coefficients=np.ones(2), **call)
    assert (direct.value.field, direct.value.index) == ("prediction", (40_000,))
    assert (linear.value.field, linear.value.index) == ("features", (40_000, 1))


@SIZES
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_derivatives_pass_through_a_last_step(engine, size, reduction):
    p = torch.tensor(RANDOM.normal(size=size) / math.sqrt(size), requires_grad=True)
    value = 3 * getattr(p.square(), reduction)().exp()
    (slope,) = torch.autograd.grad(value, p, create_graph=True)
    call = {"prediction": p.detach().numpy(), "target": np.zeros(size), "reduction": reduction, "scale": 3}
    for hessian in (False, True):
        result = engine.gradient("exp_mse", **call, hessian=hessian)
        assert result.value == pytest.approx(value.item())
        close(result.gradients["prediction"], slope.detach())
    assert result.hessians["prediction"][1] == pytest.approx(torch.autograd.grad(slope[1], p)[0][1].item())


def test_sums_and_counts_alone_are_finished(engine):
    result = engine.gradient("exp_mse", sum=[2, 0, 3], count=[2, 0, 1], scale=2)
    assert result.value == pytest.approx(2 * math.exp(5 / 3))
    close(result.values, [2 * math.e, 0, 2 * math.exp(3)])
    close(result.gradients["sum"], [math.e, 0, 2 * math.exp(3)])
    assert engine.loss("rmse", sum=8, count=2).value == 2
    with pytest.raises(InvalidArgument, match="has no result for terms that come to 1000"):
        engine.loss("exp_mse", sum=1000, count=1)
    with pytest.raises(InvalidArgument, match="takes both"):
        engine.loss("rmse", sum=8, count=2, target=[1])


@SIZES
@pytest.mark.parametrize("case", FORMS, ids=str)
def test_each_kept_row_has_what_a_call_on_it_alone_gives(engine, case, size):
    rows = rows_for(case, size)
    fields = draw(case, rows) | {"sample_weight": weights(rows), "scale": 2}
    kept = engine.full(case, fields | {"keep_axes": "0"})
    plain = engine.full(case, fields)
    close([kept.sums.sum(), kept.counts.sum()], [plain.sum, plain.count])
    for row in () if case.loss.traits.coupled else (0, 1, rows - 1):
        alone = engine.full(case, take(case, fields, [row]))
        close([kept.sums[row], kept.values[row]], [alone.sum, alone.value])
        assert kept.counts[row] == pytest.approx(alone.count)
    kept.sums = kept.counts = kept.values = None
    same(kept, plain)


@pytest.mark.parametrize("shape", [(2, 3, 4), (3, 70, 211), (2, 1, 20_011)])
@pytest.mark.parametrize("keep", [(), (0,), (1,), (-1,), (0, 2), (2, 1), (0, 1, 2)], ids=str)
def test_any_axes_may_be_kept(engine, shape, keep):
    axes, weight = ",".join(map(str, keep)), RANDOM.random(shape[:2])
    dropped = tuple({0, 1, 2} - {axis % 3 for axis in keep})
    logits, target = RANDOM.normal(size=(*shape, 3)), RANDOM.integers(-1, 3, shape)
    x, w = RANDOM.normal(size=(*shape, 2)), RANDOM.normal(size=(3, 2))
    share = (target >= 0) * weight[..., None] * np.array([1.0, 2, 5])[target]
    call = {"target": target, "ignore_index": -1, "class_weight": [1, 2, 5], "sample_weight": weight}
    for z, model in (
        (logits, {"logits": logits}),
        (logits, {"logits": np.moveaxis(logits, -1, 1).copy(), "axis": 1}),
        (x @ w.T, {"features": x, "coefficients": w}),
    ):
        terms = np.log(np.exp(z).sum(-1)) - np.take_along_axis(z, target[..., None], -1)[..., 0]
        sums, counts = (terms * share).sum(dropped), share.sum(dropped)
        model.setdefault("axis", -1)
        result = engine.gradient("cross_entropy", **call, **model, keep_axes=axes)
        close(result.sums, sums)
        close(result.counts, counts)
        close(result.values, sums / np.where(counts, counts, 1))
    roots = engine.loss("rmse", prediction=logits[..., 0].copy(), target=np.zeros(shape), keep_axes=axes)
    close(roots.values, np.sqrt((logits[..., 0] ** 2).mean(dropped)))


def test_a_model_with_one_output_keeps_its_rows(engine):
    x, y, w = RANDOM.normal(size=(9000, 40)), RANDOM.normal(size=9000), RANDOM.normal(size=40)
    result = engine.gradient(
        "mse", features=x, coefficients=w, target=y, keep_axes=0, reduction="none", scale=2
    )
    close(result.sums, (x @ w - y) ** 2)
    close(result.terms, 2 * (x @ w - y) ** 2)
    close(result.gradients["coefficients"], 4 * (x @ w - y) @ x)


def test_kept_counts_follow_caffe_s_normalization(engine):
    call = {"logits": np.zeros((2, 3)), "target": [[0, 1, -100], [1, 1, 1]]}
    for normalization, by_row, by_column in ("valid", [2, 3], [2, 2, 1]), ("batch_size", [1, 1], [2] * 3):
        for axis, counts in enumerate((by_row, by_column)):
            result = engine.loss("sigmoid_cross_entropy", **call, normalization=normalization, keep_axes=axis)
            assert result.counts.tolist() == counts


@pytest.mark.parametrize(
    ("keep", "message"), [("1", r"terms have shape \(2,\)"), ("0,-1", "twice"), ("a", "valid integer")]
)
def test_axes_that_cannot_be_kept_are_refused(engine, keep, message):
    with pytest.raises(InvalidArgument, match=message):
        engine.loss("mse", prediction=[1, 2], target=[0, 0], keep_axes=keep)


@SIZES
def test_a_float32_term_may_overflow_where_the_mean_fits(engine, size):
    prediction = np.zeros(size, np.float32)
    prediction[3] = 2.0**65
    result = engine.gradient("mse", prediction=prediction, target=np.zeros(size, np.float32), scale=2.0**-20)
    assert (result.value, result.gradients["prediction"][3]) == pytest.approx(
        (2.0**110 / size, 2.0**46 / size)
    )


def test_an_option_is_never_kept_at_any_length(engine):
    with pytest.raises(InvalidArgument, match="longer than 500"):
        engine.gradient("mse", prediction=[1], target=[1], wrt="prediction" + " " * 10_000)
