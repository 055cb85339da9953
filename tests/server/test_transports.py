"""Every transport gives the known answers, and one call's trouble stays its own."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from urllib.parse import urlencode

import known_answers
import numpy as np
import pytest
import raw_clients as raw
from known_answers import wants_gradient

from lossd.v1 import lossd_pb2 as pb

FILES = ("core", "caffe", "hard", "linear", "wider", "faults")


def has_arrays(vector):
    try:
        return bool(known_answers.split(vector))
    except ValueError:  # only JSON can write a ragged list
        return False


VECTORS = known_answers.load(*FILES)
ARRAY_VECTORS = list(filter(has_arrays, VECTORS))
ARRAY_PARAMS = [param for param in known_answers.params(*FILES) if has_arrays(*param.values)]


@pytest.fixture(scope="module")
def stub(server):
    return raw.stub_for(server)


def path_of(vector, v1=raw.V1):
    return f"{v1}/{'gradient' if wants_gradient(vector) else 'loss'}/{vector['loss']}"


def call_of(vector):
    return raw.message(pb.Call, vector["loss"], *known_answers.split(vector), gradient=wants_gradient(vector))


def check_all(vectors, replies):
    for vector, reply in zip(vectors, replies, strict=True):
        known_answers.check(vector, reply)


@pytest.mark.parametrize("vector", known_answers.params(*FILES))
@raw.BOTH_PATHS
def test_json(server, vector, v1):
    reply = raw.post(server, path_of(vector, v1), vector["request"])
    known_answers.check(vector, reply.json())
    assert (
        reply.status
        == {None: 200, "INVALID_ARGUMENT": 400, "NOT_FOUND": 404}[vector.get("error", {}).get("code")]
    )


@pytest.mark.parametrize("vector", ARRAY_PARAMS)
def test_safetensors(server, vector):
    tensors, options = known_answers.split(vector)
    query = urlencode({name: raw.as_text(value) for name, value in options.items() if value is not None})
    path = f"{path_of(vector)}?{query}"
    known_answers.check(vector, raw.post_binary(server, path, tensors, {"Accept": "application/json"}).json())
    if "expect" in vector:
        reply = {"gradients": {}, "hessians": {}}
        for name, array in raw.post_binary(server, path, tensors).tensors().items():
            group, _, name = name.rpartition(".")
            (reply[group] if group else reply)[name] = array
        known_answers.check(vector, reply)


@pytest.mark.parametrize("vector", ARRAY_PARAMS)
@pytest.mark.parametrize("listed", [False, True], ids=["bytes", "values"])
def test_grpc_unary(stub, vector, listed):
    method, kind = (
        (stub.Gradient, pb.GradientRequest) if wants_gradient(vector) else (stub.Loss, pb.LossRequest)
    )
    request = raw.message(kind, vector["loss"], *known_answers.split(vector), listed)
    known_answers.check(vector, raw.unary(method, request))


@pytest.mark.parametrize(
    "vectors", [VECTORS, known_answers.load("caffe", "linear") * 20], ids=["odd", "plain"]
)
def test_json_batch(server, vectors):
    calls = [{"loss": v["loss"], "gradient": wants_gradient(v), **v["request"]} for v in vectors]
    check_all(vectors, raw.post(server, "/v1/batch", {"calls": calls}).json()["results"])


def test_protobuf_batch_over_http(server):
    body = pb.BatchRequest(calls=map(call_of, ARRAY_VECTORS)).SerializeToString()
    reply = raw.post(server, "/v1/batch", body, {"Content-Type": "application/x-protobuf"})
    check_all(ARRAY_VECTORS, map(raw.from_outcome, pb.BatchResponse.FromString(reply.body).results))


def test_grpc_batch(stub):
    reply = stub.Batch(pb.BatchRequest(calls=map(call_of, ARRAY_VECTORS)))
    check_all(ARRAY_VECTORS, map(raw.from_outcome, reply.results))


@pytest.mark.parametrize("piece", [777, 10**9])
def test_grpc_large_batch(stub, piece):
    prediction = np.arange(400_000.0)
    large = raw.message(
        pb.Call,
        "mse",
        {"prediction": prediction, "target": 0 * prediction},
        {"reduction": "sum"},
        gradient=True,
    )
    body = pb.BatchRequest(calls=[*map(call_of, ARRAY_VECTORS), large]).SerializeToString()
    cuts = [0, *range(piece, 50_000, piece), len(body)]
    requests = [pb.LargeBatchRequest(data=body[start:end]) for start, end in pairwise(cuts)]
    requests[0].size = len(body)
    replies = list(stub.LargeBatch(iter(requests)))
    data = b"".join(reply.data for reply in replies)
    assert replies[0].size == len(data) > 2 * max(len(reply.data) for reply in replies)
    *small, last = map(raw.from_outcome, pb.BatchResponse.FromString(data).results)
    check_all(ARRAY_VECTORS, small)
    assert np.array_equal(last["gradients"]["prediction"], 2 * prediction)


def test_grpc_stream_matches_replies_by_id(stub):
    groups = {i + 1: ARRAY_VECTORS[i % 40 :: 40] for i in range(600)}
    replies = list(
        stub.Stream(pb.StreamRequest(id=i, calls=map(call_of, group)) for i, group in groups.items())
    )
    assert sorted(reply.id for reply in replies) == list(groups)
    for reply in replies:
        check_all(groups[reply.id], map(raw.from_outcome, reply.results))


def test_empty_batches(server, stub):
    assert raw.post(server, "/v1/batch", {"calls": []}).json() == {"results": []}
    assert not stub.Batch(pb.BatchRequest()).results
    assert [reply.id for reply in stub.Stream(iter([pb.StreamRequest(id=7)]))] == [7]


def test_bad_infinite_and_huge_calls_leave_their_neighbours_exact(server):
    def call(i):
        odd = [None, "Infinity", 1e150][i // 2 % 3]
        return {"prediction": [odd if i % 2 else i, 1], "target": [0, 0]}

    with ThreadPoolExecutor(16) as pool:
        alone = list(pool.map(lambda i: raw.post(server, "/v1/gradient/mse", call(i)).json(), range(120)))
    calls = [{"loss": "mse", "gradient": True, **call(i)} for i in range(120)]
    for replies in (alone, raw.post(server, "/v1/batch", {"calls": calls}).json()["results"]):
        for i in range(0, 120, 2):
            assert replies[i]["sum"] == i * i + 1
            assert replies[i]["gradients"] == {"prediction": [i, 1]}
        assert {reply["error"]["field"] for reply in replies[1::6]} == {"prediction"}
        assert {reply["value"] for reply in replies[3::6]} == {"Infinity"}
        assert all(reply["gradients"] == {"prediction": ["Infinity", 1]} for reply in replies[3::6])
        assert all(reply["sum"] == pytest.approx(1e300) for reply in replies[5::6])


def test_a_200_mb_call_works_with_default_settings(server, stub):
    prediction = np.arange(40_000_000, dtype=np.float32) % 7
    tensors = {"prediction": prediction, "target": np.ones(len(prediction), np.int8)}
    over_rest = raw.post_binary(server, "/v1/gradient/mse?reduction=sum", tensors).tensors()
    assert np.array_equal(over_rest.pop("gradients.prediction"), 2 * (prediction - 1))
    over_grpc = raw.unary(
        stub.Gradient, raw.message(pb.GradientRequest, "mse", tensors, {"reduction": "sum"})
    )
    assert np.array_equal(over_grpc["gradients"]["prediction"], 2 * (prediction - 1))


def test_large_json_replies_keep_their_shape_and_their_infinities(server):
    prediction = np.random.default_rng(0).normal(size=(3, 2, 20_000)).astype(np.float16)
    prediction[1, 1, 17_000] = -np.inf
    tensors = {"prediction": prediction, "target": np.zeros_like(prediction)}
    reply = raw.post_binary(server, "/v1/gradient/mse?reduction=sum", tensors, {"Accept": "application/json"})
    gradient = known_answers.as_array(reply.json()["gradients"]["prediction"])
    assert np.array_equal(gradient.astype(np.float16), 2 * prediction)


def test_a_finite_value_may_have_an_infinite_gradient(server):
    reply = raw.post(server, "/v1/gradient/entropy", {"probabilities": [[0, 1]]}).json()
    assert (reply["value"], reply["gradients"]) == (0, {"probabilities": [["Infinity", -1]]})


def test_a_fit_is_the_least_squares_line_in_every_format(server, stub):
    features, target = np.array([[0.0, 1], [1, 0], [2, 5], [4, 1], [3, 3]]), np.array([1.0, 3, 2, 9, 4])
    solution, (squares,), *_ = np.linalg.lstsq(np.c_[features, np.ones(5)], target)
    tensors, options = {"features": features, "target": target}, {"tolerance": 1e-10}
    as_lists = {name: array.tolist() for name, array in tensors.items()}
    fits = [
        raw.post(server, "/v1/fit/mse", as_lists | options).json(),
        raw.post_binary(server, f"{raw.V1_OVER_ASGI}/fit/mse?tolerance=1e-10", tensors).tensors(),
    ]
    for listed in (False, True):
        reply = stub.Fit(raw.message(pb.FitRequest, "mse", tensors, options, listed))
        fit = {field.name: value for field, value in reply.ListFields()}
        fits.append(fit | {name: raw.from_tensor(fit[name]) for name in ("coefficients", "intercept")})
    for fit in fits:
        assert fit.keys() == {"coefficients", "intercept", "value", "penalty", "iterations"}
        np.testing.assert_allclose([*fit["coefficients"], fit["intercept"]], solution, rtol=1e-7)
        assert (fit["value"], fit["penalty"]) == (pytest.approx(squares / 5), 0)
    assert raw.post(server, "/v1/fit/mse?max_iterations=-1", as_lists).error["field"] == "max_iterations"
    assert raw.metric(server, "lossd_operation_duration_seconds_count", operation="fit", code="OK") >= 4
