"""How many workers there are, and which device each one gets."""

import multiprocessing
import os

import loky
import torch

_MOST_BY_DEFAULT = 8
_FOUND = 100  # added to the count in an exit status, to tell it from a failure


def usable_cores() -> int:
    """It follows the CPU affinity and the container's quota."""
    return loky.cpu_count()


def assign_devices(device: str, workers: int | None, gpus: int, cores: int) -> list[str]:
    """One device for each worker. One that is not there is left for the engine to refuse."""
    if device.startswith("cuda:") or (device == "cuda" and not gpus):
        return [device] * (workers or 1)
    if device == "cuda":
        return [f"cuda:{worker % gpus}" for worker in range(workers or gpus)]
    gpus = gpus if device == "auto" else 0
    workers = workers or max(min(cores, _MOST_BY_DEFAULT), gpus)
    return [f"auto:{worker}" if worker < gpus else "cpu" for worker in range(workers)]


def count_gpus() -> int:
    """Asks in a child, because a process that has touched CUDA cannot pass it on to those it forks."""
    if not torch.backends.cuda.is_built():
        return 0
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(_FOUND + (torch.cuda.device_count() if torch.cuda.is_available() else 0))
    )
    child.start()
    child.join()
    return max((child.exitcode or 0) - _FOUND, 0)
