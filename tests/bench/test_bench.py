import http.client
import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import psutil
import pytest
from benchmarks.harness import Server, free_port

import lossd
from lossd.cli.bench.inputs import draw_call
from lossd.cli.bench.probe import Probe
from lossd.tensors import DTYPES

USUAL = {"--duration": 0.4, "--json": "out.json"}
PREPARING = 18  # requests before the load: the catalogue, 16 lone calls and one to connect


@pytest.fixture
def bench(tmp_path):
    """Runs the command. What it returns also has the `steps` of the JSON."""

    def run(url, *words):
        given = {word.partition("=")[0] for word in words}
        usual = [f"{flag}={value}" for flag, value in USUAL.items() if flag not in given]
        command = [sys.executable, "-m", "lossd", "bench", "--url", url, *usual]
        done = subprocess.run([*command, *words], cwd=tmp_path, capture_output=True, text=True)
        written = tmp_path / "out.json"
        done.steps = json.loads(written.read_text())["steps"] if written.exists() else None
        return done

    return run


def answered(server, **labels):
    counter = Server(psutil.Process(), server.http_port, server.grpc_port)
    return counter.metric("lossd_calls_total", code="OK", **labels)


@contextmanager
def proxy(server, tamper):
    """Passes requests on, one at a time. Once the load has begun, `tamper` may change each reply."""
    numbers, one_at_a_time = iter(range(-PREPARING, 10**9)), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with one_at_a_time:
                upstream = http.client.HTTPConnection("127.0.0.1", server.http_port)
                upstream.request(self.command, self.path, body, dict(self.headers))
                response = upstream.getresponse()
                status, reply, number = response.status, response.read(), next(numbers)
                upstream.close()
                if number >= 0:
                    status, reply = tamper(number, reply)
            self.send_response(status)
            self.send_header("Content-Length", len(reply))
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}"
        finally:
            listener.shutdown()


@pytest.mark.parametrize(("way", "transport"), [("http", "rest"), ("grpc", "grpc")])
def test_it_counts_what_the_server_answered(bench, server, way, transport):
    before = answered(server, transport=transport)
    done = bench(getattr(server, way), "--callers", "1", "8", "--clients=1")
    assert done.returncode == 0, done.stderr
    assert [step["callers"] for step in done.steps] == [1, 8]
    assert sum(step["right"] for step in done.steps) == answered(server, transport=transport) - before - 17
    for step in done.steps:
        latency = step["latency_ms"]
        assert 0 < latency["p50"] <= latency["p99"] <= latency["p99.9"]
        assert f"{latency['p99.9']:,.2f}" in done.stdout


def test_a_fixed_rate_sends_its_calls_in_the_mix_and_is_plotted(bench, server, tmp_path):
    before = [answered(server, loss=name) for name in ("mse", "hinge")]
    done = bench(server.grpc, "mse:5x3@9", "hinge", "--rate", "100", "2000", "--plot=latency.png")
    assert [step["right"] for step in done.steps] == [40, 800]
    mse, hinge = (
        answered(server, loss=name) - was for name, was in zip(("mse", "hinge"), before, strict=True)
    )
    assert 4 < mse / hinge < 16
    assert (tmp_path / "latency.png").read_bytes().startswith(b"\x89PNG")


def test_a_stall_counts_against_every_call_that_fell_due_in_it(bench, server):
    def stall(number, reply):
        time.sleep(1 if number == 0 else 0)
        return 200, reply

    with proxy(server, stall) as url:
        [step] = bench(url, "--rate=100", "--clients=1").steps
    assert step["right"] == 40 and step["latency_ms"]["p50"] > 600


def test_one_wrong_number_in_a_gradient_fails_the_run(bench, server):
    def corrupt(number, reply):
        middle = len(reply) // 2
        return 200, reply[:middle] + b"\x3f" * 8 + reply[middle + 8 :] if number == 0 else reply

    with proxy(server, corrupt) as url:
        done = bench(url, "--callers=1", "--clients=1")
    assert done.returncode == 1 and done.steps[0]["failed"] == {"WRONG_REPLY": 1}
    assert "WRONG_REPLY" in done.stdout


@pytest.mark.parametrize(("status", "code", "exit_status"), [(503, "UNAVAILABLE", 0), (500, "INTERNAL", 1)])
def test_failures_are_counted_and_only_overload_is_forgiven(bench, server, status, code, exit_status):
    error = json.dumps({"error": {"code": code, "message": "no\x1b[2J"}}).encode()
    with proxy(server, lambda number, reply: (status, error) if number == 1 else (200, reply)) as url:
        done = bench(url, "--callers=1", "--clients=1", "--duration=1.5")
    assert done.returncode == exit_status and done.steps[0]["failed"] == {code: 1}
    assert "\x1b" not in done.stdout


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["cross_entrpy"], "cross_entropy"),
        (["mse:3x"], "not a shape"),
        (["mse@0"], "above 0"),
        (["--rate=nan"], "above 0"),
        (["--rate=1", "--callers=1"], "not allowed with"),
        (["--option=axis=first"], "axis"),
        (["cross_entropy:2x3x4x5"], "axis"),
        (["mse:100000x100000"], "elements"),
        (["mse:2x2", "--shape=3x3"], "--shape"),
        (["--callers=2", "--clients=3"], "--clients"),
        (["--option=scale=1", "--option=scale=2"], "2 times"),
        (["--plot=plot.doc"], ".png"),
        (["--json=missing/out.json"], "folder that exists"),
    ],
)
def test_a_mistake_is_named_before_any_load(bench, server, words, says):
    done = bench(server.http, *words)
    assert done.returncode == 2 and says in done.stderr and "Traceback" not in done.stderr
    assert done.steps is None


def test_no_server(bench):
    url = f"http://127.0.0.1:{free_port()}"
    done = bench(url)
    assert done.returncode == 2 and url.removeprefix("http://") in done.stderr


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("shape", [(32, 10), (1, 2), (3, 300), (4, 7, 5)])
def test_drawn_calls_are_valid_for_every_loss(server, shape, dtype):
    with lossd.Client(server.http) as client:
        for loss in client.losses():
            if loss["term"] == "call" and len(shape) > 2:
                continue
            call = draw_call(loss, shape, DTYPES[dtype], {})
            assert np.isfinite(client.loss(loss["name"], **call).value), loss["name"]
            assert len(call[loss["forms"][0][0]]) == shape[0]


def test_a_probe_allows_rounding_and_nothing_more():
    gradient = np.linspace(-1, 1, 320, dtype=np.float32).reshape(32, 10)
    probe = Probe("mse", True, {}).expect(lossd.Result(2, 2, 1, {"prediction": gradient}))

    def matches(value=2, **gradients):
        return probe.matches(lossd.Result(value, 2, 1, gradients))

    assert matches(2 + 1e-7, prediction=gradient * np.float32(1 + 2e-7))
    assert not matches(2.001, prediction=gradient)
    assert not matches()
    assert not matches(prediction=gradient[::-1])
    assert not matches(prediction=gradient.ravel())
    assert not matches(prediction=np.where(gradient == 1, np.nan, gradient))
