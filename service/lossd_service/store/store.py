"""What the engine and the transports ask of the store."""

import asyncio
import builtins
import os
import threading
from collections import OrderedDict
from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lossd import safetensors
from lossd.errors import LossdError, NotFound
from lossd.tensors import DTYPE_NAMES, Buffer, Ref, StoredTensor, checked_shape, dtype_named, pieces
from lossd_service.store import tensor_file, upload
from lossd_service.store.directory import Directory, touch

_MAX_OPEN = 256  # each mapping holds a file descriptor
_RELEASE_EVERY = 2.0


class _Open(NamedTuple):
    array: np.ndarray
    path: Path
    identity: tuple[int, int]
    temporary: bool

    def is_current(self) -> bool:
        try:
            return _identity(self.path) == self.identity
        except OSError:
            return False


class Store:
    """The tensors in `directory`, which may hold `max_size` bytes. Nothing is created until one is stored."""

    def __init__(self, directory: str | Path, max_size: int) -> None:
        self._directory = Directory(Path(directory).absolute(), max_size)
        self._directory.recover()
        self._open: OrderedDict[str, _Open] = OrderedDict()
        self._open_lock = threading.Lock()
        self._release_timer: threading.Timer | None = None

    def get(self, ref: str) -> np.ndarray:
        """The tensor, read-only and memory-mapped: the same array for as long as its file stays."""
        with self._open_lock:
            opened = self._open.pop(ref, None)
            if opened is None or not opened.is_current():
                opened = self._load(ref)
                self._release_later()
            self._open[ref] = opened
            if len(self._open) > _MAX_OPEN:
                self._open.popitem(last=False)
        if opened.temporary:
            touch(opened.path)
        return opened.array

    def size(self) -> int:
        """The bytes stored, by all workers."""
        return self._directory.size()

    async def put(
        self, tensors: Mapping[str, np.ndarray], temporary: bool = False
    ) -> dict[str, StoredTensor]:
        async def chunks() -> AsyncIterator[Buffer]:
            for array in tensors.values():
                for piece in pieces(array):
                    yield piece

        declared = {name: (array.dtype, checked_shape(array.shape, name)) for name, array in tensors.items()}
        return await upload.receive(self._directory, declared, chunks(), temporary)

    async def put_stream(
        self, dtype: str, shape: Sequence[int], chunks: AsyncIterable[Buffer], temporary: bool = False
    ) -> StoredTensor:
        """Stores one tensor from its raw bytes."""
        declared = {"tensor": (dtype_named(dtype, "tensor"), checked_shape(shape, "tensor"))}
        return (await upload.receive(self._directory, declared, chunks, temporary))["tensor"]

    async def put_file(
        self, chunks: AsyncIterable[Buffer], temporary: bool = False
    ) -> dict[str, StoredTensor]:
        """Stores each tensor of a safetensors file, or none if the file is malformed or has no room."""
        source = aiter(chunks)
        start = bytearray()
        while len(start) < safetensors.PREFIX_SIZE or len(start) < safetensors.data_offset(start):
            if (chunk := await anext(source, None)) is None:
                raise safetensors.malformed(f"it ends after {len(start)} bytes, inside its header")
            start += chunk
        offset = safetensors.data_offset(start)
        header = await asyncio.to_thread(
            safetensors.parse_header, bytes(start[safetensors.PREFIX_SIZE : offset])
        )

        async def data() -> AsyncIterator[Buffer]:
            yield memoryview(start)[offset:]
            async for chunk in source:
                yield chunk

        declared = {entry.name: (entry.dtype, entry.shape) for entry in header.entries}
        return await upload.receive(self._directory, declared, data(), temporary)

    async def describe(self, ref: str) -> StoredTensor:
        return await asyncio.to_thread(self._describe, ref)

    async def list(self) -> builtins.list[StoredTensor]:
        """Every tensor that can be used, in the order of their refs."""
        return await asyncio.to_thread(self._list)

    async def delete(self, ref: str) -> None:
        """Calls that already have the tensor finish with it."""
        if not await asyncio.to_thread(self._directory.delete, tensor_file.name_of(ref)):
            raise _not_found(ref)
        await asyncio.to_thread(self._release_deleted)

    def _load(self, ref: str) -> _Open:
        for path in self._directory.places(tensor_file.name_of(ref)):
            with suppress(FileNotFoundError, NotADirectoryError):
                identity = _identity(path)
                return _Open(tensor_file.load(path), path, identity, path.parent == self._directory.temporary)
        raise _not_found(ref)

    def _describe(self, ref: str) -> StoredTensor:
        array, _, _, temporary = self._load(ref)
        return StoredTensor(Ref(ref), DTYPE_NAMES[array.dtype], array.shape, temporary)

    def _list(self) -> builtins.list[StoredTensor]:
        described = []
        for name in sorted(path.name for path, _ in self._directory.files()):
            with suppress(LossdError):  # deleted meanwhile, or damaged
                described.append(self._describe(tensor_file.ref_of(name)))
        return described

    def _release_deleted(self) -> None:
        """A deleted file keeps its disk space while any worker maps it."""
        with self._open_lock:
            candidates = self._open.copy()
        for ref, opened in candidates.items():
            if not opened.is_current():
                with self._open_lock:
                    if self._open.get(ref) is opened:
                        del self._open[ref]

    def _release_later(self) -> None:
        def release() -> None:
            self._release_deleted()
            with self._open_lock:
                self._release_timer = None
                if self._open:
                    self._release_later()

        if self._release_timer is None:
            self._release_timer = threading.Timer(_RELEASE_EVERY, release)
            self._release_timer.daemon = True
            self._release_timer.start()


def _identity(path: Path) -> tuple[int, int]:
    """The size counts too: reading a mapped file that someone has cut short would kill the process."""
    status = os.stat(path)
    return status.st_ino, status.st_size


def _not_found(ref: str) -> NotFound:
    return NotFound(
        f"no tensor is stored as {ref}; store it, or store it again if it was deleted or temporary"
    )
