"""Many callers on one client: tasks, threads and forked processes."""

import asyncio
import re
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lossd


def metric(server, name):
    with urllib.request.urlopen(f"{server.http}/metrics") as reply:
        return sum(map(float, re.findall(rf"^{name}\b.* (\S+)$", reply.read().decode(), re.MULTILINE)))


def requests_served(server):
    time.sleep(1.1)  # metrics may reach the page a moment after the reply
    return metric(server, "lossd_request_duration_seconds_count")


def fields(index):
    return {"prediction": [np.nan if index % 10 == 3 else index], "target": [0]}


def check(outcomes):
    for index, outcome in enumerate(outcomes):
        assert isinstance(outcome, lossd.InvalidArgument) if index % 10 == 3 else outcome.value == index


def test_tasks_and_threads_travel_together_and_a_bad_call_fails_alone(server, url):
    async def tasks():
        async with lossd.AsyncClient(url) as client:
            calls = (client.loss("mae", **fields(index)) for index in range(2000))
            return await asyncio.gather(*calls, return_exceptions=True)

    before = requests_served(server)
    check(asyncio.run(tasks()))
    with lossd.Client(url) as client, ThreadPoolExecutor(64) as threads:
        futures = [threads.submit(client.loss, "mae", **fields(index)) for index in range(2000)]
        check([future.exception() or future.result() for future in futures])
    assert 0 < requests_served(server) - before < 1000


def test_a_cancelled_call_leaves_its_neighbours_alone(url):
    async def main():
        async with lossd.AsyncClient(url) as client:
            tasks = [asyncio.create_task(client.loss("mae", prediction=i, target=0)) for i in range(3)]
            await asyncio.sleep(0)
            tasks[1].cancel()
            return await asyncio.gather(*tasks, return_exceptions=True)

    first, cancelled, last = asyncio.run(main())
    assert (first.value, type(cancelled), last.value) == (0, asyncio.CancelledError, 2)


def test_either_client_works_in_any_loop(url):
    blocking, asynchronous = lossd.Client(url), lossd.AsyncClient(url)

    async def cell():
        assert blocking.evaluate("mae", [fields(2)]).value == blocking.loss("mae", **fields(2)).value == 2
        assert (await asynchronous.loss("mae", **fields(2))).value == 2

    asyncio.run(cell())
    asyncio.run(cell())
    blocking.close()
    asyncio.run(asynchronous.close())


def test_closing_ends_the_calls_under_way_and_the_threads(relay):
    before = set(threading.enumerate())
    client = lossd.Client(relay.url)
    relay.flowing.clear()
    with ThreadPoolExecutor(5) as threads:
        futures = [threads.submit(client.loss, "mae", **fields(1)) for _ in range(5)]
        time.sleep(0.3)
        client.close()
        assert all("closed" in str(future.exception(60)) for future in futures)
    for thread in set(threading.enumerate()) - before:
        if thread.name == "lossd":
            thread.join(5)
            assert not thread.is_alive()


def test_parent_and_forked_children_share_a_client(url):
    program = f"""
import multiprocessing, threading, lossd
client = lossd.Client("{url}", timeout=60)

def work(number):
    batches = [dict(prediction=[number], target=[0])] * 20
    return [client.loss("mae", **batches[0]).value, client.evaluate("mae", batches).value]

def keep_busy():
    while not done.is_set():
        client.loss("mae", prediction=1, target=0)

done = threading.Event()
assert work(1) == [1, 1]
threading.Thread(target=keep_busy, daemon=True).start()
with multiprocessing.get_context("fork").Pool(2) as pool:
    children = pool.map_async(work, range(10))
    assert work(2) == [2, 2]
    assert children.get(60) == [[n, n] for n in range(10)]
done.set()
assert work(3) == [3, 3]
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


@pytest.mark.parametrize("call", ["loss('mae', **fields)", "evaluate('mae', [fields] * 99)", "put([1.5])"])
def test_ctrl_c_interrupts_at_once_and_the_client_lives_on(relay, call):
    program = f"""
