"""Calls through both clients and both transports."""

import asyncio
import decimal
import pickle
import subprocess
import sys

import known_answers
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F

import lossd


def calls(vectors):
    return [lossd.Call(v["loss"], known_answers.wants_gradient(v), **v["request"]) for v in vectors]


def test_known_answers_one_at_a_time_and_as_a_batch(client):
    vectors = known_answers.load()
    for vector, call, batched in zip(vectors, calls(vectors), client.batch(calls(vectors)), strict=True):
        try:
            alone = (client.gradient if call.gradient else client.loss)(call.loss, **call.fields)
        except lossd.LossdError as error:
            alone = error
        known_answers.check(vector, alone)
        known_answers.check(vector, batched)


def test_known_answers_all_at_once_from_the_async_client(url):
    vectors = known_answers.load()

    async def main():
        async with lossd.AsyncClient(url) as client:
            made = [
                (client.gradient if c.gradient else client.loss)(c.loss, **c.fields) for c in calls(vectors)
            ]
            return await asyncio.gather(*made, return_exceptions=True), await client.batch(calls(vectors))

    for replies in asyncio.run(main()):
        for vector, reply in zip(vectors, replies, strict=True):
            known_answers.check(vector, reply)


def test_the_transports_list_the_same_losses(server):
    with lossd.Client(server.http) as rest, lossd.Client(server.grpc) as grpc:
        assert rest.losses() == grpc.losses()
        assert "cross_entropy" in [loss["name"] for loss in grpc.losses()]


NUMBERS = [[1, 2], [3, 0]]


@pytest.mark.parametrize(
    ("prediction", "dtype"),
    [
        (NUMBERS, "float64"),
        (((1.0, decimal.Decimal(2)), range(3, -1, -3)), "float64"),
        (np.array(NUMBERS, np.uint8), "float64"),
        (np.array(NUMBERS, ">f4"), "float32"),
        (np.array(NUMBERS, ">i2"), "float64"),
        (np.array(NUMBERS, np.longdouble), "float64"),
        (np.array(NUMBERS, object), "float64"),
        (np.array(NUMBERS, np.float16), "float16"),
        (np.array(NUMBERS, ml_dtypes.bfloat16), "bfloat16"),
        (np.asfortranarray(NUMBERS, np.float32), "float32"),
        (np.array([[0.0, 9, 3], [2, 9, 1]])[::-1, ::-2], "float64"),
        (pd.DataFrame(NUMBERS), "float64"),
        (pd.DataFrame(NUMBERS, dtype="Float32"), "float32"),
        (pd.DataFrame(NUMBERS, dtype="Int64"), "float64"),
        (pd.DataFrame(NUMBERS, dtype="float32[pyarrow]"), "float32"),
        (pd.DataFrame(NUMBERS).astype({0: "category", 1: "Float64"}), "float64"),
        ([torch.tensor([1.0, 2], requires_grad=True), torch.tensor([3.0, 0])], "float32"),
    ],
)
def test_inputs_of_every_kind(client, prediction, dtype):
    result = client.gradient("mse", prediction=prediction, target=pd.DataFrame([[True, False]] * 2))
    gradient = result.gradients["prediction"]
    assert (result.value, gradient.tolist(), gradient.dtype.name) == (2.0, [[0, 1], [1, 0]], dtype)
    assert gradient.flags.writeable and gradient.flags.aligned


@pytest.mark.parametrize("rows", [3, 30_000])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_torch_in_gives_torch_out(client, dtype, rows):
    torch.manual_seed(0)
    logits = torch.randn(7, rows).to(dtype).requires_grad_().T * 1
    target = torch.randint(7, (rows,))
    exact = logits.detach().double().requires_grad_()
    terms = F.cross_entropy(exact, target, reduction="none")
    terms.sum().backward()
    result = client.gradient("cross_entropy", logits=logits, target=target, reduction="none", hessian=True)
    torch.testing.assert_close(result.gradients["logits"], exact.grad.to(dtype))
    torch.testing.assert_close(result.terms, terms.detach().to(result.terms.dtype))
    assert result.hessians["logits"].dtype == dtype


@pytest.mark.parametrize(
    "prediction",
    [
        [1, None],
        pd.Series([1, None], dtype="Int64"),
        pd.Series([True, None], dtype="boolean"),
        pd.Series([1, pd.NA], dtype=object),
        np.ma.masked_equal([1, 7], 7),
    ],
)
def test_a_missing_value_is_an_error_unless_its_weight_is_zero(client, prediction):
    with pytest.raises(lossd.InvalidArgument, match=r"prediction\[1\] is NaN"):
        client.loss("mae", prediction=prediction, target=[3, 0])
    assert client.loss("mae", prediction=prediction, target=[3, 0], sample_weight=[1, 0]).value == 2


