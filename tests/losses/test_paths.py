"""A call gives the same numbers whichever way the engine runs it, and in whatever layout or type it comes."""

import ml_dtypes
import numpy as np
import pytest
from losses.calls import CASES, FORMS, LARGE, SMALL, draw, per_term, rows_for, take, weights
from losses.driver import arrays, close, full_call, same

from lossd_service.losses import Axes

INDEPENDENT = [case for case in CASES if not (case.loss.traits.coupled or case.loss.traits.finish)]
SIZES = pytest.mark.parametrize("size", [SMALL, LARGE])


def by_row(result):
    return {name: it for name, it in arrays(result).items() if it.ndim}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_joined_calls_give_what_each_gives_alone(engine, case):
    calls = [
        draw(case, rows, seed=seed) | {"sample_weight": weights(rows)}
        for seed, rows in enumerate((3, 1, 0, 7))
    ]
    calls += [take(case, calls[-1], slice(4)), draw(case, 2, 3), draw(case, 4)]
    calls = [fields | {"reduction": "mean"} for fields in calls]
    for fields, joined in zip(calls, engine.together([full_call(case, it) for it in calls]), strict=True):
        same(joined, engine.full(case, fields))


@pytest.mark.parametrize("width", [5, 70], ids=["narrow", "wide"])
@pytest.mark.parametrize("case", INDEPENDENT, ids=str)
def test_a_cut_call_gives_what_its_rows_give(engine, case, width):
    rows = rows_for(case, LARGE) // (10 if width == 70 and case.form.axes is not Axes.TERM else 1)
    fields = draw(case, rows, width) | ({"sample_weight": weights(rows)} if width == 70 else {})
    chosen = np.linspace(0, rows - 1, 20).astype(int)
    whole = by_row(engine.full(case, fields))
    for name, part in by_row(engine.full(case, take(case, fields, chosen))).items():
        close(whole[name][chosen], part, name=name)


@SIZES
@pytest.mark.parametrize("case", [case for case in FORMS if case.form.axes is Axes.CLASSES], ids=str)
def test_classes_may_lie_along_any_axis(engine, case, size):
    grid = (2, 3, 2) if size == SMALL else (3, 50, 45)
    fields = draw(case, int(np.prod(grid))) | {"sample_weight": weights(int(np.prod(grid)))}
    expected = by_row(engine.full(case, fields))
    for axis in (0, 1, -2, -1):

        def placed(array, axis=axis):
            array = array.reshape(*grid, *array.shape[1:])
            return np.ascontiguousarray(np.moveaxis(array, -1, axis)) if array.ndim == 4 else array

        moved = fields | {name: placed(fields[name]) for name in per_term(case, fields)}
        for name, got in by_row(engine.full(case, moved | {"axis": axis})).items():
            close(got, placed(expected[name]), name=f"{name}, axis {axis}")


@pytest.mark.parametrize("case", [case for case in FORMS if case.form.axes is Axes.CLASSES], ids=str)
def test_a_long_class_axis_may_have_a_few_terms_behind_it(engine, case):
    fields = draw(case, 900, 41) | {"sample_weight": weights(900)}

    def placed(array):
        return np.ascontiguousarray(np.moveaxis(array.reshape(300, 3, *array.shape[1:]), 1, -1))

    moved = fields | {name: placed(fields[name]) for name in per_term(case, fields)} | {"axis": 1}
    expected = by_row(engine.full(case, fields))
    for name, got in by_row(engine.full(case, moved)).items():
        close(got, placed(expected[name]), name=name)


@pytest.mark.parametrize("case", [case for case in FORMS if case.form.axes is Axes.EXAMPLE_CLASSES], ids=str)
def test_large_examples_with_few_classes_give_what_each_gives_alone(engine, case):
    fields, first = draw(case, 3000), case.form.first
    fields |= {name: fields[name].reshape(10, 900, *fields[name].shape[2:]) for name in (first, "target")}
    if case.form.labels:
        fields["target"][:, ::7] = -100
    whole = by_row(engine.full(case, fields))
    for name, alone in by_row(engine.full(case, take(case, fields, [7]))).items():
        close(whole[name][[7]], alone, name=name)


@SIZES
@pytest.mark.parametrize("case", [case for case in FORMS if case.form.axes is Axes.EXAMPLE_CLASSES], ids=str)
def test_an_example_s_classes_may_come_before_its_pixels(engine, case, size):
    fields, first = draw(case, rows_for(case, size)), case.form.first
    last = engine.full(case, fields)
    turned = {name: fields[name].swapaxes(1, 2).copy() for name in case.inputs if fields[name].ndim == 3}
    before = engine.full(case, fields | turned | {"axis": 1})
    close(before.terms, last.terms)
    close(before.gradients[first].swapaxes(1, 2), last.gradients[first])


