"""Keys, TLS, and the refusal of other sites' pages."""

import json
import ssl
import urllib.request

import grpc
import numpy as np
import pytest
import raw_clients as raw
import safetensors.numpy
import trustme
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from raw_clients import SMALL_CALL, Socket, head
from servers import Server

from lossd.v1 import lossd_pb2 as pb
from lossd.v1.lossd_pb2_grpc import LossServiceStub

KEYS = ["secret-one", "secret-two", "secret-from-file"]
SMALL_MESSAGE = raw.message(pb.LossRequest, "mse", SMALL_CALL)


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("locked")
    (folder / "keys").write_text(f"# rotated in May\n\n{KEYS[2]}\n")
    flags = ["--api-key", KEYS[0], "--api-key", KEYS[1], "--api-key-file", folder / "keys"]
    with Server(folder, *flags, "--access-log", "--log-level", "debug") as server:
        yield server


@pytest.mark.parametrize("key", KEYS)
def test_each_key_works_and_is_never_logged(locked, key):
    assert raw.is_serving(locked, {"Authorization": f"Bearer {key}"})
    assert (
        raw.stub_for(locked).Loss(SMALL_MESSAGE, metadata=[("authorization", f"bearer {key}")]).result.sum
        == 17
    )
    assert b"secret" not in raw.get(locked, "/v1/info", {"Authorization": f"Bearer {key}"}).body
    raw.get(
        locked, "/v1/info", {"Authorization": f"Bearer {key}x", "X-Request-Id": f"last-{KEYS.index(key)}"}
    )
    raw.eventually(lambda: f"last-{KEYS.index(key)}" in locked.log())
    assert "secret" not in locked.log()


@pytest.mark.parametrize(
    "value",
    [None, "Bearer", "Bearer secret-on", "Bearer secret-one1", "secret-one", "Bearer # rotated in May"],
)
def test_a_wrong_key_is_refused(locked, value):
    reply = raw.post(locked, "/v1/loss/mse", SMALL_CALL, value and {"Authorization": value})
    assert (reply.status, reply.error["code"], reply.headers["www-authenticate"]) == (
        401,
        "UNAUTHENTICATED",
        "Bearer",
    )
    over_grpc = raw.unary(
        raw.stub_for(locked).Loss, SMALL_MESSAGE, metadata=value and [("authorization", value)]
    )
    assert over_grpc["error"]["code"] == "UNAUTHENTICATED"


def test_only_probes_and_pages_are_open(locked):
    for path in ("/healthz", "/readyz", "/", "/docs", "/openapi.json"):
        assert raw.get(locked, path).status == 200
    for path in ("/metrics", "/v1/info", "/v1/losses", "/v1/tensors", "/v1/nothing", "/healthz/../v1/info"):
        assert raw.get(locked, path).status == 401
    assert raw.get(locked, "/static/../v1/info").status == 404
    for path in ("/v1/batch", "/v1/tensors", "/v1/loss/%6dse"):
        assert raw.post(locked, path, {}).status == 401

    channel = raw.channel_to(locked)
    assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
    methods = [
        f"lossd.v1.LossService/{m.name}" for m in pb.DESCRIPTOR.services_by_name["LossService"].methods
    ]
    for method in [*methods, "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]:
        assert raw.unary(channel.unary_unary(f"/{method}"), b"")["error"]["code"] == "UNAUTHENTICATED"


@pytest.mark.parametrize("path", ["/v1/loss/mse", "/v1/tensors"])
def test_the_key_is_checked_before_the_body_is_sent(locked, path):
    with Socket(locked.http_port, head(path, 100_000_000)) as connection:
        assert connection.read_reply().status == 401


def test_the_key_is_checked_before_the_message_is_sent(locked):
    with raw.HeldCall(locked, "Loss") as call:
        assert call.future.exception().code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "other.example", "Origin": "http://other.example"},
        {"Host": "localhost.other.example"},
        {"Host": "127.0.0.1.other.example:8000"},
        {"Host": "[oops"},
    ],
)
def test_with_no_key_other_sites_are_refused(server, locked, headers):
    for reply in (
        raw.post(server, "/v1/loss/mse", SMALL_CALL, headers),
        raw.get(server, "/v1/tensors", headers),
    ):
        assert (reply.status, reply.error["code"]) == (403, "PERMISSION_DENIED")
    assert raw.is_serving(locked, {**headers, "Authorization": f"Bearer {KEYS[0]}"})


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "127.0.0.1:9", "[::1]:8000"])
def test_its_own_page_is_served(server, host):
    assert raw.is_serving(server, {"Host": host, "Origin": f"http://{host}"})


def test_tls_on_both_ports(start_server, tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert")
    certificate.private_key_pem.write_to_path(tmp_path / "key")
    server = start_server("--tls-cert", tmp_path / "cert", "--tls-key", tmp_path / "key", "--idle-timeout", 3)
    assert (server.http[:8], server.grpc[:8]) == ("https://", "grpcs://")
    silent = [Socket(server.http_port), Socket(server.grpc_port)]

    context = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    with urllib.request.urlopen(
        f"{server.http}/v1/loss/mse", json.dumps(SMALL_CALL).encode(), context=context
    ) as reply:
        assert json.load(reply)["sum"] == 17
    prediction = np.arange(3_000_000.0)
    body = safetensors.numpy.save({"prediction": prediction, "target": np.zeros_like(prediction)})
    request = urllib.request.Request(f"{server.http}/v1/gradient/mse?reduction=sum", body, raw.BINARY)
    with urllib.request.urlopen(request, context=context) as reply:
        assert np.array_equal(safetensors.numpy.load(reply.read())["gradients.prediction"], 2 * prediction)

    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    with grpc.secure_channel(f"127.0.0.1:{server.grpc_port}", credentials) as channel:
        assert LossServiceStub(channel).Loss(SMALL_MESSAGE).result.sum == 17
    with pytest.raises(ConnectionError):
        raw.get(server, "/healthz")
    assert raw.unary(raw.stub_for(server).Loss, SMALL_MESSAGE)["error"]["code"] == "UNAVAILABLE"
    for connection in silent:
        with connection:
            assert connection.read_until_closed() == 0
