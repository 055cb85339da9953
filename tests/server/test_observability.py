"""Metrics, logs and traces."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import raw_clients as raw
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from raw_clients import SMALL_CALL, eventually
from servers import Server

from lossd.v1 import lossd_pb2 as pb


@pytest.fixture(scope="module")
def collector():
    """An OTLP endpoint that keeps the spans that it gets."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["content-length"]))
            )
            spans.extend(
                s
                for resource in request.resource_spans
                for scope in resource.scope_spans
                for s in scope.spans
            )
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as endpoint:
        threading.Thread(target=endpoint.serve_forever, daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{endpoint.server_port}", spans=spans)
        endpoint.shutdown()


@pytest.fixture(scope="module")
def watched(tmp_path_factory, collector):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
    with Server(
        tmp_path_factory.mktemp("watched"), "--workers", 2, "--access-log", "--log-level", "error", env=env
    ) as server:
        yield server


def log_line(server, request_id):
    eventually(lambda: f'"{request_id}"' in server.log())
    (line,) = (line for line in server.log().splitlines() if f'"{request_id}"' in line)
    return json.loads(line)


def test_calls_are_counted_over_all_workers(watched):
    for _ in range(30):  # each on a new connection, so both workers get some
        raw.post(watched, "/v1/loss/mae", SMALL_CALL)
    raw.post(watched, "/v1/loss/mae", {"prediction": [1]})
    raw.post(watched, "/v1/loss/my-own-text", SMALL_CALL)
    calls = [("mae", SMALL_CALL), ("rmse", SMALL_CALL), ("mae", {}), ("my-own-text", {}), ("mae", SMALL_CALL)]
    raw.stub_for(watched).Batch(pb.BatchRequest(calls=[raw.message(pb.Call, *call) for call in calls]))

    for loss, transport, code, count in [
        ("mae", "rest", "OK", 30),
        ("mae", "rest", "INVALID_ARGUMENT", 1),
        ("unknown", "rest", "NOT_FOUND", 1),
        ("mae", "grpc", "OK", 2),
        ("rmse", "grpc", "OK", 1),
        ("mae", "grpc", "INVALID_ARGUMENT", 1),
        ("unknown", "grpc", "NOT_FOUND", 1),
    ]:
        assert raw.metric(watched, "lossd_calls_total", loss=loss, transport=transport, code=code) == count
    assert raw.metric(watched, "lossd_request_duration_seconds_bucket", loss="mae", le="+Inf") == 31
    assert raw.metric(watched, "lossd_request_duration_seconds_count", loss="batch") == 1
    assert raw.metric(watched, "lossd_block_duration_seconds_count", path="eager") >= 31
    assert raw.metric(watched, "lossd_block_calls_sum") >= 33
    assert raw.metric(watched, "lossd_queue_wait_seconds_sum") > 0
    assert b"my-own-text" not in raw.get(watched, "/metrics").body


def test_the_size_of_the_store(watched):
    raw.post_binary(watched, "/v1/tensors", {"x": np.zeros(1000)})
    assert 8000 <= raw.metric(watched, "lossd_store_bytes") < 9000
    assert raw.metric(watched, "lossd_operation_duration_seconds_count", operation="put", code="OK") == 1


def test_freed_memory_goes_back_once_large_calls_cease(server):
    (worker,) = server.workers()
    tensors = {"prediction": np.ones(20_000_000, np.float32), "target": np.ones(20_000_000, np.float32)}
    assert raw.post_binary(server, "/v1/gradient/mse", tensors).status == 200
    busy = worker.memory_info().rss
    eventually(lambda: worker.memory_info().rss < busy - 200e6)


def test_a_log_line_has_the_request_id_and_no_tensor_contents(watched):
    reply = raw.post(watched, "/v1/loss/cross_entropy", {"logits": [[0, 1]], "target": [98765]})
    assert "98765" in reply.error["message"]
    line = log_line(watched, reply.headers["x-request-id"])
    assert line.items() >= {"loss": "cross_entropy", "code": "INVALID_ARGUMENT", "field": "target"}.items()
    assert "98765" not in str({**line, "request_id": None})


def test_no_name_that_a_caller_makes_up_is_logged(watched):
    secret, zero = "ann@example.com", {"datatype": "FP64", "shape": [1], "data": [0]}
    replies = [
        raw.post(watched, "/v1/loss/mse", {**SMALL_CALL, secret: 1}),
        raw.post(watched, "/v1/loss/mse", {secret: [[1], 2]}),
        raw.post(watched, f"/v1/loss/mse?{secret}", SMALL_CALL),
        raw.post(watched, f"/v1/loss/{secret}", SMALL_CALL),
        raw.post(watched, "/v1/batch", {secret: 1}),
        raw.post(watched, "/v1/tensors", {secret: "text"}),
        raw.get(watched, f"/v1/tensors?{secret}"),
        raw.post(watched, "/v2/models/mse/infer", {"inputs": [{"name": secret, **zero}]}),
    ]
    request = raw.message(pb.LossRequest, "mse", SMALL_CALL, {secret: 1})
    error = raw.unary(raw.stub_for(watched).Loss, request, metadata=[("x-request-id", "made-up")])["error"]
    assert secret in error["message"] and all(secret.encode() in reply.body for reply in replies)
    for request_id in (*(reply.headers["x-request-id"] for reply in replies), "made-up"):
        assert log_line(watched, request_id)["field"] in ("unknown", "loss")
    assert secret not in watched.log()


def test_a_callers_request_id_is_kept_if_it_is_plain(watched):
    assert raw.get(watched, "/v1/info", {"X-Request-Id": "mine-1"}).headers["x-request-id"] == "mine-1"
    assert (
        "<"
        not in raw.post(watched, "/v1/loss/mse", SMALL_CALL, {"X-Request-Id": "<b>"}).headers["x-request-id"]
    )
    request = raw.message(pb.LossRequest, "mse", SMALL_CALL)
    raw.stub_for(watched).Loss(request, metadata=[("x-request-id", "mine-2")])
    assert log_line(watched, "mine-2").items() >= {"transport": "grpc", "code": "OK"}.items()


def test_a_log_that_nobody_reads_does_not_stop_the_server(tmp_path):
    os.mkfifo(tmp_path / "log")
    with open(tmp_path / "log", "rb+", buffering=0), Server(tmp_path, "--access-log") as server:
        assert all(raw.is_serving(server) for _ in range(500))  # twice what the pipe holds


def test_spans_continue_the_callers_trace(watched, collector):
    traces, parent = {"rest": "ab" * 16, "grpc": "cd" * 16}, "12" * 8
    raw.post(watched, "/v1/loss/mse", SMALL_CALL, {"traceparent": f"00-{traces['rest']}-{parent}-01"})
    request = raw.message(pb.LossRequest, "mse", SMALL_CALL)
    raw.stub_for(watched).Loss(request, metadata=[("traceparent", f"00-{traces['grpc']}-{parent}-01")])
    eventually(lambda: {span.trace_id.hex() for span in collector.spans} >= set(traces.values()))
    for transport, trace in traces.items():
        (span,) = (span for span in collector.spans if span.trace_id.hex() == trace)
        attributes = {entry.key: entry.value.string_value for entry in span.attributes}
        assert (span.name, span.parent_span_id.hex()) == ("lossd.loss", parent)
        assert (attributes["lossd.loss"], attributes["lossd.transport"]) == ("mse", transport)
        assert span.end_time_unix_nano > span.start_time_unix_nano
