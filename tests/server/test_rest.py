"""The REST interface beyond right answers: odd bodies, odd HTTP, the catalogue, stored tensors and pages."""

import json

import numpy as np
import pytest
import raw_clients as raw
import safetensors.numpy
from raw_clients import SMALL_CALL, SMALL_VALUE, Socket, head

SMALL_BODY = json.dumps(SMALL_CALL).encode()
SMALL_REQUEST = head("/v1/loss/mse", len(SMALL_BODY)) + SMALL_BODY


@pytest.mark.parametrize(
    ("body", "mentions"),
    [
        (b"", "empty"),
        (b"{", "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[1, 2]", "JSON object"),
        (b"[" * 100_000, "nested"),
        (b'{"prediction": [[1,2],[3,[4]]], "target": [[1,2],[3,4]]}', "prediction[1, 1] is a list"),
        (b'{"prediction": [[1,2],[[],[3,4]]], "target": [[1,2],[3,4]]}', "prediction[1, 0] is a list"),
        (b'{"prediction": [[1,2],3], "target": [[1,2],[3,4]]}', "prediction[1] is not a list"),
        (b'{"prediction": [[1],[2,3],[]], "target": [1,2,3]}', "prediction[1] has length 2"),
        (b'{"prediction": [1,"2"], "target": [1,2]}', "prediction[1] is a string"),
        (b'{"prediction": [1,{}], "target": [1,2]}', "prediction[1] is an object"),
        (b'{"prediction": [1,NaN], "target": [1,2]}', "prediction[1]"),
        (b'{"prediction": [[[[[[[[[1]]]]]]]]], "target": 1}', "8 axes"),
        (b'{"prediction": [1%b], "target": [1]}' % (b"0" * 400), "too large"),
        (b'{"prediction": 1%b, "target": 1}' % (b"0" * 400), "prediction"),
        (b'{"prediction": {"ref": 3}, "target": [1]}', "sha256"),
        (b'{"prediction": {"ref": "../../x"}, "target": [1]}', "ref"),
        (b'{"prediction": [1], "target": [1], "target": [2]}', "twice"),
        (b'{"prediction": [1], "target": [1], "\\ud800": 1}', "?"),
        (b'{"prediction": [1], "target": [1], "reduction": ["sum"]}', "reduction"),
        (b'{"prediction": [1], "target": [1], "wrt": [["prediction"]]}', "wrt"),
        (b'{"prediction": [1], "target": [1], "wrt": [{}]}', "wrt"),
        (b'{"predictions": [1], "target": [1]}', "prediction"),
        (safetensors.numpy.save({"prediction": np.ones(2)}), "Content-Type"),
    ],
    ids=lambda value: repr(value)[:70],
)
def test_a_malformed_body_is_explained(server, body, mentions):
    reply = raw.post(server, "/v1/gradient/mse", body)
    assert (reply.status, reply.error["code"]) == (400, "INVALID_ARGUMENT")
    assert mentions in reply.error["message"]


@pytest.mark.parametrize(
    ("body", "value"),
    [
        (b'{"prediction": [true, false], "target": [0, 0], "scale": null, "sample_weight": null}', 0.5),
        (b'{"prediction": [-Infinity, 2], "target": [0, 0], "sample_weight": [0, 1]}', 4),
        (b'{"prediction": "-Infinity", "target": 0}', "Infinity"),
        (b'{"prediction": 3, "target": true}', 4),
        (b'{"prediction": [36893488147419103232], "target": [0]}', 2.0**130),
        (b'{"prediction": [[], []], "target": [[], []]}', 0),
        (b'\xef\xbb\xbf{"prediction": [2], "target": [0]}', 4),
    ],
)
def test_every_way_to_write_a_number(server, body, value):
    form = {"Content-Type": "application/x-www-form-urlencoded"}  # what `curl -d` says
    assert raw.post(server, "/v1/loss/mse", body, form).json()["value"] == value


def test_the_query_adds_options_but_never_overrides(server):
    assert raw.post(server, "/v1/loss/mse?reduction=sum", SMALL_CALL).json()["value"] == 17
    assert raw.post(server, "/v1/loss/mse?scale=2", {**SMALL_CALL, "scale": 3}).error["field"] == "scale"
    assert raw.post(server, "/v1/loss/mse?scale=2&scale=3", SMALL_CALL).error["field"] == "scale"
    assert raw.post(server, "/v1/batch?scale=2", {"calls": []}).status == 400


