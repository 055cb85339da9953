"""Crashes, full disks and races: nothing acknowledged is lost, no half file is served, nothing piles up."""

import asyncio
import http.client
import os
import re
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from servers import Server

import lossd
import lossd.safetensors
from lossd.v1 import lossd_pb2, lossd_pb2_grpc
from lossd_service.store import Store

DATA = np.arange(1_000_000.0)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("faults")) as server:
        yield server


@pytest.fixture(params=["http", "grpc"])
def transport(request):
    return request.param


@pytest.fixture
def client(own, transport):
    with lossd.Client(getattr(own, transport), retries=100) as connected:
        yield connected
        for tensor in connected.tensors():
            connected.delete(tensor.ref)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def leftovers(server):
    return list((server.data_dir / "incoming").iterdir())


def total(client, ref):
    return client.loss("l1_penalty", coefficients=ref).value


def half_an_upload(server, transport):
    """Sends half of DATA, waits until some of it is on disk, and returns the way to hang up."""
    half = DATA[: len(DATA) // 2].tobytes()
    if transport == "http":
        header = lossd.safetensors.encode({"x": DATA})[0]
        connection = http.client.HTTPConnection("127.0.0.1", server.http_port)
        headers = {"Content-Type": "application/x-safetensors", "Content-Length": len(header) + DATA.nbytes}
        connection.request("POST", "/v1/tensors", header + half, headers)
    else:
        connection, never = grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}"), []

        def messages():
            yield lossd_pb2.PutTensorRequest(tensor={"dtype": "float64", "shape": DATA.shape}, data=half)
            wait_until(lambda: never[0].done())

        never.append(lossd_pb2_grpc.LossServiceStub(connection).PutTensor.future(messages()))
    wait_until(lambda: any(f.stat().st_size > 1e6 for folder in leftovers(server) for f in folder.iterdir()))
    return connection.close


def test_sigkill_in_the_middle_of_an_upload(own, client, transport):
    acknowledged = client.put([1, 2])
    hang_up = half_an_upload(own, transport)
    assert [tensor.ref for tensor in client.tensors()] == [acknowledged]
    own.workers()[0].kill()
    wait_until(lambda: not leftovers(own))  # the worker that replaces it clears up
    hang_up()
    assert [tensor.ref for tensor in client.tensors()] == [acknowledged]
    assert (total(client, acknowledged), total(client, client.put(DATA))) == (3, DATA.sum())


def test_a_caller_who_hangs_up_leaves_nothing_and_a_neighbour_spares_its_files(own, client, transport):
    other = client.put([1])
    hang_up = half_an_upload(own, transport)
    Store(own.data_dir, 1 << 30)  # another worker starts
    assert len(leftovers(own)) == 1
    hang_up()
    wait_until(lambda: not leftovers(own))
    assert [tensor.ref for tensor in client.tensors()] == [other]


