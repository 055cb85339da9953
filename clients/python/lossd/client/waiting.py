"""The two ways to take work of several steps to its end."""

from typing import TypeVar

from lossd.client.session import Steps

T = TypeVar("T")


def wait_for_steps(steps: Steps[T]) -> T:
    future = None
    try:
        future = next(steps)
        while True:
            future = steps.send(future.result())
    except StopIteration as stop:
        return stop.value
    finally:
        steps.close()
        if future is not None:
            future.cancel()  # after Ctrl-C


async def await_steps(steps: Steps[T]) -> T:
    import asyncio  # slow to import, and the blocking client has no use for it

    try:
        future = next(steps)
        while True:
            future = steps.send(await asyncio.wrap_future(future))
    except StopIteration as stop:
        return stop.value
    finally:
        steps.close()
