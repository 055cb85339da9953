"""Runs that are deleted after their test, since the server is shared."""

import uuid
from contextlib import suppress

import pytest

import lossd


@pytest.fixture
def new_name(server):
    names = []

    def make():
        names.append(f"test-{uuid.uuid4().hex}")
        return names[-1]

    yield make
    with lossd.Client(server.http) as client:
        for name in names:
            with suppress(lossd.NotFound):
                client.delete_run(name)


@pytest.fixture
def new_run(client, new_name):
    return lambda *losses, **more: client.run(new_name(), losses or ["mae"], **more)