@SIZES
@pytest.mark.parametrize(
    "case", [case for case in FORMS if case.form.axes in (Axes.TERM, Axes.VECTOR)], ids=str
)
def test_weights_of_leading_axes_spread_over_their_terms(engine, case, size):
    rows = rows_for(case, size) // 3
    fields, weight = draw(case, 3 * rows), weights(rows)
    expected = arrays(engine.full(case, fields | {"sample_weight": weight.repeat(3)}))
    stacked = {
        name: fields[name].reshape(rows, 3, *fields[name].shape[1:]) for name in per_term(case, fields)
    }
    if "elementwise" in case.form.options:
        stacked["elementwise"] = True
    for given in (weight, weight[:, None]):
        for name, got in arrays(engine.full(case, fields | stacked | {"sample_weight": given})).items():
            if name != "count" or "normalization" not in case.loss.options:
                close(got.reshape(expected[name].shape), expected[name], name=name)


@SIZES
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16], ids=lambda it: it.__name__)
@pytest.mark.parametrize("case", FORMS, ids=str)
def test_narrow_floats_are_computed_in_float32_and_come_back_in_their_type(engine, case, dtype, size):
    fields = draw(case, rows_for(case, size))
    fields |= {name: fields[name].astype(dtype) for name in case.inputs if fields[name].dtype.kind == "f"}
    narrow, wide = engine.full(case, fields), engine.full(case, fields | {"dtype": "float64"})
    assert narrow.value == pytest.approx(wide.value, rel=2e-6)
    assert narrow.terms is None or (narrow.terms.dtype, wide.terms.dtype) == (np.float32, np.float64)
    for kind in ("gradients", "hessians"):
        for name, got in getattr(narrow, kind).items():
            exact = getattr(wide, kind)[name]
            assert (got.dtype, exact.dtype) == (dtype, np.float64)
            with np.errstate(over="ignore"):
                rounded, limits = exact.astype(dtype), ml_dtypes.finfo(dtype)
            spacing = float(limits.eps) * max(1, float(limits.tiny) / (abs(exact).max() or 1))
            close(got, rounded, max(1e-5, spacing), name)


@SIZES
@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "uint64", "float16", "bool"]
)
def test_integers_and_booleans_are_numbers(engine, dtype, size):
    random = np.random.default_rng(0)
    scores, labels = random.integers(0, 2, (size, 2)), random.integers(0, 2, size)
    for loss, fields in {
        "cross_entropy": {"logits": scores * 1.0, "target": labels, "sample_weight": labels[::-1].copy()},
        "mse": {"prediction": scores * 1.0, "target": 1 - scores},
        "hinge": {"prediction": labels * 0.5, "target": scores[:, 0].copy()},
    }.items():
        typed = {name: it.astype(dtype) if it.dtype.kind == "i" else it for name, it in fields.items()}
        same(engine.gradient(loss, **typed), engine.gradient(loss, **fields))
    if dtype != "float16":
        result = engine.gradient("mse", prediction=labels.astype(dtype), target=np.ones(size, dtype))
        close(result.gradients["prediction"], 2 * (labels - 1) / size)
        assert result.gradients["prediction"].dtype == np.float64


@SIZES
@pytest.mark.parametrize("case", [case for case in CASES if case.form in case.loss.linear_forms()], ids=str)
def test_a_linear_model_gives_the_chain_rule(engine, case, size):
    rows, first, random = rows_for(case, size), case.form.first, np.random.default_rng(1)
    fields = draw(case, rows) | {"sample_weight": weights(rows), "reduction": "mean"}
    columns = fields.pop(first).shape[1:]
    x, w, b = (
        random.normal(size=(rows, 4)),
        random.normal(size=(*columns, 4)) / 3,
        random.normal(size=columns),
    )
    if first == "prediction" and case.form.inputs[first].floor and not columns:
        x, w, b = abs(x), abs(w), abs(b)
    direct = engine.full(case, fields | {first: x @ w.T + b})
    model = {"features": x, "coefficients": w, "intercept": np.asarray(b), "l1": 0.25, "l2": 0.5}
    wrt = ["coefficients", "intercept", "features", *case.form.outputs[1:]] if case.form.outputs else None
    linear = engine.full(case, fields | model | {"wrt": wrt})
    penalty = 0.25 * abs(w).sum() + 0.25 * (w * w).sum()
    close([linear.value, linear.penalty], [direct.value + penalty, penalty])
    close([linear.sum, linear.count], [direct.sum, direct.count])
    if wrt:
        slope = direct.gradients[first]
        close(linear.gradients["coefficients"], slope.T @ x + 0.25 * np.sign(w) + 0.5 * w)
        np.testing.assert_allclose(linear.gradients["intercept"], slope.sum(0), 1e-10, 1e-13)
        close(linear.gradients["features"], slope.reshape(rows, -1) @ w.reshape(-1, 4))
        for name in case.form.outputs[1:]:
            close(linear.gradients[name], direct.gradients[name])


@pytest.mark.parametrize("case", FORMS, ids=str)
def test_inputs_may_be_unaligned_and_are_never_written(engine, case):
    for rows in (SMALL, rows_for(case, LARGE)):
        fields = draw(case, rows)
        buffers = {name: b"\0" + fields[name].tobytes() for name in case.inputs}
        views = {
            name: np.frombuffer(buffer, fields[name].dtype, offset=1).reshape(fields[name].shape)
            for name, buffer in buffers.items()
        }
        same(engine.full(case, fields | views), engine.full(case, fields))
        assert all(fields[name].tobytes() == buffers[name][1:] for name in case.inputs)
