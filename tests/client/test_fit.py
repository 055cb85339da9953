import asyncio

import numpy as np
import pytest
import scipy.sparse

import lossd

random = np.random.default_rng(0)
X, Y = random.normal(size=(20_000, 4)), random.normal(size=20_000)
*SLOPES, INTERCEPT = np.linalg.lstsq(np.c_[X, np.ones(len(X))], Y)[0]


def check(fit):
    assert isinstance(fit, lossd.Fit) and isinstance(fit.intercept, float)
    np.testing.assert_allclose([*fit.coefficients, fit.intercept], [*SLOPES, INTERCEPT], atol=1e-7)


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
def test_it_finds_least_squares(url, kind):
    async def main():
        async with lossd.AsyncClient(url) as asynchronous:
            return await asynchronous.fit("mse", features=kind(X), target=Y)

    with lossd.Client(url) as client:
        check(client.fit("mse", features=kind(X), target=Y))
    check(asyncio.run(main()))


def test_inputs_beyond_the_servers_limit_are_stored_first(start_server):
    server = start_server("--max-request-size", "400kB")
    for url, features in ((server.http, X), (server.grpc, scipy.sparse.csr_array(X))):
        with lossd.Client(url) as client:
            check(client.fit("mse", features=features, target=Y))
            assert {tensor.temporary for tensor in client.tensors()} == {True}
