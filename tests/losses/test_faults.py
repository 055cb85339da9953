"""Bad values are named, ignored under weight 0, and harm no other call."""

import math
import re

import numpy as np
import pytest
import torch
from losses.calls import CASES, FORMS, LARGE, SMALL, draw, per_term, rows_for, take, weights
from losses.driver import arrays, close, full_call, same

from lossd import InvalidArgument
from lossd_service.losses import Axes

SIZES = pytest.mark.parametrize("size", [SMALL, LARGE])
WITH_EXTRAS = FORMS + [case for case in CASES if case.extras and not case.options]


def bad_values(case, name):
    """NaN, and whatever of some likely values lies outside the input's domain."""
    if name == "sample_weight":
        return [math.nan, -1.0, math.inf]
    declared = case.form.inputs[name]
    if declared.axes is Axes.LABEL:
        return [math.nan, -1.0, 5.0, 0.5, 2.0**40, 1e30, -math.inf]
    tests = [test for test in (declared.floor, declared.ceiling) if test]
    likely = [-2.0, 0.0, 0.5, 2.0, math.inf, -math.inf]
    return [math.nan, *(it for it in likely if not all(test(torch.tensor(it)) for test in tests))]


def spoilt(fields, name, value, *rows):
    """The call with one value replaced in each of these rows, and the first one's index."""
    array = np.array(fields[name], np.float64)
    indices = [(row, *(length - 1 for length in array.shape[1:]))[: array.ndim] for row in rows]
    for index in indices:
        array[index] = value
    return fields | {name: array}, indices[0]


@SIZES
@pytest.mark.parametrize("case", WITH_EXTRAS, ids=str)
def test_a_bad_value_is_named_with_its_first_index(engine, case, size):
    rows = rows_for(case, size)
    fields = draw(case, rows) | {"sample_weight": np.ones(rows), "reduction": "mean"}
    for name in (*case.inputs, "sample_weight"):
        places = (rows // 2, rows - 1) if name in per_term(case, fields) else (1, 2)
        for value in bad_values(case, name):
            bad, index = spoilt(fields, name, value, *places)
            start = re.escape(f"{name}{list(index) if index else ''} is ")
            for gradient in {False, bool(case.form.outputs)}:
                (error,) = engine.together([(case.name, gradient, bad)])
                assert isinstance(error, InvalidArgument), (name, value)
                assert re.match(start, error.message) and error.field == name, error.message


@SIZES
@pytest.mark.parametrize("case", WITH_EXTRAS, ids=str)
def test_under_weight_0_a_bad_value_changes_nothing(engine, case, size):
    rows = rows_for(case, size)
    fields = draw(case, rows) | {"sample_weight": weights(rows)}
    ignored = fields["sample_weight"] == 0
    expected = engine.full(case, fields)
    for name in per_term(case, fields)[:-1]:
        bad = np.array(fields[name], np.float64)
        values = np.resize([*bad_values(case, name), -math.inf, math.inf, 1e300], ignored.sum())
        for fill in (values, values[::-1], np.roll(values, 2)):
            bad[ignored] = fill.reshape(-1, *[1] * (bad.ndim - 1))
            same(engine.full(case, fields | {name: bad}), expected)
    without = engine.full(case, take(case, fields, ~ignored))
    close(expected.sum, without.sum)
    for name, gradient in expected.gradients.items():
        if name in per_term(case, fields):
            assert not gradient[ignored].any()
            gradient = gradient[~ignored]
        close(gradient, without.gradients[name])


@SIZES
@pytest.mark.parametrize("case", [case for case in FORMS if case.form in case.loss.linear_forms()], ids=str)
def test_a_bad_feature_is_named_or_ignored(engine, case, size):
    rows, random = rows_for(case, size), np.random.default_rng(0)
    fields = draw(case, rows) | {"sample_weight": weights(rows)}
    columns = fields.pop(case.form.first).shape[1:]
    fields |= {"features": random.random((rows, 3)), "coefficients": random.random((*columns, 3))}
    for value in (math.nan, math.inf):
        same(engine.full(case, spoilt(fields, "features", value, 1, 4)[0]), engine.full(case, fields))
    with pytest.raises(InvalidArgument, match=r"^features\[3, 2\] is NaN"):
        engine.full(case, spoilt(fields, "features", math.nan, 3, rows - 1)[0])


@pytest.mark.parametrize("case", FORMS, ids=str)
def test_a_bad_infinite_or_huge_call_leaves_its_neighbours_exact(engine, case):
    fields = draw(case) | {"sample_weight": np.ones(SMALL), "reduction": "mean"}
    fields |= {name: fields[name].astype(np.float64) for name in case.inputs}
    calls = [fields]
    for name in per_term(case, fields):
        for value in (math.nan, math.inf, -math.inf, 1e300, -1e300, 1e30, 7.0):
            calls += [spoilt(fields, name, value, 2)[0], fields]
    outcomes = engine.together([full_call(case, it) for it in calls])
    alone = engine.full(case, fields)
    for neighbour in outcomes[::2]:
        same(neighbour, alone, 1e-14)
    for outcome in outcomes[1::2]:
        assert isinstance(outcome, InvalidArgument) or not any(
            np.isnan(it).any() for it in arrays(outcome).values()
        )


@pytest.mark.parametrize("case", WITH_EXTRAS, ids=str)
def test_a_call_in_which_nothing_counts_is_0(engine, case):
    for fields in (
        draw(case, 0),
        draw(case) | {name: [] for name in per_term(case, draw(case))},
        draw(case) | {"sample_weight": np.zeros(SMALL)},
    ):
        result = engine.full(case, fields | {"reduction": "mean"})
        assert (result.value, result.sum) == (0, 0)
        for name, gradient in result.gradients.items():
            assert gradient.shape == np.shape(fields[name]) and not gradient.any()


def test_stored_labels_that_fit_one_call_are_checked_again_for_fewer_classes(engine):
    target = engine.put(np.arange(20_000) % 5)
    assert engine.gradient("cross_entropy", logits=np.zeros((20_000, 5)), target=target).count == 20_000
    with pytest.raises(InvalidArgument, match=r"target\[4\] is 4, but there are 4 classes"):
        engine.gradient("cross_entropy", logits=np.zeros((20_000, 4)), target=target)


@pytest.mark.parametrize(
    ("loss", "shape", "axis"), [("cross_entropy", (300, 41, 3), 1), ("dice", (20, 900, 3), 2)]
)
def test_a_bad_value_is_named_where_the_last_axis_is_short(engine, loss, shape, axis):
    logits, target = np.zeros(shape), np.zeros(shape[:axis] + shape[axis + 1 :], int)
    logits[17, 30, 2] = math.nan
    with pytest.raises(InvalidArgument, match=r"logits\[17, 30, 2\] is NaN"):
        engine.gradient(loss, logits=logits, target=target, axis=axis)