import lossd, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
client = lossd.Client("{relay.url}")
fields = dict(prediction=[1], target=[0])
client.evaluate("mae", [fields])
input("ready\\n")
try:
    client.{call}
except KeyboardInterrupt:
    input("interrupted\\n")
print(client.loss("mae", prediction=[5], target=[0]).value)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        relay.flowing.clear()
        sent = relay.sent
        process.stdin.write("\n")
        while relay.sent < sent + 40:
            time.sleep(0.05)
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "interrupted\n"
        relay.flowing.set()
        assert process.communicate("\n", 60)[0] == "5.0\n"


def test_cancelling_a_large_call_stops_the_servers_work(server, url):
    hours_of_work = {"features": np.zeros((1_000_000, 1)), "coefficients": np.zeros((1_000_000, 1))}

    async def until(is_busy):
        for _ in range(600):
            if (metric(server, "lossd_pending_bytes") > 16e6) == is_busy:
                return
            await asyncio.sleep(0.1)
        pytest.fail(f"the server never got {'busy' if is_busy else 'idle'}")

    async def main():
        async with lossd.AsyncClient(url) as client:
            call = asyncio.create_task(client.loss("entropy", **hours_of_work))
            await until(is_busy=True)
            call.cancel()
            await until(is_busy=False)
            assert (await client.loss("mae", **fields(2))).value == 2

    asyncio.run(main())


@pytest.mark.parametrize("size", [10, 10_000, 100_000])
@pytest.mark.parametrize("method", ["loss", "batch", "evaluate", "put", "objective"])
def test_an_async_call_has_read_its_arrays_when_it_first_waits(url, method, size):
    buffer, zeros = np.empty(size), np.zeros(size)
    view = buffer.view()
    view.flags.writeable = False  # which does not stop its owner

    async def mean(client):
        inputs = {"prediction": view, "target": zeros}
        if method == "batch":
            return (await client.batch([lossd.Call("mae", **inputs)] * 6))[-1].value
        if method == "evaluate":
            return (await client.evaluate("mae", [inputs])).value
        if method == "objective":
            objective = await client.objective(
                "mae", features=zeros[:, None], target=torch.from_numpy(buffer)
            )
            return (await objective(objective.x0))[0]
        if method == "put":
            inputs["prediction"] = await client.put(view, temporary=True)
        return (await client.loss("mae", **inputs)).value

    async def main():
        async with lossd.AsyncClient(url) as client:
            tasks = []
            for number in range(1, 5):
                buffer[:] = number
                tasks.append(asyncio.create_task(mean(client)))
                await asyncio.sleep(0)
            buffer[:] = 0
            return await asyncio.gather(*tasks)

    assert asyncio.run(main()) == pytest.approx([1, 2, 3, 4])


@pytest.mark.parametrize(
    ("loss", "names", "rows"),
    [("entropy", ["features", "coefficients"], 20_000), ("info_nce", ["left", "right"], 4000)],
)
def test_tiny_calls_do_not_wait_for_a_slow_one_of_few_bytes(url, loss, names, rows):
    much_work = dict.fromkeys(names, np.ones((rows, 1), np.int8))

    async def main():
        async with lossd.AsyncClient(url) as client:
            await client.describe(loss)
            slow = asyncio.create_task(client.loss(loss, **much_work))
            check(await asyncio.gather(*(client.loss("mae", **fields(index)) for index in range(3))))
            assert not slow.done()
            slow.cancel()

    asyncio.run(main())


def test_waiting_calls_on_one_array_share_a_copy(server):
    ones = np.ones(100_000)

    async def main():
        async with lossd.AsyncClient(server.http) as client:
            return await client.batch([lossd.Call("l1_penalty", coefficients=ones)] * 50)

    tracemalloc.start()
    results = asyncio.run(main())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert {result.value for result in results} == {100_000} and peak < 15 * ones.nbytes
