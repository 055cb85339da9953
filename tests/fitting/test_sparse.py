"""Sparse features and offsets give what the dense call gives, and a malformed matrix reaches no kernel."""

import math

import numpy as np
import pytest
from fitting.data import csr
from losses.calls import FORMS, LARGE, SMALL, draw, rows_for, weights
from losses.driver import close, same
from scipy import sparse

from lossd import InvalidArgument

RANDOM = np.random.default_rng(0)
GOOD = {
    "features.indptr": [0, 2, 3],
    "features.indices": [2, 0, 1],
    "features.values": [1, 2, 3],
    "coefficients": [1, 10, 100],
    "target": [0, 0],
}


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("case", [case for case in FORMS if case.form in case.loss.linear_forms()], ids=str)
def test_sparse_features_and_an_offset_make_the_output(engine, case, size):
    rows, first = rows_for(case, size), case.form.first
    fields = draw(case, rows) | {"sample_weight": weights(rows), "reduction": "mean", "hessian": False}
    output = fields.pop(first)
    x = sparse.random_array((rows, 9), density=0.3, format="csr", rng=RANDOM)
    w = RANDOM.normal(size=(*output.shape[1:], 9))
    direct = engine.full(case, fields | {first: output})
    for features in csr(x), {"features": x.toarray()}:
        linear = engine.full(case, fields | features | {"coefficients": w, "offset": output - x @ w.T})
        close([linear.value, linear.count], [direct.value, direct.count])
        if case.form.outputs:
            close(linear.gradients["coefficients"], (x.T @ direct.gradients[first]).T, 1e-10)


@pytest.mark.parametrize("index", [np.int32, np.int64, np.uint16, np.float64])
def test_unsorted_and_repeated_columns_mean_what_they_do_in_scipy(engine, index):
    indptr, indices = np.arange(0, 600_001, 30), RANDOM.integers(20, size=600_000).astype(index)
    values, w = RANDOM.standard_normal(600_000, np.float32), RANDOM.normal(size=20)
    dense = sparse.csr_array((values.astype(float), indices.astype(int), indptr)).toarray()
    parts = {"features.indptr": indptr, "features.indices": indices, "features.values": values}
    call = {"coefficients": w, "target": np.ones(20_000), "dtype": "float64"}
    expected = engine.gradient("mse", features=dense, **call)
    same(engine.gradient("mse", **parts, **call), expected)
    same(engine.gradient("mse", **{name: engine.put(it) for name, it in parts.items()}, **call), expected)


def test_memory_follows_the_entries(engine):
    parts = {"features.indptr": np.arange(1_000_001), "features.indices": np.arange(1_000_000)}
    ones = np.ones(1_000_000)
    result = engine.gradient("mse", **parts, **{"features.values": ones}, coefficients=ones, target=0 * ones)
    assert result.value == 1 and (result.gradients["coefficients"] == 2e-6).all()


@pytest.mark.parametrize(
    ("name", "given", "index"),
    [
        ("indptr", [1, 2, 3], (0,)),
        ("indptr", [0, 4, 3], (2,)),
        ("indptr", [0, -1, 3], (1,)),
        ("indptr", [0, 2, 2], (2,)),
        ("indptr", [0, 2, 9], (2,)),
        ("indptr", [0, 1.5, 3], (1,)),
        ("indptr", [0, math.nan, 3], (1,)),
        ("indptr", [], None),
        ("indices", [2, 3, 1], (1,)),
        ("indices", np.array([2, 0, -1]), (2,)),
        ("indices", np.array([2**63, 0, 1], np.uint64), (0,)),
        ("indices", [0.5, 0, 1], (0,)),
        ("indices", [0, math.nan, 1], (1,)),
        ("indices", [0, 1], None),
        ("values", [1, 2, math.nan], (2,)),
        ("values", [1, math.inf, 3], (1,)),
        ("values", [[1, 2, 3]], None),
        ("values", None, None),
    ],
)
@pytest.mark.parametrize("kind", ["gradient", "fit"])
def test_a_malformed_matrix_is_named_by_its_array_and_index(engine, kind, name, given, index):
    if kind == "gradient" and given is not None and name == "values" and index == (1,):
        given = [math.inf, -math.inf, 3]  # one infinite feature alone gives an infinite loss
        index = (0,)
    with pytest.raises(InvalidArgument) as refusal:
        getattr(engine, kind)("mse", **GOOD | {f"features.{name}": given})
    assert (refusal.value.field, refusal.value.index) == (f"features.{name}", index)


def test_what_an_ignored_row_holds_does_not_matter(engine):
    bad = GOOD | {"features.values": [1, 2, math.nan], "offset": [0, math.nan], "sample_weight": [1, 0]}
    result = engine.gradient("mse", **bad)
    assert (result.value, result.gradients["coefficients"].tolist()) == (102**2, [408, 0, 204])
    with pytest.raises(InvalidArgument, match=r"offset\[0\] is NaN"):
        engine.gradient("mse", **bad | {"offset": [math.nan, 0]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_features": 4}, "the 4 columns"),
        ({"offset": [1, 2, 3]}, "offset has shape"),
        ({"wrt": "features"}, "there are gradients for `coefficients`"),
        ({"features": [[1, 2, 3]] * 2}, "exclude each other"),
    ],
)
def test_a_refusal_says_why(engine, change, message):
    with pytest.raises(InvalidArgument, match=message):
        engine.gradient("mse", **GOOD | change)