def test_a_malformed_call_in_a_batch_fails_alone(server):
    good = {"loss": "mse", **SMALL_CALL}
    calls = [3, SMALL_CALL, {**good, "gradient": "yes"}, {**good, "target": [[1], []]}, good]
    *errors, last = raw.post(server, "/v1/batch", {"calls": calls}).json()["results"]
    assert [entry["error"].get("field") for entry in errors] == [None, "loss", "gradient", "target"]
    assert last == {"value": pytest.approx(SMALL_VALUE), "sum": 17, "count": 3}
    for body in ({}, {"calls": 3}, {"calls": [], "more": 1}):
        assert raw.post(server, "/v1/batch", body).status == 400


def test_unknown_routes_and_methods_get_json_errors(server):
    assert raw.get(server, "/v1/nothing").error["code"] == "NOT_FOUND"
    for path, allowed in (("/v1/loss/mse", "POST"), ("/v1/losses", "GET"), ("/v1/tensors", "GET, POST")):
        reply = raw.request(server, "PUT", path)
        assert (reply.status, reply.headers["allow"], reply.error["code"]) == (
            405,
            allowed,
            "INVALID_ARGUMENT",
        )
    assert (
        "Content-Encoding"
        in raw.post(server, "/v1/loss/mse", b"x", {"Content-Encoding": "gzip"}).error["message"]
    )


def test_a_body_may_come_in_chunks_or_byte_by_byte(server):
    assert raw.post(server, "/v1/loss/mse", iter([SMALL_BODY[:9], SMALL_BODY[9:]])).json()["sum"] == 17
    with Socket(server.http_port) as connection:
        for byte in SMALL_REQUEST * 2:
            connection.send(bytes([byte]))
        assert [connection.read_reply().json()["sum"] for _ in range(2)] == [17, 17]


def test_pipelined_requests_are_answered_in_order(server):
    large = safetensors.numpy.save({"prediction": np.full(300_000, 2.0), "target": np.zeros(300_000)})
    requests = [head("/v1/loss/mse", len(large), "Content-Type: application/x-safetensors") + large]
    for i in range(300):
        body = json.dumps({"prediction": [i], "target": [0] if i % 7 else [0, 0]}).encode()
        requests.append(head("/v1/loss/mse", len(body)) + body)
    with Socket(server.http_port, b"".join(requests) + b"GET /healthz HTTP/1.1\r\n\r\n") as connection:
        assert connection.read_reply().tensors()["value"] == 4
        assert [connection.read_reply().json().get("value") for _ in range(300)] == [
            i * i if i % 7 else None for i in range(300)
        ]
        assert connection.read_reply().json() == {"status": "ok"}
        connection.send(SMALL_REQUEST)
        assert connection.read_reply().status == 200


@pytest.mark.parametrize(
    "request_bytes",
    [
        head("/v1/loss/mse", len(SMALL_BODY), "Connection: close") + SMALL_BODY,
        SMALL_REQUEST.replace(b"HTTP/1.1", b"HTTP/1.0"),
        SMALL_REQUEST + b"garbage\r\n\r\n",
    ],
    ids=["close", "1.0", "garbage"],
)
def test_the_last_request_is_answered_before_the_connection_closes(server, request_bytes):
    with Socket(server.http_port, request_bytes) as connection:
        assert connection.read_reply().json()["sum"] == 17
        assert connection.read_until_closed() == 0


def test_an_offer_of_http2_is_passed_over(server):
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")
    with Socket(server.http_port, head("/v1/loss/mse", len(SMALL_BODY), *offer) + SMALL_BODY) as connection:
        assert connection.read_reply().json()["sum"] == 17


@pytest.mark.parametrize(
    "garbage",
    [
        b"\x16\x03\x01\x02\x00",
        head("/v1/loss/mse", -1),
        head("/v1/loss/mse", 3, "Transfer-Encoding: chunked"),
        b"CONNECT localhost:1 HTTP/1.1\r\n\r\n",
    ],
)
def test_what_is_not_http_is_refused(server, garbage):
    with Socket(server.http_port, garbage) as connection:
        assert connection.read_reply().error["code"] == "INVALID_ARGUMENT"


@raw.BOTH_PATHS
def test_a_caller_who_asks_first_is_told_to_continue(server, v1):
    with Socket(
        server.http_port, head(f"{v1}/loss/mse", len(SMALL_BODY), "Expect: 100-continue")
    ) as connection:
        assert connection.read_head()[0] == 100
        connection.send(SMALL_BODY)
        assert connection.read_reply().json()["sum"] == 17


