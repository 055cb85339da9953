"""The protocol is under the same keys, limits and metrics as the rest."""

import gzip
import time

import grpc
import httpx
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from benchmarks.harness import peak_memory, reset_peak_memory
from prometheus_client.parser import text_string_to_metric_families
from servers import PATIENCE, Server
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

KEY = {"authorization": "Bearer secret"}
MIB = 1 << 20


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    flags = "--api-key secret --max-request-size 8MiB --max-json-size 64KiB --max-pending-size 64MiB"
    with Server(tmp_path_factory.mktemp("guarded"), *flags.split()) as server:
        yield server


@pytest.fixture(params=["http", "grpc"])
def transport(request):
    return request.param


def connect(server, transport):
    return getattr(tritonclient, transport).InferenceServerClient(
        getattr(server, transport).partition("//")[2]
    )


def infer(server, transport, size=1, loss="mse", headers=KEY, binary=True, **more):
    inputs = [
        getattr(tritonclient, transport).InferInput(name, [size], "FP32") for name in ("prediction", "target")
    ]
    for value, one in enumerate(inputs):
        one.set_data_from_numpy(
            np.full(size, value, np.float32), **({} if binary else {"binary_data": False})
        )
    with connect(server, transport) as client:
        return client.infer(loss, inputs, headers=dict(headers), **more).as_numpy("sum")


def metric(server, name, **labels):
    families = text_string_to_metric_families(httpx.get(f"{server.http}/metrics", headers=KEY).text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def test_only_the_probes_are_open(guarded, transport):
    with connect(guarded, transport) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("mse", "1")
        for headers in ({}, {"authorization": "Bearer wrong"}):
            for ask, name in (
                (client.get_server_metadata, ()),
                (client.get_model_metadata, ("mse",)),
                (client.get_model_config, ("mse",)),
            ):
                with pytest.raises(InferenceServerException, match=r"401|UNAUTHENTICATED"):
                    ask(*name, headers=headers)
            with pytest.raises(InferenceServerException, match=r"(401|UNAUTHENTICATED).* key"):
                infer(guarded, transport, headers=headers)
        assert client.get_model_metadata("mse", headers=dict(KEY))
    assert infer(guarded, transport) == 1


def test_a_stream_needs_the_key_and_outlives_a_refusal(guarded):
    large = service_pb2.ModelInferRequest(model_name="mse", id="large", raw_input_contents=[bytes(9 * MIB)])
    with grpc.insecure_channel(guarded.grpc.partition("//")[2]) as channel:
        stream = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            next(stream(iter([large])))
        requests = [large, service_pb2.ModelInferRequest(model_name="msee", id="next")]
        first, second = stream(iter(requests), metadata=KEY.items())
    assert first.infer_response.id == "large" and "--max-request-size" in first.error_message
    assert second.infer_response.id == "next" and "no loss named" in second.error_message


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_the_request_limit_counts_unpacked_bytes(guarded, transport, compression):
    packed = {
        "request_compression_algorithm" if transport == "http" else "compression_algorithm": compression
    }
    assert infer(guarded, transport, MIB - 100, **packed) == MIB - 100
    with pytest.raises(InferenceServerException, match=r"(413|RESOURCE_EXHAUSTED).*--max-request-size"):
        infer(guarded, transport, MIB + 100, **packed)


def test_a_bomb_is_not_unpacked(guarded, transport):
    (worker,) = guarded.workers()
    reset_peak_memory(worker)
    before = peak_memory(worker)
    packed = {"request_compression_algorithm" if transport == "http" else "compression_algorithm": "gzip"}
    with pytest.raises(InferenceServerException, match=r"413|RESOURCE_EXHAUSTED"):
        infer(guarded, transport, 25 * MIB, **packed)
    assert peak_memory(worker) - before < 120 * MIB  # of 200


def test_the_json_limit(guarded):
    with pytest.raises(InferenceServerException, match=r"413.*--max-json-size.*binary data"):
        infer(guarded, "http", 20_000, binary=False)
    url = f"{guarded.http}/v2/models/mse/infer"
    for headers, body in (
        ({"Inference-Header-Content-Length": "70000"}, b" " * 80_000),
        ({"Content-Encoding": "gzip"}, gzip.compress(b" " * 80_000)),
        ({}, iter([b" " * 80_000])),
    ):
        reply = httpx.post(url, content=body, headers=KEY | headers)
        assert reply.status_code == 413 and "--max-json-size" in reply.json()["error"]


def test_the_timeout_parameter_is_a_deadline(guarded, transport):
    with pytest.raises(InferenceServerException, match=r"504|DEADLINE_EXCEEDED"):
        infer(guarded, transport, MIB - 100, timeout=1)


def test_calls_are_counted_and_their_memory_is_given_back(guarded, transport):
    labels = {"loss": "mae", "transport": {"http": "rest"}.get(transport, transport)}
    infer(guarded, transport, loss="mae")
    with pytest.raises(InferenceServerException):
        infer(guarded, transport, loss="mae", parameters={"reduction": "median"})
    for code in ("OK", "INVALID_ARGUMENT"):
        assert metric(guarded, "lossd_calls_total", code=code, **labels) == 1
    assert metric(guarded, "lossd_request_duration_seconds_count", **labels) >= 1
    deadline = time.monotonic() + PATIENCE
    while metric(guarded, "lossd_pending_bytes"):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_readiness_goes_off_when_the_server_drains(start_server):
    server = start_server("--drain-delay", 60)
    server.process.terminate()
    deadline = time.monotonic() + PATIENCE
    with connect(server, "http") as http, connect(server, "grpc") as rpc:
        while http.is_server_ready():
            assert time.monotonic() < deadline
            time.sleep(0.05)
        for client in (http, rpc):
            assert (
                client.is_server_live() and not client.is_server_ready() and not client.is_model_ready("mse")
            )
    for worker in server.workers():
        worker.kill()
