import json
import urllib.error
import urllib.request

import numpy as np
import pytest
from benchmarks.harness import free_port
from benchmarks.nginx import nginx
from benchmarks.problem import SMALL, WIDE, cross_entropy

import lossd

pytestmark = pytest.mark.external
both_ways = pytest.mark.parametrize("way", ["http", "grpc"])


def dead_replica():
    return free_port(), free_port()


@pytest.fixture(scope="module")
def front(server):
    with nginx([(server.http_port, server.grpc_port)] * 3) as running:
        yield running


@both_ways
@pytest.mark.parametrize("shape", [SMALL, WIDE])
def test_calls_pass(front, way, shape):
    problem = cross_entropy(shape)
    with lossd.Client(getattr(front, way), retries=0) as client:
        result = client.gradient(problem.loss, **problem.inputs)
    problem.check(result.value, result.gradients)


@both_ways
def test_errors_keep_their_kind_and_field(front, way):
    with lossd.Client(getattr(front, way)) as client, pytest.raises(lossd.InvalidArgument) as caught:
        client.loss("cross_entropy", logits=np.zeros((1 << 20, 2)), target=np.full(1 << 20, 2))
    assert caught.value.field == "target"


@both_ways
def test_uploads_pass(front, way):
    with lossd.Client(getattr(front, way), retries=0) as client:
        ref = client.put(np.full(3_000_000, -1.0))
        assert client.loss("l1_penalty", coefficients=ref).value == 3_000_000
        client.delete(ref)


def test_a_page_is_known_by_the_address_that_the_browser_used(front):
    def post(origin):
        body = b'{"prediction": [1], "target": [3]}'
        return urllib.request.urlopen(
            urllib.request.Request(f"{front.http}/v1/loss/mse", body, {"Origin": origin})
        )

    assert json.load(post(front.http))["value"] == 4
    with pytest.raises(urllib.error.HTTPError, match="403"):
        post("http://elsewhere.example")


@both_ways
def test_dead_replicas_are_passed_over_with_no_retry_by_the_caller(server, way):
    replicas = [dead_replica(), dead_replica(), (server.http_port, server.grpc_port)]
    with nginx(replicas) as front, lossd.Client(getattr(front, way), retries=0) as client:
        assert [client.loss("mae", prediction=[n], target=[0]).value for n in range(6)] == list(range(6))


def test_with_no_replica_the_error_is_one_to_retry():
    with nginx([dead_replica()] * 3) as front:
        with pytest.raises(urllib.error.HTTPError, match="503") as caught:
            urllib.request.urlopen(f"{front.http}/v1/loss/mse", b"{}")
        assert json.load(caught.value)["error"]["code"] == "UNAVAILABLE"
        with lossd.Client(front.grpc, retries=0) as client, pytest.raises(lossd.Unavailable):
            client.loss("mse", prediction=[1], target=[3])
