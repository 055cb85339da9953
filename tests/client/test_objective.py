import asyncio

import numpy as np
import pytest
import scipy.optimize
import torch
import torch.nn.functional as F

import lossd

random = np.random.default_rng(0)
X, LABELS, Y = random.normal(size=(40, 4)), random.integers(3, size=40), random.normal(size=(40, 2))


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("l1", [0, 0.3])
@pytest.mark.parametrize(
    ("loss", "target", "shape", "reference"),
    [
        ("cross_entropy", np.where(Y[:, 0] > 1, -100, LABELS), (3, 4), F.cross_entropy),
        ("cross_entropy", np.eye(3)[LABELS], (3, 4), F.cross_entropy),
        ("mse", Y, (2, 4), F.mse_loss),
        ("mse", Y[:, :1], (4,), lambda output, target: F.mse_loss(output, target[:, 0])),
    ],
)
def test_value_and_gradient_are_autograds(client, loss, target, shape, reference, l1, fit_intercept, stored):
    inputs = {"features": X, "target": target}
    if stored:
        inputs = {name: client.put(array, temporary=True) for name, array in inputs.items()}
    objective = client.objective(
        loss, **inputs, l1=l1, l2=np.float32(0.5), scale=2, fit_intercept=fit_intercept
    )
    point = random.random(objective.x0.shape)

    x, size = torch.tensor(point, requires_grad=True), np.prod(shape)
    halves = x[: size * (2 if l1 else 1)]
    weights = (halves[:size] - halves[size:] if l1 else halves).reshape(shape)
    intercept = x[len(halves) :] if fit_intercept else torch.zeros(shape[:-1])
    value = reference(torch.tensor(X) @ weights.t() + intercept, torch.tensor(target))
    value = 2 * (value + l1 * halves.sum() + 0.25 * weights.square().sum())
    value.backward()

    found, gradient = objective(point)
    assert found == pytest.approx(value.item(), 1e-12)
    np.testing.assert_allclose(gradient, x.grad, 1e-10)
    coefficients, found_intercept = objective.unpack(point)
    np.testing.assert_array_equal(coefficients, weights.detach())
    assert np.shape(found_intercept) == shape[:-1]


def test_dropped_data_is_sent_again_unless_it_has_changed(client):
    features = random.normal(size=(40, 7))

    def drop():
        client.delete(*(t.ref for t in client.tensors() if t.shape == (40, 7) and t.temporary))

    objective = client.objective("mse", features=features, target=Y[:, 0])
    before = objective(objective.x0 + 1)[0]
    drop()
    assert objective(objective.x0 + 1)[0] == before
    drop()
    features[0] = 0
    with pytest.raises(lossd.NotFound, match="has changed"):
        objective(objective.x0)
    drop()


def test_a_starting_point_gives_the_shape(client):
    start = random.normal(size=(5, 4))
    objective = client.objective(
        "cross_entropy", features=X, target=LABELS, coefficients=start, intercept=2, l1=1
    )
    coefficients, intercept = objective.unpack(objective.x0)
    assert np.array_equal(coefficients, start) and intercept.tolist() == [2] * 5


@pytest.mark.parametrize(
    ("loss", "fields", "mentions"),
    [
        ("zero_one", {"features": X, "target": LABELS}, "no gradient"),
        ("contrastive", {"features": X}, "no form with features"),
        ("mse", {"target": Y}, "needs features"),
        ("mse", {"features": Y[:, 0], "target": Y[:, 0]}, "a row for each example"),
        ("mse", {"features": X, "target": Y, "l1": -1}, "at least 0"),
    ],
)
def test_what_cannot_be_an_objective_is_explained(client, loss, fields, mentions):
    with pytest.raises(lossd.InvalidArgument, match=mentions):
        client.objective(loss, **fields)


def test_the_async_objective_finds_least_squares(url):
    async def main():
        async with lossd.AsyncClient(url) as client:
            objective = await client.objective("mse", features=X, target=Y[:, 0], fit_intercept=False)
            assert (await objective(objective.x0))[0] == pytest.approx(np.mean(Y[:, 0] ** 2))
            best = await asyncio.to_thread(
                scipy.optimize.minimize, objective.blocking, objective.x0, jac=True
            )
            return objective.unpack(best.x)

    coefficients, intercept = asyncio.run(main())
    np.testing.assert_allclose(coefficients, np.linalg.lstsq(X, Y[:, 0])[0], atol=1e-5)
    assert intercept == 0
