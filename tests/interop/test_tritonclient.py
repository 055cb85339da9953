"""Stock tritonclient, in one process with lossd's own client and stubs."""

import queue
from contextlib import contextmanager

import known_answers
import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from scipy.special import log_softmax, softmax
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import lossd
from lossd.tensors import DTYPES

WAYS = ("http-binary", "http-json", "http-gzip", "http-deflate", "grpc", "grpc-gzip", "grpc-stream")
STATUSES = {"400": "INVALID_ARGUMENT", "404": "NOT_FOUND", "413": "RESOURCE_EXHAUSTED"}


class Triton:
    """One of the ways in which tritonclient makes a call."""

    def __init__(self, server, way):
        transport, _, self.style = way.partition("-")
        self.module = getattr(tritonclient, transport)
        self.client = self.module.InferenceServerClient(getattr(server, transport).partition("//")[2])
        self.is_http = transport == "http"
        self.replies = queue.Queue()
        if self.style == "stream":
            self.client.start_stream(lambda result, error: self.replies.put(error or result))

    def send(self, loss, tensors, outputs=(), **more):
        binary = {"binary_data": self.style != "json"} if self.is_http else {}
        inputs = [self.module.InferInput(n, a.shape, np_to_triton_dtype(a.dtype)) for n, a in tensors.items()]
        for one, array in zip(inputs, tensors.values(), strict=True):
            one.set_data_from_numpy(array, **binary)
        more["outputs"] = [self.module.InferRequestedOutput(name, **binary) for name in outputs] or None
        if self.style in ("gzip", "deflate"):
            more["request_compression_algorithm" if self.is_http else "compression_algorithm"] = self.style
        call = self.client.async_stream_infer if self.style == "stream" else self.client.infer
        return call(loss, inputs, **more)

    def infer(self, *arguments, **more):
        result = self.send(*arguments, **more) or self.replies.get(timeout=120)
        if isinstance(result, Exception):
            raise result
        return result

    def response(self, result):
        return result.get_response() if self.is_http else result.get_response(as_json=True)

    def ask(self, method, *arguments, **more):
        return getattr(self.client, method)(*arguments, **more, **({} if self.is_http else {"as_json": True}))


@contextmanager
def connected(server, way):
    triton = Triton(server, way)
    with triton.client:
        yield triton


@pytest.fixture(scope="module", params=WAYS)
def triton(request, server):
    with connected(server, request.param) as one:
        yield one


@pytest.fixture(scope="module", params=["http", "grpc"])
def plain(request, server):
    with connected(server, request.param) as one:
        yield one


def sendable(vector):
    """A ragged list is no tensor, so tritonclient cannot send it."""
    try:
        known_answers.split(vector)
    except ValueError:
        return False
    return True


def reply_to(triton, vector):
    """The vector's call by tritonclient, with the outcome arranged as /v1 would give it."""
    tensors, options = known_answers.split(vector)
    expected = vector.get("expect", {})
    if isinstance(options.get("wrt"), list):
        options["wrt"] = ",".join(options["wrt"])
    for name in {*expected.get("gradients", ())} & options.keys():  # a single number is an input of shape []
        tensors[name] = np.array(options.pop(name), float)
    outputs = [name for name, value in expected.items() if not isinstance(value, dict)]
    outputs += [f"{kind}.{name}" for kind in ("gradients", "hessians") for name in expected.get(kind, ())]
    parameters = {name: value for name, value in options.items() if value is not None}
    try:
        result = triton.infer(vector["loss"], tensors, outputs, parameters=parameters)
    except InferenceServerException as error:
        status = error.status() or vector["error"]["code"]  # a stream's errors have none
        code = STATUSES.get(status, status.removeprefix("StatusCode."))
        return {"error": {"code": code, "message": error.message()}}
    reply = {"gradients": {}, "hessians": {}}
    for name in outputs:
        kind, _, input_name = name.partition(".")
        if input_name:
            reply[kind][input_name] = result.as_numpy(name)
        else:
            reply[name] = result.as_numpy(name) if name == "terms" else result.as_numpy(name).item()
    return reply


