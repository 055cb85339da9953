"""The gRPC interface beyond right answers."""

import grpc
import numpy as np
import pytest
import raw_clients as raw
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from raw_clients import SMALL_CALL

from lossd.v1 import lossd_pb2 as pb


@pytest.fixture(scope="module")
def stub(server):
    return raw.stub_for(server)


def code_of(call):
    with pytest.raises(grpc.RpcError) as failure:
        call()
    return failure.value.code().name


def test_an_error_names_its_field(stub):
    request = raw.message(pb.LossRequest, "cross_entropy", {"logits": [[0.0, 1.0]], "target": [5]})
    assert raw.unary(stub.Loss, request)["error"]["field"] == "target"


def test_a_long_name_does_not_overflow_the_status(stub):
    request = raw.message(pb.LossRequest, "mse", SMALL_CALL, {"語" * 15_000: 1})
    assert raw.unary(stub.Loss, request)["error"]["code"] == "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    "method", ["Loss", "Gradient", "Batch", "Stream", "ListLosses", "PutTensor", "GetTensor"]
)
def test_what_is_not_protobuf_is_refused(server, method):
    call = raw.channel_to(server).unary_unary(f"/lossd.v1.LossService/{method}")
    assert code_of(lambda: call(b"\xff\xff\xff")) == "INVALID_ARGUMENT"


def test_a_request_with_no_message_is_refused(server):
    call = raw.channel_to(server).stream_unary("/lossd.v1.LossService/Loss")
    assert code_of(lambda: call(iter([]))) == "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    ("size", "code"),
    [
        (0, "INVALID_ARGUMENT"),
        (3, "INVALID_ARGUMENT"),
        (5, "INVALID_ARGUMENT"),
        (2**63, "RESOURCE_EXHAUSTED"),
    ],
)
def test_pieces_must_add_up_to_their_size(stub, size, code):
    requests = [pb.LargeBatchRequest(size=size, data=b"\n\0"), pb.LargeBatchRequest(data=b"\n\0")]
    assert code_of(lambda: list(stub.LargeBatch(iter(requests)))) == code


def test_thousands_of_rpcs_at_once_all_wait_their_turn(server):
    (worker,) = server.workers()
    request, stubs = raw.message(pb.LossRequest, "mse", SMALL_CALL), [raw.stub_for(server) for _ in range(8)]
    assert all(stub.Loss(request).result.sum == 17 for stub in stubs)
    worker.suspend()
    try:
        calls = [stub.Loss.future(request) for stub in stubs for _ in range(300)]
    finally:
        worker.resume()
    assert {call.details() or call.code().name for call in calls} == {"OK"}


def test_the_catalogue_is_the_same_as_over_rest(server, stub):
    over_rest = raw.get(server, "/v1/losses").json()["losses"]
    listed = stub.ListLosses(pb.ListLossesRequest()).losses
    assert [(loss.name, loss.formula) for loss in listed] == [(d["name"], d["formula"]) for d in over_rest]
    assert [loss.name for loss in stub.ListLosses(pb.ListLossesRequest(name="mae")).losses] == ["mae"]
    assert code_of(lambda: stub.ListLosses(pb.ListLossesRequest(name="nothing"))) == "NOT_FOUND"


def test_health(server):
    health = HealthStub(raw.channel_to(server))
    for service in ("", "lossd.v1.LossService"):
        assert health.Check(HealthCheckRequest(service=service)).status == HealthCheckResponse.SERVING
    assert code_of(lambda: health.Check(HealthCheckRequest(service="other"))) == "NOT_FOUND"


def test_reflection(server):
    database = ProtoReflectionDescriptorDatabase(raw.channel_to(server))
    services = set(database.get_services())
    assert {"lossd.v1.LossService", "grpc.health.v1.Health"} <= services
    for service in services:
        assert database.FindFileContainingSymbol(service).service


def test_stored_tensors(server, stub):
    target = np.array([3, 5, 1.5], np.float32)
    first = pb.PutTensorRequest(tensor=pb.Tensor(dtype="float32", shape=[3], data=target.tobytes()[:5]))
    stored = stub.PutTensor(iter([first, pb.PutTensorRequest(data=target.tobytes()[5:])])).tensor
    listed = pb.PutTensorRequest(tensor=pb.Tensor(dtype="float32", values=target))
    assert stub.PutTensor(iter([listed])).tensor == stored
    assert raw.post_binary(server, "/v1/tensors", {"y": target}).json()["tensors"]["y"]["ref"] == stored.ref
    assert stub.GetTensor(pb.GetTensorRequest(ref=stored.ref)).tensor == stored
    assert stored in stub.ListTensors(pb.ListTensorsRequest()).tensors

    inputs = {"prediction": raw.to_tensor([1, 2, 3.5]), "target": pb.Tensor(ref=stored.ref)}
    assert stub.Loss(pb.LossRequest(loss="mse", inputs=inputs)).result.sum == 17
    stub.DeleteTensor(pb.DeleteTensorRequest(ref=stored.ref))
    assert code_of(lambda: stub.GetTensor(pb.GetTensorRequest(ref=stored.ref))) == "NOT_FOUND"


@pytest.mark.parametrize(
    "requests",
    [
        [],
        [{"data": b"1234"}],
        [{"tensor": {"dtype": "float32", "shape": [2]}, "data": b"1234"}],
        [{"tensor": {"dtype": "float32"}, "data": b"12345"}],
        [{"tensor": {"dtype": "float32"}}, {"tensor": {"dtype": "float32"}, "data": b"1234"}],
        [{"tensor": {"values": [1]}}, {"data": b"1234"}],
    ],
)
def test_bad_uploads(stub, requests):
    assert code_of(lambda: stub.PutTensor(pb.PutTensorRequest(**r) for r in requests)) == "INVALID_ARGUMENT"


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("options", [{"reduction": "sum"}, {"reduction": "none", "hessian": True}])
def test_a_large_reply_is_whole_and_holds_no_stray_memory(stub, dtype, options):
    prediction = (np.arange(600_001) % 1000).astype(dtype)
    request = raw.message(
        pb.GradientRequest, "mse", {"prediction": prediction, "target": 0 * prediction}, options
    )
    reply = stub.Gradient(request)
    assert np.array_equal(np.frombuffer(reply.result.gradients["prediction"].data, dtype), 2 * prediction)
    assert reply.result.sum == np.square(prediction, dtype=float).sum()
    assert not any(any(field.data) for field in UnknownFieldSet(reply))
