"""Callers that use none of lossd's client or codecs: http.client, the generated stubs and `safetensors`."""

import http.client
import json
import queue
import socket
import time
from typing import NamedTuple

import grpc
import numpy as np
import pytest
import safetensors.numpy
from prometheus_client.parser import text_string_to_metric_families
from servers import PATIENCE

from lossd.v1 import lossd_pb2 as pb
from lossd.v1.lossd_pb2_grpc import LossServiceStub

BINARY = {"Content-Type": "application/x-safetensors"}
V1 = "/v1"
V1_OVER_ASGI = "/v%31"  # a path with an escape is left to the ASGI app
BOTH_PATHS = pytest.mark.parametrize("v1", [V1, V1_OVER_ASGI], ids=["protocol", "asgi"])
SMALL_CALL = {"prediction": [1, 2, 3], "target": [3, 5, 1]}
SMALL_VALUE = 17 / 3


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        def refuse(word):
            raise AssertionError(f"a bare {word} is not JSON")

        assert self.headers["content-type"] == "application/json"
        return json.loads(self.body, parse_constant=refuse)

    @property
    def error(self):
        return self.json()["error"]

    def tensors(self):
        assert self.headers["content-type"] == BINARY["Content-Type"], self.body
        return safetensors.numpy.load(self.body)


def request(server, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", server.http_port, timeout=PATIENCE)
    try:
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())
    finally:
        connection.close()


def get(server, path, headers=None):
    return request(server, "GET", path, None, headers)


def post(server, path, body, headers=None):
    return request(server, "POST", path, body, headers)


def post_binary(server, path, tensors, headers=None):
    return post(server, path, safetensors.numpy.save(tensors), BINARY | (headers or {}))


def is_serving(server, headers=None):
    return abs(post(server, "/v1/loss/mse", SMALL_CALL, headers).json()["value"] - SMALL_VALUE) < 1e-12


def head(path, size, *headers):
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {size}", *headers]
    return "\r\n".join([*lines, "", ""]).encode()


class Socket:
    """A connection for sending what no well-behaved client would."""

    def __init__(self, port, first=b""):
        self.socket = socket.create_connection(("127.0.0.1", port), PATIENCE)
        self.file = self.socket.makefile("rb")
        self.send = self.socket.sendall
        self.send(first)

    def read_head(self):
        return int(self.file.readline().split()[1]), http.client.parse_headers(self.file)

    def read_reply(self):
        status, headers = self.read_head()
        return Reply(status, headers, self.file.read(int(headers["content-length"])))

    def read_until_closed(self):
        received = 0
        try:
            while chunk := self.file.read1(1 << 20):
                received += len(chunk)
        except ConnectionResetError:
            pass
        return received

    def close(self):
        self.file.close()
        self.socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def channel_to(server):
    options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", options)


def stub_for(server):
    return LossServiceStub(channel_to(server))


def to_tensor(array, listed=False):
    array = np.asarray(array)
    if listed and array.ndim:
        return pb.Tensor(shape=array.shape, values=array.ravel())
    return pb.Tensor(dtype=array.dtype.name, shape=array.shape, data=array.tobytes())


def from_tensor(tensor):
    flat = np.array(tensor.values) if tensor.values else np.frombuffer(tensor.data, tensor.dtype)
    return flat.reshape(tensor.shape)


def as_text(value):
    if isinstance(value, list):
        return ",".join(value)
    return value if isinstance(value, str) else json.dumps(value)


def message(kind, loss, tensors, options=None, listed=False, **fields):
    inputs = {name: to_tensor(array, listed) for name, array in tensors.items()}
    texts = {name: as_text(value) for name, value in (options or {}).items() if value is not None}
    return kind(loss=loss, inputs=inputs, options=texts, **fields)


def from_outcome(outcome):
    """An `Outcome` or a unary response, laid out like a JSON reply."""
    if not outcome.HasField("result"):
        return {"error": {name: getattr(outcome.error, name) for name in ("code", "message", "field")}}
    result = outcome.result
    reply = {
        name: getattr(result, name) for name in ("value", "sum", "count", "penalty") if result.HasField(name)
    }
    if result.HasField("terms"):
        reply["terms"] = from_tensor(result.terms)
    for group in ("gradients", "hessians"):
        reply[group] = {name: from_tensor(tensor) for name, tensor in getattr(result, group).items()}
    return reply


def unary(method, request, **keywords):
    try:
        return from_outcome(method(request, **keywords))
    except grpc.RpcError as error:
        field = dict(error.trailing_metadata() or ()).get("lossd-field-bin", b"").decode()
        return {"error": {"code": error.code().name, "message": error.details(), "field": field}}


def metric(server, name, headers=None, **labels):
    """The sum of the samples of this name that have these labels."""
    families = text_string_to_metric_families(get(server, "/metrics", headers).body.decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def eventually(condition):
    deadline = time.monotonic() + PATIENCE / 3
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def endless_call():
    """Inputs of a few megabytes for `cross_entropy` that would take minutes: 4e10 logits."""
    ones = np.ones((2_000_000, 1), np.float32)
    return {"features": ones, "coefficients": ones[:20_000], "target": np.zeros(len(ones), np.int8)}


def wait_for_work(server):
    """Returns once the server's one worker has computed for a while."""
    (worker,) = server.workers()
    before = worker.cpu_times().user
    eventually(lambda: worker.cpu_times().user > before + 0.3)


class HeldCall:
    """An RPC with one reply, whose headers have been sent but whose message waits for `send`."""

    def __init__(self, server, method, metadata=None):
        self._messages = queue.SimpleQueue()
        self._channel = channel_to(server)
        call = self._channel.stream_unary(f"/lossd.v1.LossService/{method}")
        self.future = call.future(iter(self._messages.get, None), PATIENCE, metadata)

    def send(self, request):
        self._messages.put(request.SerializeToString())
        self._messages.put(None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._messages.put(None)
        self._channel.close()
