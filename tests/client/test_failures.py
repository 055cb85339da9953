"""Timeouts, retries, keys, TLS and limits."""

import asyncio
import http.server
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trustme
from servers import Server

import lossd
from lossd import messages

ONE = {"prediction": [1], "target": [3]}
LARGE = {"prediction": np.ones(1_000_000), "target": np.full(1_000_000, 3.0)}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A server with TLS, a key and low limits."""
    folder, authority = tmp_path_factory.mktemp("guarded"), trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    flags = ["--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem", "--api-key", "secret"]
    with Server(folder, *flags, "--max-request-size", "600kB", "--max-store-size", "20MB") as server:
        server.settings = {"api_key": "secret", "ca_file": folder / "ca.pem"}
        yield server


@pytest.fixture
def limited(guarded, transport):
    with lossd.Client(getattr(guarded, transport), **guarded.settings) as client:
        yield client


def test_tls_and_a_key_carry_small_calls_large_calls_and_uploads(limited):
    assert limited.loss("mae", **ONE).value == 2
    numbers = np.arange(50_000.0)
    assert np.array_equal(
        limited.gradient("l2_penalty", coefficients=numbers).gradients["coefficients"], numbers
    )
    ref = limited.put(LARGE["target"])
    assert limited.loss("l1_penalty", coefficients=ref).value == 3_000_000
    limited.delete(ref)


def test_an_unknown_authority_and_a_wrong_key_are_explained(guarded, transport):
    url = getattr(guarded, transport)
    with lossd.Client(url, retries=1000) as client, pytest.raises(lossd.Unavailable, match="ca_file"):
        client.loss("mae", **ONE)
    with lossd.Client(url, **guarded.settings | {"api_key": "wrong"}) as client:
        for attempt in (
            client.losses,
            lambda: client.loss("mae", **LARGE),
            lambda: client.put(LARGE["target"]),
            lambda: client.batch([lossd.Call("mae", **ONE)]),
        ):
            with pytest.raises(lossd.Unauthenticated):
                attempt()


def test_a_refusal_is_heard_while_a_large_body_is_being_sent(limited):
    with pytest.raises(lossd.ResourceExhausted, match="--max-request-size"):
        limited.loss("mae", **LARGE)
    with pytest.raises(lossd.ResourceExhausted, match="--max-store-size"):
        limited.put(np.broadcast_to(1.0, (100_000, 100_000)))
    assert limited.loss("mae", **ONE).value == 2


def test_packs_and_pieces_shrink_to_the_servers_limit(limited):
    results = limited.batch(lossd.Call("l1_penalty", coefficients=np.full(10_000, i)) for i in range(30))
    assert [result.value for result in results] == [10_000 * i for i in range(30)]
    result = limited.evaluate("mae", [LARGE, LARGE])
    assert (result.value, result.count) == (2, 2_000_000)
    with pytest.raises(lossd.ResourceExhausted, match=r"batch 0: info_nce .* cannot be cut"):
        limited.evaluate("info_nce", [{"left": np.ones((1000, 100)), "right": np.ones((1000, 100))}])


def test_a_server_that_is_not_there_is_named(transport):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"{transport}://127.0.0.1:{unused.getsockname()[1]}"
        with lossd.Client(url, retries=1) as client, pytest.raises(lossd.Unavailable, match=f"reach {url}"):
            client.loss("mae", **ONE)


@pytest.mark.parametrize("fields", [ONE, LARGE], ids=["small", "large"])
def test_a_timeout_ends_the_call_and_its_late_reply_reaches_no_other(relay, fields):
    with lossd.Client(relay.url, timeout=1) as client:
        client.losses()
        relay.flowing.clear()
        with pytest.raises(lossd.DeadlineExceeded, match="1 s"):
            client.loss("mae", **fields)
        relay.flowing.set()
        assert client.loss("mae", prediction=7, target=0).value == 7


def test_each_packed_call_gets_its_own_time(relay):
    async def timed(client, delay):
        await asyncio.sleep(delay)
        start = time.monotonic()
        with pytest.raises(lossd.DeadlineExceeded):
            await client.loss("mae", **ONE)
        return time.monotonic() - start

    async def main():
        async with lossd.AsyncClient(relay.url, timeout=0.6) as client:
            return await asyncio.gather(*(timed(client, 0.1 * step) for step in range(6)))

    relay.flowing.clear()
    assert min(asyncio.run(main())) > 0.58


def test_a_lost_reply_is_retried_only_as_often_as_asked(relay):
    with lossd.Client(relay.url, retries=2) as client:
        relay.replies_to_lose = 2
        assert client.loss("mae", **ONE).value == 2
        relay.replies_to_lose = 100
        with pytest.raises(lossd.Unavailable):
            client.loss("mae", **ONE)
        assert relay.replies_to_lose == 96  # once on the connection that it had, then on three new ones


def test_a_connection_that_closed_while_idle_costs_no_retry(relay):
    with lossd.Client(relay.url, retries=0) as client:
        for _ in range(3):
            assert client.loss("mae", **ONE).value == 2
            relay.cut()


def test_a_retry_never_counts_a_batch_twice(relay):
    def batches():
        for index in range(300):
            if index % 100 == 50:
                relay.replies_to_lose = 2
            yield {
                "prediction": np.full(20_000 if index % 7 else 1, index),
                "target": np.zeros(20_000 if index % 7 else 1),
            }

    sizes = [20_000 if index % 7 else 1 for index in range(300)]
    with lossd.Client(relay.url) as client:
        result = client.evaluate("mae", batches())
    assert relay.replies_to_lose <= 0
    assert (result.sum, result.count) == (sum(i * n for i, n in enumerate(sizes)), sum(sizes))


def test_a_killed_worker_and_a_restart_lose_no_call(start_server):
    server, stop = start_server(), threading.Event()

    def work(client):
        count = 0
        while not stop.wait(0.005):
            count += 1
            assert client.loss("mae", prediction=[count], target=[0]).value == count
        return count

    clients = [lossd.Client(url, retries=100) for url in (server.http, server.grpc)]
    with clients[0], clients[1], ThreadPoolExecutor(6) as threads:
        futures = [threads.submit(work, client) for client in clients * 3]
        try:
            time.sleep(0.3)
            server.workers()[0].kill()
            assert [client.loss("mae", **ONE).value for client in clients] == [2, 2]
            server.stop()
            start_server("--http-port", server.http_port, "--grpc-port", server.grpc_port)
        finally:
            stop.set()
        assert all(future.result() for future in futures)


@pytest.fixture
def scripted():
    """An HTTP server that answers as a proxy might: with each of `replies` in turn."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            server.paths.append(self.path)
            self.wfile.write(server.replies.pop(0))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.paths = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with lossd.Client(f"http://127.0.0.1:{server.server_port}/behind/") as server.client:
            yield server
        server.shutdown()