def test_a_write_that_fails_midway_leaves_nothing(own, client):
    acknowledged, (worker,) = client.put([1, 2]), own.workers()
    usual = worker.rlimit(resource.RLIMIT_FSIZE)
    worker.rlimit(resource.RLIMIT_FSIZE, (DATA.nbytes // 2, usual[1]))
    try:
        with pytest.raises(lossd.ResourceExhausted, match="disk"):
            client.put(DATA)
    finally:
        worker.rlimit(resource.RLIMIT_FSIZE, usual)
    assert not leftovers(own) and [tensor.ref for tensor in client.tensors()] == [acknowledged]


@pytest.mark.external
def test_a_disk_that_is_really_full(tmp_path):
    program = """
import asyncio, contextlib, os, sys, numpy as np, pytest, lossd
from lossd_service.store import Store

async def main(disk):
    store = Store(f"{disk}/data", 1 << 30)
    kept = (await store.put({"x": np.ones(1000)}))["x"]
    await store.put({"x": np.ones(700_000)}, temporary=True)
    await store.delete((await store.put({"x": np.zeros(700_000)}))["x"].ref)
    assert await store.list() == [kept]  # the temporary one made room

    async def while_another_program_fills_the_disk():
        yield bytes(2 << 20)
        with contextlib.suppress(OSError), open(f"{disk}/filler", "wb") as filler:
            filler.write(bytes(8 << 20))
        yield bytes(2 << 20)

    with pytest.raises(lossd.ResourceExhausted, match="disk"):
        await store.put_stream("uint8", [4 << 20], while_another_program_fills_the_disk())
    with contextlib.suppress(OSError), open(f"{disk}/more", "wb") as filler:
        filler.write(bytes(8 << 20))
    with pytest.raises(lossd.ResourceExhausted, match="disk"):
        await store.put({"x": np.ones(5)})
    assert not os.listdir(f"{disk}/data/incoming")
    assert Store(f"{disk}/data", 1 << 30).get(kept.ref).sum() == 1000
    await store.delete(kept.ref)  # the way out still works
    assert store.size() == 0

asyncio.run(main(sys.argv[1]))
"""
    script = 'mount -t tmpfs -o size=8m tmpfs "$2" && exec "$0" -c "$1" "$2"'
    subprocess.run(["unshare", "-Urm", "sh", "-c", script, sys.executable, program, tmp_path], check=True)


def test_two_workers_store_the_same_tensor_and_each_sees_the_others_delete(own, start_server):
    other = start_server("--data-dir", own.data_dir)
    with lossd.Client(own.http) as one, lossd.Client(other.grpc) as two, ThreadPoolExecutor(8) as threads:
        (ref,) = set(threads.map(lambda n: (one, two)[n % 2].put(DATA, temporary=n != 3), range(8)))
        (file,) = own.data_dir.rglob("*.safetensors")
        assert file.parent.name == "tensors" and not leftovers(own)
        assert Store(own.data_dir, 1 << 30).size() == file.stat().st_size
        assert total(one, ref) == total(two, ref) == DATA.sum()
        one.delete(ref)
        with pytest.raises(lossd.NotFound):
            total(two, ref)
        wait_until(lambda: not any(ref[7:] in mapped.path for mapped in other.workers()[0].memory_maps()))


def test_a_delete_during_a_call_lets_the_call_finish(own, client):
    ref, (worker,) = client.put(np.ones((20_000, 100), np.float32)), own.workers()
    model = {"coefficients": np.zeros((5000, 100), np.float32), "target": np.zeros(20_000, int)}
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(client.gradient, "cross_entropy", features=ref, **model)
        wait_until(lambda: any(ref[7:] in m.path and m.rss > 1e6 for m in worker.memory_maps()))
        client.delete(ref)
        assert call.result().value == pytest.approx(np.log(5000))


def test_an_upload_beyond_the_request_limit_takes_bounded_memory(own, client):
    def peak(process):
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])

    both = [*own.workers(), psutil.Process()]
    for process in both:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    before = [peak(process) for process in both]
    ref = client.put(np.broadcast_to(np.float32([1, 2]), (35_000_000, 2)))
    assert all(peak(process) - start < 100e6 for process, start in zip(both, before, strict=True))
    assert total(client, ref) == 105_000_000


def test_the_data_and_then_its_name_are_synced_before_the_reply(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync

    def watch(descriptor):
        named = any((tmp_path / "tensors").iterdir())
        synced.append((os.fstat(descriptor).st_ino, os.fstat(descriptor).st_size, named))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", watch)
    asyncio.run(Store(tmp_path, 1 << 30).put({"x": DATA}))
    (file,) = (tmp_path / "tensors").iterdir()
    assert (file.stat().st_ino, file.stat().st_size, False) in synced
    assert (file.parent.stat().st_ino, file.parent.stat().st_size, True) in synced


def test_uploads_at_the_same_time_stay_within_the_limit(tmp_path):
    async def main():
        stores = [Store(tmp_path, 3 * DATA.nbytes + 1000) for _ in range(8)]
        return await asyncio.gather(
            *(s.put({"x": DATA + n}) for n, s in enumerate(stores)), return_exceptions=True
        )

    refused = [outcome for outcome in asyncio.run(main()) if isinstance(outcome, lossd.ResourceExhausted)]
    assert (len(refused), len(list(tmp_path.rglob("*.safetensors")))) == (5, 3)
