"""Values, gradients and Hessians of every form and option, against independent answers."""

import numpy as np
import pytest
import torch
from losses import references
from losses.calls import CASES, LARGE, SMALL, draw, rows_for, take, weights
from losses.driver import arrays, close

from lossd_service.losses import Axes


def by_autograd(case, fields):
    """What a reply to `fields` must hold, with a mean as its reduction."""
    tensors = {name: torch.tensor(fields[name]) for name in case.inputs}
    leaves = [tensors[name].requires_grad_() for name in case.outputs]
    options = {name: value for name, value in case.options.items() if name not in ("normalization", "axis")}
    reference, weight = getattr(references, case.name), torch.tensor(fields["sample_weight"])
    if "sample_weight" in case.form.parameters:
        options["sample_weight"] = weight
    terms = reference(**tensors, **options)
    total, count = (terms * weight).sum(), (weight * tensors.get("event", 1)).sum()
    if "class_weight" in tensors and case.form.axes is Axes.CLASSES and case.form.labels:
        count = (weight * tensors["class_weight"][tensors["target"]]).sum()
    if (
        case.options.get("normalization", getattr(case.loss.options.get("normalization"), "default", "valid"))
        != "valid"
    ):
        count = torch.tensor(len(terms))
    value = fields["scale"] * (total / count) ** (0.5 if case.name == "rmse" else 1)
    expected = {"value": value, "sum": total, "count": count}
    for name, leaf in zip(case.outputs, leaves, strict=True):
        (expected[f"gradients.{name}"],) = torch.autograd.grad(value, leaf, create_graph=True)
        if case.loss.has_hessian(case.form):
            expected[f"hessians.{name}"] = _diagonal(expected[f"gradients.{name}"], leaf, _interact(case))
    return {name: it.detach().numpy() for name, it in expected.items()}


def _interact(case):
    return case.loss.traits.coupled or case.loss.traits.finish


def _diagonal(gradient, leaf, coupled):
    """Rows are independent, so one pass gives a whole column. If they interact, each needs its own."""
    shape = (1, -1) if coupled else (len(leaf), -1)
    columns = (gradient + 0 * leaf).reshape(shape)
    found = [
        torch.autograd.grad(columns[:, at].sum(), leaf, retain_graph=True)[0].reshape(shape)[:, at]
        for at in range(columns.shape[1])
    ]
    return torch.stack(found, 1).reshape(leaf.shape)


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_weighted_mean_agrees_with_autograd(engine, case, size):
    rows = (
        40 if _interact(case) and case.loss.has_hessian(case.form) and size == LARGE else rows_for(case, size)
    )
    weight = weights(rows) + 0.1 * case.loss.traits.coupled
    fields = draw(case, rows) | {"sample_weight": weight, "scale": 1.5, "reduction": "mean"}
    got, expected = arrays(engine.full(case, fields)), by_autograd(case, fields)
    assert got.keys() == expected.keys()
    for name in expected:
        close(got[name], expected[name], 1e-10, name)


@pytest.mark.parametrize("case", [case for case in CASES if case.form.outputs], ids=str)
def test_derivatives_agree_with_finite_differences(engine, case):
    fields, step = draw(case, 3, 3, seed=1), 1e-6
    result = engine.full(case, fields)
    for name in case.outputs:
        for index in list(np.ndindex(fields[name].shape))[:9]:
            nudge = np.zeros_like(fields[name])
            nudge[index] = step
            up, down = (engine.full(case, fields | {name: fields[name] + way * nudge}) for way in (1, -1))
            slope = (up.value - down.value) / (2 * step)
            assert result.gradients[name][index] == pytest.approx(slope, rel=1e-6, abs=1e-7)
            if result.hessians:
                bend = (up.gradients[name][index] - down.gradients[name][index]) / (2 * step)
                assert result.hessians[name][index] == pytest.approx(bend, rel=1e-6, abs=1e-7)


@pytest.mark.parametrize("case", [case for case in CASES if not case.loss.traits.finish], ids=str)
def test_the_reductions_agree(engine, case):
    fields = draw(case) | {"sample_weight": weights(SMALL), "scale": -2.0}
    none, total, mean = (engine.loss(case.name, **fields, reduction=it) for it in ("none", "sum", "mean"))
    close(none.terms.sum(), total.value)
    assert none.terms.shape == (SMALL,) and total.terms is None and not total.gradients
    assert none.value == total.value == -2 * total.sum
    assert mean.value == pytest.approx(total.value / mean.count, rel=1e-14)
    if not case.loss.traits.coupled:
        halves = [engine.loss(case.name, **take(case, fields, rows)) for rows in (slice(2), slice(2, None))]
        close([sum(it.sum for it in halves), sum(it.count for it in halves)], [mean.sum, mean.count])