def chunked(*outcomes):
    body = b"".join(messages.encode_outcomes(outcomes))
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (body[:5], body[5:], b""))
    return b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nConnection: Close\r\n\r\n" + chunks


def test_only_the_unavailable_calls_of_a_batch_are_sent_again(scripted):
    first, second = lossd.Result(1, 1, 1), lossd.Result(2, 2, 1)
    scripted.replies = [
        b"HTTP/1.0 500 Internal Server Error\r\n\r\nthe replica died",
        chunked(first, lossd.Unavailable("busy"), lossd.Internal("fault")),
        chunked(second),
    ]
    outcomes = scripted.client.batch(lossd.Call(name) for name in "abc")
    assert outcomes[:2] == [first, second] and isinstance(outcomes[2], lossd.Internal)
    sent = ["".join(call.loss for call in messages.decode_batch(body).calls) for body in scripted.bodies]
    assert (sent, scripted.paths[0]) == (["abc", "abc", "b"], "/behind/v1/batch")


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (b"HTTP/1.0 413 Too Large\r\n\r\n<html>", lossd.ResourceExhausted),
        (b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n<html>", lossd.Internal),
        (b"HTTP/1.0 200 OK\r\n\r\n{}", lossd.Internal),
        (b"HTTP/1.0 200 OK\r\n\r\n", lossd.Internal),
        (b"SSH-2.0\r\n", lossd.Unavailable),
    ],
)
def test_a_reply_from_something_else_is_a_typed_error(scripted, reply, error):
    scripted.replies = [reply]
    with pytest.raises(error, match=r"127\.0\.0\.1"):
        scripted.client.loss("mae", **ONE)


def test_evaluate_does_not_give_up_on_a_server_that_its_own_pieces_keep_full(start_server):
    server = start_server("--max-pending-size", "64MB")
    slow = {"features": np.zeros((2500, 10)), "target": np.zeros(2500, int)}
    with lossd.Client(server.http, retries=1) as client:
        result = client.evaluate("cross_entropy", [slow] * 8, coefficients=np.zeros((2000, 10)))
    assert (result.value, result.count) == (pytest.approx(np.log(2000)), 20_000)
