"""HTTP as callers really speak it, both straight from the connection and through the ASGI app."""

import json
import socket

import numpy as np
import pytest
import raw_clients as raw
import safetensors.numpy
from raw_clients import SMALL_CALL, Socket, eventually, head

SMALL_BODY = json.dumps(SMALL_CALL).encode()
BINARY = "Content-Type: application/x-safetensors"
PROBE = b"GET /healthz HTTP/1.1\r\n\r\n"

pytestmark = raw.BOTH_PATHS


def small_request(v1, *headers):
    return head(f"{v1}/loss/mse", len(SMALL_BODY), *headers) + SMALL_BODY


def test_a_body_may_come_in_chunks_or_byte_by_byte(server, v1):
    assert raw.post(server, f"{v1}/loss/mse", iter([SMALL_BODY[:9], SMALL_BODY[9:]])).json()["sum"] == 17
    with Socket(server.http_port) as connection:
        for byte in small_request(v1) * 2:
            connection.send(bytes([byte]))
        assert [connection.read_reply().json()["sum"] for _ in range(2)] == [17, 17]


def test_pipelined_requests_are_answered_in_order(server, v1):
    large = safetensors.numpy.save({"prediction": np.full(300_000, 2.0), "target": np.zeros(300_000)})
    requests = [head(f"{v1}/loss/mse", len(large), BINARY) + large]
    for i in range(300):
        body = json.dumps({"prediction": [i], "target": [0] if i % 7 else [0, 0]}).encode()
        requests.append(head(f"{v1}/loss/mse", len(body)) + body)
    with Socket(server.http_port, b"".join(requests) + PROBE) as connection:
        assert connection.read_reply().tensors()["value"] == 4
        assert [connection.read_reply().json().get("value") for _ in range(300)] == [
            i * i if i % 7 else None for i in range(300)
        ]
        assert connection.read_reply().json() == {"status": "ok"}
        connection.send(small_request(v1))
        assert connection.read_reply().status == 200


@pytest.mark.parametrize("ending", ["close", "1.0", "garbage"])
def test_the_last_request_is_answered_before_the_connection_closes(server, v1, ending):
    request_bytes = {
        "close": small_request(v1, "Connection: close"),
        "1.0": small_request(v1, "Expect: 100-continue").replace(b"HTTP/1.1", b"HTTP/1.0"),  # it gets no 100
        "garbage": small_request(v1) + b"garbage\r\n\r\n",
    }[ending]
    with Socket(server.http_port, request_bytes) as connection:
        assert connection.read_reply().json()["sum"] == 17
        assert connection.read_until_closed() == 0


def test_an_offer_of_http2_is_passed_over(server, v1):
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")
    with Socket(server.http_port, head(f"{v1}/loss/mse", len(SMALL_BODY), *offer) + SMALL_BODY) as connection:
        assert connection.read_reply().json()["sum"] == 17


def test_what_is_not_http_is_refused(server, v1):
    for garbage in (
        b"\x16\x03\x01\x02\x00",
        head(f"{v1}/loss/mse", -1),
        head(f"{v1}/loss/mse", 3, "Transfer-Encoding: chunked"),
        b"CONNECT localhost:1 HTTP/1.1\r\n\r\n",
    ):
        with Socket(server.http_port, garbage) as connection:
            assert connection.read_reply().error["code"] == "INVALID_ARGUMENT"


def test_a_caller_who_asks_first_is_told_to_continue(server, v1):
    with Socket(
        server.http_port, head(f"{v1}/loss/mse", len(SMALL_BODY), "Expect: 100-continue")
    ) as connection:
        assert connection.read_head()[0] == 100
        connection.send(SMALL_BODY)
        assert connection.read_reply().json()["sum"] == 17
        connection.send(PROBE)
        assert connection.read_reply().status == 200


@pytest.mark.parametrize("route", ["loss/mse?a=1&a=2", "tensors", "nothing", "info"])
@pytest.mark.parametrize("sent_anyway", [0, 4 << 20])
def test_a_caller_who_asks_first_and_is_refused_is_not_waited_for(server, v1, route, sent_anyway):
    start = head(f"{v1}/{route}", 1 << 30, "Expect: 100-continue")
    with Socket(server.http_port, start + bytes(sent_anyway)) as connection:
        reply = connection.read_reply()
        assert reply.status in (400, 404, 405, 413) and reply.headers["connection"] == "close"
        assert connection.read_until_closed() == 0


@pytest.mark.parametrize(("route", "answer"), [("loss/mse", "value"), ("tensors", "tensors")])
def test_the_last_chunk_may_come_late(server, v1, route, answer):
    start = f"POST {v1}/{route} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n{len(SMALL_BODY):x}\r\n"
    with Socket(server.http_port, start.encode() + SMALL_BODY + b"\r\n") as connection:
        assert raw.is_serving(server)  # by now the rest has been read
        connection.send(b"0\r\n\r\n")
        assert answer in connection.read_reply().json()


@pytest.mark.parametrize("count", [1, 3])
def test_a_caller_who_closes_its_sending_half_is_answered(server, v1, count):
    body = safetensors.numpy.save({"prediction": np.full(70_000, 2.0), "target": np.zeros(70_000)})
    with Socket(
        server.http_port, (head(f"{v1}/gradient/mse", len(body), BINARY) + body) * count
    ) as connection:
        connection.socket.shutdown(socket.SHUT_WR)
        assert [connection.read_reply().tensors()["value"] for _ in range(count)] == [4] * count
        assert connection.read_until_closed() == 0


@pytest.mark.parametrize("behind", [b"", PROBE, PROBE + PROBE[:9]], ids=["alone", "pipelined", "cut short"])
def test_a_closed_socket_stops_the_work(server, v1, behind):
    body = safetensors.numpy.save(raw.endless_call())
    with Socket(server.http_port, head(f"{v1}/loss/cross_entropy", len(body), BINARY) + body + behind):
        raw.wait_for_work(server)
        assert raw.is_serving(server)
    eventually(lambda: raw.metric(server, "lossd_pending_bytes") == 0)


def test_a_repeated_head_is_not_mistaken_for_another(server, v1):
    def request(number, path=f"{v1}/loss/mse", *headers):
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
            (request(6, f"{v1}/loss/mae"), 6),
            (request(6, f"{v1}/loss/mse", "Origin: null"), None),
        ):
            assert values(request(7)) == [49]
            assert values(other) == values(other) == [value]
        assert values(request(8)) == values(request(8)[:-3], request(8)[-3:]) == [64]
        # A whole request inside a body is only a bad body, even if it arrives by itself.
        assert values(request(2)) == [4]
        assert values(head(f"{v1}/loss/mse", len(request(9))), request(9)) == [None]
        assert values(request(1)) == [1]


def test_a_slow_reader_gets_its_own_reply(server, v1):
    def tensors(number):
        return {"prediction": np.full(4_000_000, number, np.float32), "target": np.zeros(4_000_000, np.int8)}

    body = safetensors.numpy.save(tensors(3))
    start = head(f"{v1}/gradient/mse?reduction=sum", len(body), BINARY)
    with Socket(server.http_port, start + body) as slow:
        _, headers = slow.read_head()
        for number in range(4):
            assert (
                raw.post_binary(server, f"{v1}/gradient/mse", tensors(number)).tensors()["value"] == number**2
            )
        reply = safetensors.numpy.load(slow.file.read(int(headers["content-length"])))
    assert (reply["gradients.prediction"] == 6).all()