@pytest.mark.parametrize("file", ["core", "caffe", "hard", "linear", "wider", "faults"])
def test_known_answers(triton, file):
    vectors = [vector for vector in known_answers.load(file) if sendable(vector)]
    assert len(vectors) > 0.9 * len(known_answers.load(file))
    for vector in vectors:
        known_answers.check(vector, reply_to(triton, vector))


def test_with_no_outputs_named_the_reply_has_the_totals(triton):
    tensors = {"prediction": np.array([1, 2, 3], np.int32), "target": np.array([3, 5, 1], np.uint8)}
    result = triton.infer(
        "mse", tensors, request_id="héllo [1]", model_version="1", priority=2, timeout=10**8
    )
    reply = triton.response(result)
    assert (reply["model_name"], reply["model_version"], reply["id"]) == ("mse", "1", "héllo [1]")
    assert [output["name"] for output in reply["outputs"]] == ["value", "sum", "count"]
    totals = [result.as_numpy(name).tolist() for name in ("value", "sum", "count")]
    assert totals == [[pytest.approx(17 / 3)], [17], [3]]


def test_naming_an_output_computes_it(triton):
    tensors = {"prediction": np.array([1.0, 2.0]), "target": np.array([3.0, 5.0])}
    expected = {"hessians.prediction": [2, 2], "terms": [4, 9], "penalty": [0], "value": [13]}
    result = triton.infer("mse", tensors, expected)
    assert [output["name"] for output in triton.response(result)["outputs"]] == list(expected)
    assert {name: result.as_numpy(name).tolist() for name in expected} == expected


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_every_datatype(triton, dtype):
    if dtype == ml_dtypes.bfloat16 and triton.style == "json":
        with pytest.raises(InferenceServerException, match="binary"):  # tritonclient's own refusal
            triton.infer("mse", {"prediction": np.zeros(1, dtype)})
        return
    tensors = {"prediction": np.array([1, 0, 1, 1], dtype), "target": np.array([0, 1, 1, 0], dtype)}
    result = triton.infer("mse", tensors, ["value", "gradients.prediction"])
    gradient = result.as_numpy("gradients.prediction")
    assert result.as_numpy("value") == 0.75
    assert gradient.tolist() == [0.5, -0.5, 0, 0.5]
    assert gradient.dtype == (np.float64 if dtype.kind in "iub" else dtype)


def test_a_large_call(triton):
    random = np.random.default_rng(0)
    rows = 12 if triton.style in ("json", "gzip", "deflate") else 128
    logits, target = random.standard_normal((rows, 32_000), np.float32), random.integers(32_000, size=rows)
    tensors = {"target": target.astype(np.int16), "sample_weight": np.array(True), "logits": logits}
    result = triton.infer("cross_entropy", tensors, ["gradients.logits", "value"])
    wide = logits.astype(np.float64)
    gradient = softmax(wide, axis=1)
    gradient[np.arange(rows), target] -= 1
    assert result.as_numpy("value") == pytest.approx(-log_softmax(wide, 1)[np.arange(rows), target].mean())
    np.testing.assert_allclose(result.as_numpy("gradients.logits"), gradient / rows, rtol=1e-4)


def test_a_stored_tensor_is_named_in_a_parameter(plain, server):
    with lossd.Client(server.grpc) as client:
        ref = client.put(np.array([3.0, 5.0, 9.0]), temporary=True)
        result = plain.infer(
            "mae", {"prediction": np.array([1.0, 2.0, 8.0])}, parameters={"target": str(ref)}
        )
        client.delete(ref)
    assert result.as_numpy("value") == 2


