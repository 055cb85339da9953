"""Real servers for the tests."""

import os

import pytest
import torch
from servers import Server

import lossd

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, and any test module may import it


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One worker, no compiling and an empty store, shared by all tests."""
    with Server(tmp_path_factory.mktemp("server")) as shared:
        yield shared


@pytest.fixture(scope="session", params=["http", "grpc"])
def client(request, server):
    with lossd.Client(getattr(server, request.param)) as connected:
        yield connected


@pytest.fixture
def start_server(tmp_path_factory):
    """Starts a server of the test's own. Flags override those of `server`, but for `compile=True`."""
    started = []

    def start(*flags, env=None, compile=False):
        started.append(Server(tmp_path_factory.mktemp("server"), *flags, env=env, compile=compile))
        return started[-1]

    yield start
    for one in started:
        one.stop()