def test_a_repeated_head_is_not_mistaken_for_another(server):
    def request(number, path="/v1/loss/mse", *headers):
        body = b'{"prediction": [%d], "target": [0]}' % number
        return head(path, len(body), *headers) + body

    with Socket(server.http_port) as connection:

        def values(*pieces, count=1):
            for piece in pieces:
                connection.send(piece)
                raw.is_serving(server)  # by now it has been read by itself
            return [connection.read_reply().json().get("value") for _ in range(count)]

        for number in (2, 30, 4):
            assert values(request(number)) == [number**2]
        assert values(request(3) + request(5), count=2) == [9, 25]
        for other, value in (
            (request(6, "/v1/loss/mae"), 6),
            (request(6, "/v1/loss/mse", "Origin: null"), None),
        ):
            assert values(request(7)) == [49]
            assert values(other) == values(other) == [value]
        assert values(request(8)) == values(request(8)[:-3], request(8)[-3:]) == [64]
        # A whole request inside a body is only a bad body, even if it arrives by itself.
        assert values(request(2)) == [4]
        assert values(head("/v1/loss/mse", len(request(9))), request(9)) == [None]
        assert values(request(1)) == [1]


@raw.BOTH_PATHS
def test_a_slow_reader_gets_its_own_reply(server, v1):
    def tensors(number):
        return {"prediction": np.full(4_000_000, number, np.float32), "target": np.zeros(4_000_000, np.int8)}

    body = safetensors.numpy.save(tensors(3))
    start = head(f"{v1}/gradient/mse?reduction=sum", len(body), "Content-Type: application/x-safetensors")
    with Socket(server.http_port, start + body) as slow:
        _, headers = slow.read_head()
        for number in range(4):
            assert (
                raw.post_binary(server, "/v1/gradient/mse", tensors(number)).tensors()["value"] == number**2
            )
        reply = safetensors.numpy.load(slow.file.read(int(headers["content-length"])))
    assert (reply["gradients.prediction"] == 6).all()


def test_every_example_of_the_catalogue_works(server):
    losses = raw.get(server, "/v1/losses").json()["losses"]
    assert {"mse", "cross_entropy", "infogain"} <= {loss["name"] for loss in losses}
    for loss in losses:
        assert raw.get(server, f"/v1/losses/{loss['name']}").json() == loss
        assert "value" in raw.post(server, f"/v1/loss/{loss['name']}", loss["example"]).json(), loss["name"]
    assert "hinge" in raw.get(server, "/v1/losses/hige").error["message"]


def test_info(server):
    info = raw.get(server, "/v1/info").json()
    assert (info["workers"], len(info["devices"]), info["grpc_port"]) == (1, 1, server.grpc_port)
    assert info["limits"]["max_request_size"] == 256 * 2**20


def test_stored_tensors(server):
    target = np.array([3.0, 5, 1.25])
    stored = raw.post(server, "/v1/tensors", {"y": target.tolist(), "one": 1.25}).json()["tensors"]
    assert raw.post_binary(server, "/v1/tensors", {"y": target}).json()["tensors"] == {"y": stored["y"]}
    assert (stored["y"]["dtype"], stored["y"]["shape"], stored["one"]["shape"]) == ("float64", [3], [])
    ref = stored["y"]["ref"]
    assert raw.get(server, f"/v1/tensors/{ref}").json() == stored["y"]
    assert stored["y"] in raw.get(server, "/v1/tensors").json()["tensors"]

    call = {"prediction": [1, 2, 3.25], "target": {"ref": ref}}
    assert raw.post(server, "/v1/loss/mse", call).json()["sum"] == 17
    binary = raw.post_binary(server, f"/v1/loss/mse?target={ref}", {"prediction": np.array([1, 2, 3.25])})
    assert binary.tensors()["sum"] == 17

    for tensor in stored.values():
        assert raw.request(server, "DELETE", f"/v1/tensors/{tensor['ref']}").status == 200
    assert (
        raw.post(server, "/v1/loss/mse", call).status == raw.get(server, f"/v1/tensors/{ref}").status == 404
    )


@pytest.mark.parametrize(
    ("query", "body"),
    [
        ("", {}),
        ("", {"y": "text"}),
        ("", {"y": None}),
        ("", {"y": {"ref": "x"}}),
        ("?temporary=7", {"y": 1}),
        ("?temp=1", {"y": 1}),
    ],
)
def test_bad_uploads(server, query, body):
    assert raw.post(server, f"/v1/tensors{query}", body).error["code"] == "INVALID_ARGUMENT"


@pytest.mark.parametrize("path", ["/", "/docs"])
def test_pages_may_load_nothing_from_other_hosts(server, path):
    reply = raw.get(server, path)
    assert (reply.status, reply.headers.get_content_type()) == (200, "text/html")
    assert reply.headers["content-security-policy"].startswith("default-src 'self';")


@pytest.mark.parametrize("path", ["/static/../__main__.py", "/static/%2e%2e/__main__.py", "/static/%00"])
def test_static_files_stay_in_their_folder(server, path):
    assert raw.get(server, path).status == 404