@pytest.mark.parametrize(
    ("loss", "more", "message"),
    [
        ("msee", {}, "did you mean `mse`"),
        ("mse", {"model_version": "2"}, "no version '2'"),
        ("mse", {"outputs": ["gradients.target"]}, "no output 'gradients.target'.* gradients.prediction"),
        ("mse", {"outputs": ["value", "value"]}, "value is asked for twice"),
        ("mse", {"parameters": {"reducton": "sum"}}, "did you mean `reduction`"),
        ("mse", {"parameters": {"reduction": "mean"}, "outputs": ["terms"]}, "`terms` means"),
        ("huber", {"parameters": {"delta": "-1"}}, "delta is '-1'"),
    ],
)
def test_a_bad_call_says_why_and_the_next_one_works(triton, loss, more, message):
    tensors = {"prediction": np.array([1.0]), "target": np.array([3.0])}
    with pytest.raises(InferenceServerException, match=message):
        triton.infer(loss, tensors, **more)
    assert triton.infer("mse", tensors).as_numpy("value") == 4


def test_shared_memory_and_classification_are_refused(plain):
    shared = plain.module.InferInput("prediction", [1], "FP32").set_shared_memory("region", 4)
    with pytest.raises(InferenceServerException, match="shared_memory"):
        plain.client.infer("mse", [shared])
    with pytest.raises(InferenceServerException, match="classification"):
        plain.client.infer("mse", [], outputs=[plain.module.InferRequestedOutput("value", class_count=2)])


def test_a_stream_answers_in_order_with_each_id(server):
    sizes = [2_000_000, *range(1, 300)]  # the first takes longest
    with connected(server, "grpc-stream") as triton:
        for size in sizes:
            tensors = {"prediction": np.ones(size), "target": np.zeros(size + (size == 7))}
            triton.send("mse", tensors, request_id=f"call {size}")
        for size in sizes:
            reply = triton.replies.get(timeout=120)
            if size == 7:
                assert "target has shape (8,)" in reply.message()
            else:
                assert (reply.get_response().id, reply.as_numpy("sum")) == (f"call {size}", size)


def test_probes(plain):
    client = plain.client
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("mse") and client.is_model_ready("mse", "1")
    assert not client.is_model_ready("nothing") and not client.is_model_ready("mse", "2")


def test_metadata_and_config(plain):
    about = plain.ask("get_server_metadata")
    assert about["name"] == "lossd" and "binary_tensor_data" in about["extensions"]

    def listed(tensors, datatype, shape):
        return {it["name"]: (it[datatype].removeprefix("TYPE_"), [*map(int, it[shape])]) for it in tensors}

    inputs = {"logits": ("FP32", [-1, -1]), "target": ("INT64", [-1])}
    outputs = dict.fromkeys(["value", "sum", "count"], ("FP64", [1])) | {"gradients.logits": inputs["logits"]}
    metadata = plain.ask("get_model_metadata", "cross_entropy")
    assert metadata["versions"] == ["1"]
    assert listed(metadata["inputs"], "datatype", "shape") == inputs
    assert listed(metadata["outputs"], "datatype", "shape") == outputs
    config = plain.ask("get_model_config", "cross_entropy", "1")
    config = config.get("config", config)
    assert listed(config["input"], "data_type", "dims") == inputs
    assert listed(config["output"], "data_type", "dims") == outputs
    for method in ("get_model_metadata", "get_model_config"):
        with pytest.raises(InferenceServerException, match="did you mean `mse`"):
            plain.ask(method, "msee")


def test_every_loss_takes_the_call_that_its_metadata_describes(plain, server):
    with lossd.Client(server.http) as client:
        for loss in client.losses():
            metadata, options = plain.ask("get_model_metadata", loss["name"]), dict(loss["example"])
            tensors = {
                it["name"]: np.array(options.pop(it["name"]), it["datatype"].lower().replace("fp", "float"))
                for it in metadata["inputs"]
            }
            result = plain.infer(
                loss["name"], tensors, [it["name"] for it in metadata["outputs"]], parameters=options
            )
            for output in metadata["outputs"]:
                array = result.as_numpy(output["name"])
                assert (np_to_triton_dtype(array.dtype), array.ndim) == (
                    output["datatype"],
                    len(output["shape"]),
                )
            expected = client.loss(loss["name"], **loss["example"]).value
            assert result.as_numpy("value") == pytest.approx(expected, rel=1e-4, abs=1e-6), loss["name"]
