"""Whatever its shapes and values, a call gets a sound reply or a clear refusal."""

import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from losses.calls import CASES, FORMS, draw
from losses.driver import arrays, full_call

from lossd import InvalidArgument

SEEDED = settings(
    max_examples=25, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
ODD = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    2.0,
    0.5,
    -100.0,
    1e-320,
    1e-42,
    1e30,
    -1e30,
    1e308,
    math.inf,
    -math.inf,
    math.nan,
]
SHAPES = st.lists(st.sampled_from([1, 2, 3, 1, 2, 0]), max_size=4).map(tuple)


def check(engine, case, fields):
    (outcome,) = engine.together([full_call(case, fields)])
    if isinstance(outcome, Exception):
        assert isinstance(outcome, InvalidArgument) and outcome.field, outcome
        return
    assert not any(np.isnan(it).any() for it in arrays(outcome).values()), outcome
    for name, derivative in (*outcome.gradients.items(), *outcome.hessians.items()):
        assert derivative.shape == fields[name].shape


def relatives(shape):
    """Shapes that a caller might send beside `shape`, rightly or wrongly."""
    without = [shape[:at] + shape[at + 1 :] for at in range(len(shape))]
    return [
        shape,
        shape[:-1],
        (*shape, 1),
        (*shape[:-1], 1),
        shape[:1],
        shape[-1:],
        shape[:-2],
        *without,
        (0,),
        (),
    ]


@pytest.mark.parametrize("form", FORMS, ids=str)
@SEEDED
@given(data=st.data())
def test_odd_shapes(engine, form, data):
    case = data.draw(st.sampled_from([it for it in CASES if it[:2] == form[:2]]))
    fields, shape = draw(case, 2, 2), data.draw(SHAPES)
    for name in case.inputs:
        own = shape if name == case.form.first else data.draw(st.sampled_from(relatives(shape)))
        fields[name] = np.resize(fields[name], own)
    if data.draw(st.booleans()):
        fields["sample_weight"] = np.ones(data.draw(st.sampled_from(relatives(shape))))
    if "axis" in case.loss.options:
        fields["axis"] = data.draw(st.none() | st.integers(-3, 3))
    if case.form in case.loss.linear_forms() and data.draw(st.booleans()):
        del fields[case.form.first]
        columns = data.draw(st.sampled_from([shape[-1:], ()]))
        fields["features"] = np.ones((*shape[: len(shape) - len(columns)], 2))
        fields["coefficients"] = np.ones((*columns, 2))
        fields["intercept"] = np.ones(data.draw(st.sampled_from([columns, (), (1,), (*columns, 1)])))
    check(engine, case, fields)


@pytest.mark.parametrize("form", FORMS, ids=str)
@SEEDED
@given(data=st.data())
def test_odd_values(engine, form, data):
    case = data.draw(st.sampled_from([it for it in CASES if it[:2] == form[:2]]))
    fields = draw(case, 2, 2) | {
        "sample_weight": np.ones(2),
        "scale": data.draw(st.sampled_from([1, 0, 1e300])),
    }
    for name in data.draw(st.lists(st.sampled_from([*case.inputs, "sample_weight"]), min_size=1, max_size=4)):
        fields[name] = np.array(fields[name], np.float64)
        fields[name].flat[data.draw(st.integers(0, fields[name].size - 1))] = data.draw(st.sampled_from(ODD))
    for name, option in case.loss.options.items():
        if option.type is float and data.draw(st.integers(0, 3)) == 3:
            fields[name] = data.draw(st.sampled_from(ODD))
    reductions = st.sampled_from(["mean"] if case.loss.traits.finish else ["mean", "none"])
    check(
        engine,
        case,
        fields | {"dtype": data.draw(st.sampled_from([None, "float32"])), "reduction": data.draw(reductions)},
    )


@pytest.mark.parametrize(("shape", "axis"), [((1, 2, 0), 1), ((3, 0, 2), -1)])
def test_examples_with_no_pixels_are_refused(engine, shape, axis):
    with pytest.raises(InvalidArgument, match="so its rows are empty"):
        engine.loss("dice", logits=np.zeros(shape), target=np.zeros((shape[0], 0), int), axis=axis)
