"""Locks, durable writes and checksums."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from lossd.errors import DataLoss
from lossd.tensors import Buffer

checksum = xxhash.xxh3_64_intdigest


def damaged(path: Path, problem: str) -> DataLoss:
    """Names the file from the data directory down, which is the same on every replica."""
    start = len(path.parts) - 1 - path.parts[::-1].index("runs")
    return DataLoss(
        f"{Path(*path.parts[start:])} in the data directory {problem}: "
        "restore it from a backup, or delete the run and send its rows again"
    )


@contextmanager
def locked(path: Path, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    """A lock between threads, workers and replicas, which ends with its process."""
    descriptor = os.open(path, os.O_CREAT | (os.O_RDWR if mode & fcntl.LOCK_EX else os.O_RDONLY), 0o666)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def write_synced(path: Path, *pieces: Buffer) -> None:
    with path.open("wb") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())
