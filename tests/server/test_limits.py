"""Sizes, memory, deadlines and stalls."""

import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
import raw_clients as raw
import safetensors.numpy
from grpc_health.v1.health_pb2 import HealthCheckRequest
from raw_clients import SMALL_CALL, Socket, eventually, head
from servers import Server

from lossd.errors import ResourceExhausted, Unavailable
from lossd.v1 import lossd_pb2 as pb
from lossd_service.api.budget import Budget
from lossd_service.api.caching import cached_if_short

MIB = 1 << 20
BINARY = "Content-Type: application/x-safetensors"


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    sizes = {"request": "8MiB", "json": "1MiB", "pending": "64MiB", "store": "32MiB"}
    flags = [f"--max-{name}-size={size}" for name, size in sizes.items()]
    with Server(tmp_path_factory.mktemp("tight"), *flags) as server:
        yield server


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("impatient"), "--timeout", 3, "--idle-timeout", 1) as server:
        yield server


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("fresh"), "--api-key", "hush") as server:
        yield server


def zeros(size):
    """The inputs of an `mse` call of about this many bytes."""
    return {"prediction": np.zeros(size // 8, np.float32), "target": np.zeros(size // 8, np.float32)}


def pending(server):
    return raw.metric(server, "lossd_pending_bytes")


def assert_exhausted(error, mentions):
    assert error["code"] == "RESOURCE_EXHAUSTED"
    assert mentions in error["message"]


@raw.BOTH_PATHS
@pytest.mark.parametrize("connection", ["keep-alive", "close"])
def test_a_caller_who_sends_it_all_first_still_gets_the_refusal(tight, connection, v1):
    reply = raw.post_binary(tight, f"{v1}/loss/mse", zeros(40 * MIB), {"Connection": connection})
    assert reply.status == 413
    assert_exhausted(reply.error, "--max-request-size")


@pytest.mark.parametrize("path", ["/v1/loss/mse", "/v1/batch", "/v1/tensors"])
def test_large_json_is_pointed_to_the_binary_form(tight, path):
    for body in (b" " * (MIB + 1), iter([b" " * 4096] * 300)):
        error = raw.post(tight, path, body).error
        assert_exhausted(error, "--max-json-size")
        assert "safetensors" in error["message"]


def test_a_large_message(tight):
    stub, request = raw.stub_for(tight), raw.message(pb.LossRequest, "mse", zeros(9 * MIB))
    assert_exhausted(raw.unary(stub.Loss, request)["error"], "--max-request-size")
    with raw.HeldCall(tight, "Loss", [("lossd-size", str(9 * MIB))]) as call:
        assert "--max-request-size" in call.future.exception().details()
    far_too_large = raw.message(pb.LossRequest, "mse", zeros(50 * MIB))
    assert raw.unary(stub.Loss, far_too_large)["error"]["code"] == "RESOURCE_EXHAUSTED"


def test_a_large_message_does_not_end_its_stream(tight):
    calls = [raw.message(pb.Call, "mse", tensors) for tensors in (zeros(9 * MIB), SMALL_CALL)]
    replies = raw.stub_for(tight).Stream(
        pb.StreamRequest(id=i, calls=[call]) for i, call in enumerate(calls, 1)
    )
    outcomes = {reply.id: raw.from_outcome(reply.results[0]) for reply in replies}
    assert_exhausted(outcomes[1]["error"], "--max-request-size")
    assert outcomes[2]["sum"] == 17


def test_uploads_are_bound_by_the_store_and_replies_by_the_request_size(tight):
    stored = raw.post_binary(tight, "/v1/tensors", {"x": np.ones(3 * MIB, np.float32)}).json()["tensors"]["x"]
    call = {"coefficients": {"ref": stored["ref"]}}
    assert raw.post(tight, "/v1/loss/l1_penalty", call).json()["value"] == 3 * MIB
    assert_exhausted(raw.post(tight, "/v1/gradient/l1_penalty", call).error, "--max-request-size")
    reply = raw.post_binary(tight, "/v1/tensors", {"x": np.ones(30 * MIB, np.uint8)})
    assert reply.status == 507
    assert_exhausted(reply.error, "--max-store-size")


def test_a_batch_has_one_limit_for_all_its_replies(tight):
    stored = raw.post_binary(tight, "/v1/tensors", {"x": np.ones(MIB, np.float32)}).json()["tensors"]["x"]
    call = pb.Call(loss="l1_penalty", gradient=True, inputs={"coefficients": pb.Tensor(ref=stored["ref"])})
    error = raw.unary(raw.stub_for(tight).Batch, pb.BatchRequest(calls=[call] * 1000))["error"]
    assert_exhausted(error, "--max-request-size")


def test_ten_thousand_calls_in_a_batch_and_no_more(server):
    calls = [{"loss": "mae", "prediction": [i], "target": [0]} for i in range(10_001)]
    results = raw.post(server, "/v1/batch", {"calls": calls[:-1]}).json()["results"]
    assert [result["value"] for result in results] == list(range(10_000))
    assert_exhausted(raw.post(server, "/v1/batch", {"calls": calls}).error, "10,000")
    request = pb.BatchRequest(calls=[pb.Call()] * 10_001)
    assert_exhausted(raw.unary(raw.stub_for(server).Batch, request)["error"], "10,000")


def test_headers(server):
    assert raw.is_serving(server, {"Padding": "x" * 60_000})
    for headers in ({"Padding": "x" * 70_000}, {f"Padding-{i}": "x" * 100 for i in range(30_000)}):
        assert_exhausted(raw.post(server, "/v1/loss/mse", SMALL_CALL, headers).error, "64 KiB")
    with Socket(server.http_port, b"GET /" + b"x" * 5 * MIB) as endless:
        assert_exhausted(endless.read_reply().error, "64 KiB")
    stub, request = raw.stub_for(server), raw.message(pb.LossRequest, "mse", SMALL_CALL)
    assert raw.unary(stub.Loss, request, metadata=[("padding", "x" * 60_000)])["sum"] == 17
    assert_exhausted(raw.unary(stub.Loss, request, metadata=[("padding", "x" * 70_000)])["error"], "")


def test_overload_refuses_large_calls_at_once_and_still_serves_small_ones(tight):
    with ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(raw.HeldCall(tight, "Loss", [("lossd-size", str(8 * MIB))]))
        eventually(lambda: pending(tight) >= 48 * MIB)
        with Socket(tight.http_port, head("/v1/gradient/mse", 8 * MIB, BINARY)) as connection:
            reply = connection.read_reply()
        assert (reply.status, reply.error["code"], reply.headers["retry-after"]) == (503, "UNAVAILABLE", "1")
        request = raw.message(pb.LossRequest, "mse", zeros(7 * MIB))
        assert raw.unary(raw.stub_for(tight).Loss, request)["error"]["code"] == "UNAVAILABLE"
        assert raw.is_serving(tight)
    eventually(lambda: pending(tight) == 0)
    assert raw.unary(raw.stub_for(tight).Loss, request)["value"] == 0


def test_a_flood_of_messages_of_unknown_size_is_refused_before_it_fills_memory(start_server):
    server = start_server("--max-pending-size", "256MiB")
    (worker,) = server.workers()
    assert raw.is_serving(server)
    message = raw.message(pb.LossRequest, "mse", zeros(32 * MIB)).SerializeToString()
    before = most = worker.memory_info().rss
    channels = [raw.channel_to(server) for _ in range(32)]
    calls = [channel.unary_unary("/lossd.v1.LossService/Loss").future(message) for channel in channels]

    def all_done():
        nonlocal most
        most = max(most, worker.memory_info().rss)
        return all(call.done() for call in calls)

    eventually(all_done)
    assert {call.code().name for call in calls} <= {"OK", "UNAVAILABLE"}
    assert "OK" in {call.code().name for call in calls}
    assert most - before < 512 * MIB  # of the 1,024 that were sent


def test_a_body_that_does_not_come_gives_its_room_back(tight):
    with Socket(tight.http_port, head("/v1/gradient/mse", 8 * MIB, BINARY)):
        eventually(lambda: pending(tight) >= 16 * MIB)
        eventually(lambda: 0 < pending(tight) < MIB)


def test_the_budget_is_shared_and_keeps_room_for_small_requests():
    shares = [0, 0]
    first, second = (Budget(160 * MIB, shares, worker) for worker in range(2))
    with pytest.raises(ResourceExhausted, match="--max-pending-size"):
        first.resize(0, 161 * MIB)
    first.resize(0, 100 * MIB)
    with pytest.raises(Unavailable):
        second.resize(0, 55 * MIB)
    second.resize(0, 50 * MIB)
    for _ in range(10):
        second.resize(0, MIB)
    with pytest.raises(Unavailable):
        first.resize(0, 1)
    assert shares == [100 * MIB, 60 * MIB]


def test_only_the_largest_claim_of_scratch_is_held():
    budget = Budget(160 * MIB)
    for size in (50 * MIB, 100 * MIB, 100 * MIB, 50 * MIB):
        budget.claim_scratch(size, held=0)
    with pytest.raises(ResourceExhausted):
        budget.claim_scratch(161 * MIB, held=0)
    for size, left in ((100, 100), (50, 100), (100, 50), (50, 0)):
        budget.release_scratch(size * MIB)
        assert budget.held == left * MIB


def test_many_calls_on_one_ref_share_their_scratch(tight):
    ref = raw.post_binary(tight, "/v1/tensors", {"x": np.ones(MIB, np.float32)}).json()["tensors"]["x"]["ref"]
    call = {"prediction": {"ref": ref}, "target": {"ref": ref}}
    results = raw.post(tight, "/v1/batch", {"calls": [{"loss": "mse", **call}] * 100}).json()["results"]
    with ThreadPoolExecutor(20) as callers:
        results += callers.map(lambda _: raw.post(tight, "/v1/loss/mse", call).json(), range(20))
    assert results == [{"value": 0, "sum": 0, "count": MIB}] * 120
    eventually(lambda: pending(tight) == 0)


def test_the_lists_of_an_empty_reply_count_toward_its_size(tight):
    def empty(rows):
        return dict.fromkeys(("prediction", "target"), np.zeros((rows, 1, 1, 1, 1, 1, 1, 0)))

    as_json = {"Accept": "application/json"}
    gradient = raw.post_binary(tight, "/v1/gradient/mse", empty(3), as_json).json()["gradients"]["prediction"]
    assert gradient == [[[[[[[[]]]]]]]] * 3
    assert raw.post_binary(tight, "/v1/gradient/mse", empty(4_000_000)).status == 200
    assert_exhausted(raw.post_binary(tight, "/v1/gradient/mse", empty(4_000_000), as_json).error, "the reply")
    stored = raw.post_binary(tight, "/v1/tensors", empty(100_000)).json()["tensors"]
    call = {"loss": "mse", "gradient": True} | {name: {"ref": it["ref"]} for name, it in stored.items()}
    assert_exhausted(raw.post(tight, "/v1/batch", {"calls": [call] * 20}).error, "the reply")


@pytest.mark.parametrize(
    "method",
    [
        "grpc.health.v1.Health/Check",
        "grpc.health.v1.Health/Watch",
        "inference.GRPCInferenceService/ModelReady",
    ],
)
def test_a_probe_cannot_bring_a_large_message(fresh, method):
    (worker,) = fresh.workers()
    before = worker.memory_info().rss
    for size in (100_000, 200 * MIB):
        message = HealthCheckRequest(service="x" * size).SerializeToString()
        with raw.channel_to(fresh) as channel, pytest.raises(grpc.RpcError, match="64 KiB"):
            next(channel.unary_stream(f"/{method}")(message))
    assert worker.memory_info().rss - before < 100 * MIB  # a worker keeps the most that it has used


def test_long_text_is_not_cached():
    calls = []
    cached = cached_if_short(lambda *texts: calls.append(len(texts[1])))
    for text in (b"short", b" " * 60_000) * 2:
        cached("mse", text)
    assert calls == [5, 60_000, 60_000]


@raw.BOTH_PATHS
def test_the_timeout_stops_the_work(impatient, v1):
    reply = raw.post_binary(impatient, f"{v1}/loss/cross_entropy", raw.endless_call())
    assert (reply.status, reply.error["code"]) == (504, "DEADLINE_EXCEEDED")
    assert "--timeout" in reply.error["message"]
    eventually(lambda: pending(impatient) == 0)


def test_a_call_that_times_out_fails_alone(impatient):
    calls = [
        raw.message(pb.Call, "cross_entropy", raw.endless_call()),
        raw.message(pb.Call, "mse", SMALL_CALL),
    ]
    slow, quick = raw.stub_for(impatient).Batch(pb.BatchRequest(calls=calls)).results
    assert (slow.error.code, quick.result.sum) == ("DEADLINE_EXCEEDED", 17)


def test_the_callers_deadline_stops_the_work(server):
    stub, tensors = raw.stub_for(server), raw.endless_call()
    assert raw.post_binary(server, "/v1/loss/cross_entropy", tensors, {"Lossd-Timeout": "0.3"}).status == 504
    assert raw.post(server, "/v1/loss/mse", SMALL_CALL, {"Lossd-Timeout": "nan"}).status == 400
    request = raw.message(pb.LossRequest, "cross_entropy", tensors)
    assert raw.unary(stub.Loss, request, timeout=0.5)["error"]["code"] == "DEADLINE_EXCEEDED"
    message = pb.StreamRequest(calls=[raw.message(pb.Call, "cross_entropy", tensors)], timeout=0.3)
    assert next(stub.Stream(iter([message]))).results[0].error.code == "DEADLINE_EXCEEDED"
    eventually(lambda: pending(server) == 0)


@pytest.mark.parametrize("way", ["unary", "stream"])
def test_a_cancelled_rpc_stops_the_work(server, way):
    stub, calls = raw.stub_for(server), [raw.message(pb.Call, "cross_entropy", raw.endless_call())]
    if way == "unary":
        leave = stub.Batch.future(pb.BatchRequest(calls=calls)).cancel
    else:
        leave = stub.Stream(iter([pb.StreamRequest(calls=calls)])).cancel
    raw.wait_for_work(server)
    assert raw.is_serving(server)
    leave()
    eventually(lambda: pending(server) == 0)


def test_stalled_connections_are_closed_while_others_are_served(impatient):
    starts = [
        b"",
        b"POST /v1/loss/mse HTTP/1.1\r\nHost: loc",
        head("/v1/loss/mse", 100) + b"{",
        head("/v1/gradient/mse", 2 * MIB, BINARY) + bytes(MIB),
        head("/v1/tensors", 100, BINARY) + b"1",
        head(f"{raw.V1_OVER_ASGI}/loss/mse", 100),
        b"GET /healthz HTTP/1.1\r\n\r\n",
    ]
    with ExitStack() as stack:
        stalled = [stack.enter_context(Socket(impatient.http_port, start)) for start in starts * 29]
        stalled += [stack.enter_context(Socket(impatient.grpc_port)) for _ in range(20)]
        call = stack.enter_context(raw.HeldCall(impatient, "Loss"))
        assert raw.is_serving(impatient)
        assert "--idle-timeout" in stalled[2].read_reply().error["message"]
        assert "--idle-timeout" in call.future.exception().details()
        for connection in stalled:
            connection.read_until_closed()
    assert pending(impatient) == 0


@raw.BOTH_PATHS
def test_a_reader_that_stops_is_dropped(impatient, v1):
    body = safetensors.numpy.save(zeros(64 * MIB))
    with Socket(impatient.http_port, head(f"{v1}/gradient/mse", len(body), BINARY) + body) as connection:
        assert connection.read_head()[0] == 200
        eventually(lambda: pending(impatient) == 0)
        assert connection.read_until_closed() < 32 * MIB


def test_a_stream_may_idle_but_not_leave_its_replies_unread(impatient):
    requests = queue.SimpleQueue()
    replies = raw.stub_for(impatient).Stream(iter(requests.get, None))
    with Socket(impatient.http_port) as clock:
        clock.read_until_closed()
    requests.put(pb.StreamRequest(id=1))
    assert next(replies).id == 1

    for _ in range(40):
        requests.put(pb.StreamRequest(calls=[raw.message(pb.Call, "mse", zeros(2 * MIB), gradient=True)]))
    requests.put(None)
    eventually(lambda: pending(impatient) > 0)
    eventually(lambda: pending(impatient) == 0)
    with pytest.raises(grpc.RpcError):
        list(replies)