@pytest.mark.parametrize(
    ("prediction", "mentions"),
    [
        ([[1, 2], [3]], "differ in length"),
        ([1, "2"], r"prediction\[1\] is '2'"),
        (pd.Series(["cat", "dog"]), "'cat'"),
        ([1, 10**400], "too large"),
        (np.array([1j, 2]), "complex128"),
        (np.array(["2024-01-01"], "datetime64[D]"), "datetime64"),
        (scipy.sparse.eye(2), "toarray"),
        ({"a": 1}, "not a number"),
        (iter([1, 2]), "not a number"),
        (torch.empty(2, device="meta"), "not a tensor"),
    ],
)
def test_what_is_no_tensor_is_named_and_fails_alone(client, prediction, mentions):
    with pytest.raises(lossd.InvalidArgument, match=mentions) as raised:
        client.loss("mae", prediction=prediction, target=[3, 0])
    assert raised.value.field == "prediction"
    bad, good = client.batch(lossd.Call("mae", prediction=p, target=[3, 0]) for p in (prediction, [1, 0]))
    assert isinstance(bad, lossd.InvalidArgument) and good.value == 1


@pytest.mark.parametrize("rows", [1, 100_000])
@pytest.mark.parametrize("scale", [2, np.int8(2), np.float32(2), np.array(2.0), torch.tensor(2.0)])
def test_options_of_every_kind(client, scale, rows):
    fields = {
        "prediction": np.zeros(rows),
        "target": np.ones(rows),
        "wrt": ("prediction",),
        "sample_weight": 3,
    }
    result = client.gradient("hinge", **fields, scale=scale, margin=1e20, squared=np.False_, dtype=np.float32)
    assert result.value == pytest.approx(2e20) and result.count == 3 * rows
    assert result.gradients["prediction"].dtype == np.float32


@pytest.mark.parametrize("rows", [4, 100_000])
def test_errors_are_typed_and_name_the_field(client, rows):
    target = np.zeros(rows, int)
    target[3] = 10
    with pytest.raises(lossd.InvalidArgument, match=r"target\[3\] is 10") as raised:
        client.loss("cross_entropy", logits=np.zeros((rows, 10)), target=target)
    assert (raised.value.code, raised.value.field) == ("INVALID_ARGUMENT", "target")
    for name in ("cros_entropy", "a/b?c", "", "é\r\n"):
        with pytest.raises((lossd.NotFound, lossd.InvalidArgument)):
            client.loss(name, logits=np.zeros((rows, 10)))


def test_200_megabytes_go_both_ways_with_default_settings(client):
    prediction = np.arange(50_000_000, dtype=np.float32)
    result = client.gradient("l2_penalty", coefficients=prediction)
    assert np.array_equal(result.gradients["coefficients"], prediction)


def test_a_batch_of_any_length_and_mix_keeps_its_order(client):
    sizes = [100_000 if index % 5000 == 7 else 1 for index in range(10_500)]
    results = client.batch(lossd.Call("l1_penalty", coefficients=np.full(n, i)) for i, n in enumerate(sizes))
    assert [result.value for result in results] == [i * n for i, n in enumerate(sizes)]
    assert client.batch([]) == []


def test_the_default_url_comes_from_the_environment_and_a_copy_keeps_it(url, monkeypatch):
    monkeypatch.setenv("LOSSD_URL", url)
    copied = pickle.dumps(lossd.Client())
    monkeypatch.delenv("LOSSD_URL")
    with pickle.loads(copied) as client:
        assert client.loss("mae", prediction=1, target=3.5).value == 2.5


@pytest.mark.parametrize(
    "settings", [{"url": "localhost:8000"}, {"url": "http://a:b@c"}, {"api_key": "a\r\nb"}, {"timeout": 0}]
)
def test_bad_settings_are_refused_at_once(settings):
    with pytest.raises(ValueError):
        lossd.Client(**settings)


def test_only_what_is_used_is_imported(url, transport):
    program = f"""
import sys, lossd
assert "numpy" not in sys.modules
assert lossd.Client("{url}").loss("mae", prediction=[1], target=[3]).value == 2
print(*(name for name in ("torch", "pandas", "lossd_service", "grpc", "httptools") if name in sys.modules))
"""
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert imported == ["grpc" if transport == "grpc" else "httptools"]
