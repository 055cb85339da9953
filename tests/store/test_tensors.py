"""Stored tensors as callers see them."""

import hashlib
import json
import os
import time
import urllib.error
import urllib.request

import numpy as np
import pytest
import safetensors.numpy
from servers import Server

import lossd
from lossd.tensors import DTYPES

MB = 1_000_000


@pytest.fixture(scope="module")
def small_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("small"), "--max-store-size", "3500kB") as server:
        yield server


@pytest.fixture(params=["http", "grpc"])
def small(request, small_server):
    """A client of an empty store that has room for three of `block`."""
    with lossd.Client(getattr(small_server, request.param)) as client:
        yield client
        for tensor in client.tensors():
            client.delete(tensor.ref)


def block(fill, size=MB):
    return np.full(size, fill, np.uint8)


def read(client, ref):
    return client.gradient("l2_penalty", coefficients=ref).gradients["coefficients"]


def refs(client):
    return {tensor.ref for tensor in client.tensors()}


def post_file(server, file):
    headers = {"Content-Type": "application/x-safetensors"}
    with urllib.request.urlopen(urllib.request.Request(f"{server.http}/v1/tensors", file, headers)) as reply:
        return json.load(reply)["tensors"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_ref_is_the_hash_of_type_shape_and_bytes(small, dtype):
    array = np.arange(6).reshape(3, 2).astype(DTYPES[dtype]).T
    ref = small.put(array)
    assert ref == "sha256:" + hashlib.sha256(f"{dtype}:2,3\n".encode() + array.tobytes()).hexdigest()
    assert small.tensors() == [lossd.StoredTensor(ref, dtype, (2, 3), False)]
    assert read(small, ref).tolist() == array.astype(float).tolist()
    np.testing.assert_array_equal(small.get(ref), array, strict=True)


@pytest.mark.parametrize("array", [np.array(2.5), np.zeros((0, 3)), np.arange(300_000.0).reshape(2, -1).T])
def test_odd_shapes_come_back_as_they_went(small, array):
    np.testing.assert_array_equal(read(small, small.put(array)), array, strict=True)
    downloaded = small.get(small.put(array))
    np.testing.assert_array_equal(downloaded, array, strict=True)
    assert downloaded.flags.writeable


def test_a_deleted_tensor_is_gone_and_its_file_is_let_go(small, small_server):
    ref = small.put(block(1))
    read(small, ref)
    small.delete(ref)
    for attempt in (small.delete, small.get, lambda ref: read(small, ref)):
        with pytest.raises(lossd.NotFound, match=ref):
            attempt(ref)
    deadline = time.monotonic() + 30
    while any(ref[7:] in mapped.path for mapped in small_server.workers()[0].memory_maps()):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize("ref", ["sha256:../../ledger", "sha256:" + "A" * 64, "sha256:" + "0" * 64 + "\n"])
def test_a_ref_is_checked_before_it_becomes_a_path(small, ref):
    for attempt in (small.delete, small.get, lambda ref: read(small, ref)):
        with pytest.raises(lossd.InvalidArgument, match="not a ref"):
            attempt(ref)


def test_a_file_of_several_tensors_is_stored_whole_or_not_at_all(small, small_server):
    arrays = {"a": np.arange(200_000.0), "empty": np.zeros(0), "b": np.array([True, False]), "c": block(3, 5)}
    file = safetensors.numpy.save(arrays)
    for damaged in (file[:-1], file + b"x", file[:40], b"", safetensors.numpy.save({})):
        with pytest.raises(urllib.error.HTTPError, match="400"):
            post_file(small_server, damaged)
    assert small.tensors() == []
    for name, stored in post_file(small_server, file).items():
        assert read(small, stored["ref"]).tolist() == arrays.pop(name).tolist()
    assert not arrays


def test_a_full_store_drops_the_least_recently_used_temporary_tensor(small):
    kept, old, new = (
        small.put(block(0)),
        small.put(block(1), temporary=True),
        small.put(block(2), temporary=True),
    )
    read(small, old)
    newest = small.put(block(3), temporary=True)
    assert refs(small) == {kept, old, newest} and new not in refs(small)


def test_a_full_store_refuses_with_the_way_out_and_drops_nothing_in_vain(small, small_server):
    stored = {small.put(block(0)), small.put(block(1)), small.put(block(2), temporary=True)}
    with pytest.raises(lossd.ResourceExhausted, match=r"Delete .* --max-store-size"):
        small.put(block(3, 2 * MB))
    with pytest.raises(urllib.error.HTTPError, match="507"):
        post_file(small_server, safetensors.numpy.save({"x": block(3, 2 * MB)})[:1000])
    assert refs(small) == stored
    small.delete(small.put(block(0)))
    assert small.put(block(3, 2 * MB)) in refs(small)


def test_what_is_stored_already_needs_no_room(small):
    stored = [small.put(block(fill)) for fill in range(3)]
    assert small.put(block(1)) == stored[1]
    with pytest.raises(lossd.ResourceExhausted):
        small.put(block(3))


@pytest.mark.parametrize("order", [(True, False), (False, True)])
def test_a_tensor_that_anyone_stored_for_good_stays(small, order):
    for temporary in order:
        small.put(block(1), temporary=temporary)
    assert [tensor.temporary for tensor in small.tensors()] == [False]


def test_an_objective_that_cannot_fit_says_so(small):
    data = np.ones((250_000, 1))
    objective = small.objective("mse", features=data, target=2 * data)
    with pytest.raises(lossd.ResourceExhausted, match="--max-store-size"):
        objective(objective.x0)


def test_a_damaged_file_is_never_served_and_storing_again_mends_it(small, small_server):
    ref = small.put(block(7))
    read(small, ref)
    os.truncate(small_server.data_dir / "tensors" / f"{ref[7:]}.safetensors", MB // 2)
    with pytest.raises(lossd.DataLoss, match="damaged"):
        read(small, ref)
    assert read(small, small.put(block(7))).sum() == 7 * MB
