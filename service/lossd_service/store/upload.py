"""Tensors on their way in: hashed and written as their bytes arrive, and named once all are whole."""

import asyncio
import errno
import os
from collections import deque
from collections.abc import AsyncIterable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from lossd.errors import InvalidArgument
from lossd.tensors import BOOL, DTYPE_NAMES, Buffer, Ref, StoredTensor, byte_size, check_size, start_digest
from lossd_service.store import tensor_file
from lossd_service.store.directory import Directory, Reservation, StoreFull, disk_full

Declared = Mapping[str, tuple[np.dtype, tuple[int, ...]]]

_STEP_SIZE = 1 << 20  # bytes that are worth a trip to the thread
_SYNC_EVERY = 256 << 20  # bounds the silence before the reply, which a caller might take for a stall


class _Incoming:
    """One tensor. With no path it is only hashed."""

    def __init__(self, name: str, dtype: np.dtype, shape: tuple[int, ...], path: Path | None) -> None:
        self.name, self.dtype, self.shape, self.path = name, dtype, shape, path
        self.size = byte_size(dtype, shape)
        self.received = 0
        self._digest = start_digest(dtype, shape)
        self._append(tensor_file.header(dtype, shape), sync=not self.size)

    @property
    def ref(self) -> Ref:
        return Ref(f"sha256:{self._digest.hexdigest()}")

    def write(self, data: memoryview) -> None:
        if self.dtype == BOOL:
            data = np.minimum(np.frombuffer(data, np.uint8), 1).data
        self._digest.update(data)
        self.received += len(data)
        self._append(data, sync=self.received == self.size or self.received % _SYNC_EVERY < len(data))

    def _append(self, data: Buffer, sync: bool) -> None:
        if self.path:
            with self.path.open("ab") as file:
                file.write(data)
                if sync:
                    file.flush()
                    os.fsync(file.fileno())


class _Upload:
    """The blocking steps of an upload, whose data is that of the declared tensors in order."""

    def __init__(self, directory: Directory, declared: Declared) -> None:
        self._directory = directory
        self._declared = declared
        self._reservation: Reservation | None = None
        self._refusal: StoreFull | None = None
        self._tensors: list[_Incoming] = []
        self._unfinished: deque[_Incoming] = deque()

    def begin(self) -> None:
        sizes = [tensor_file.size(*declared) for declared in self._declared.values()]
        try:
            self._reservation = self._directory.reserve(sum(sizes))
        except StoreFull as refusal:
            # What is stored already needs no room, and only its hash can tell.
            if not set(sizes) <= {status.st_size for _, status in self._directory.files()}:
                raise
            self._refusal = refusal
        for number, (name, (dtype, shape)) in enumerate(self._declared.items()):
            path = self._reservation.path / str(number) if self._reservation else None
            self._tensors.append(_Incoming(name, dtype, shape, path))
        self._unfinished.extend(tensor for tensor in self._tensors if tensor.size)

    def write(self, chunks: Iterable[Buffer]) -> None:
        for chunk in chunks:
            data = memoryview(chunk)
            while data:
                if not self._unfinished:
                    last = self._tensors[-1]
                    described = f"{DTYPE_NAMES[last.dtype]} of shape {last.shape}"
                    raise InvalidArgument(f"{last.name} has more bytes than {described} takes", last.name)
                tensor = self._unfinished[0]
                wanted = tensor.size - tensor.received
                tensor.write(data[:wanted])
                data = data[wanted:]
                if tensor.received == tensor.size:
                    self._unfinished.popleft()

    def commit(self, temporary: bool) -> dict[str, StoredTensor]:
        for tensor in self._tensors:
            check_size(tensor.dtype, tensor.shape, tensor.received, tensor.name)
        stored = {}
        for tensor in self._tensors:
            path = self._directory.commit(tensor_file.name_of(tensor.ref), tensor.path, temporary)
            if path is None:
                assert self._refusal
                raise self._refusal
            is_temporary = path.parent == self._directory.temporary
            stored[tensor.name] = StoredTensor(
                tensor.ref, DTYPE_NAMES[tensor.dtype], tensor.shape, is_temporary
            )
        return stored

    def close(self) -> None:
        if self._reservation:
            self._reservation.release()


async def receive(
    directory: Directory, declared: Declared, chunks: AsyncIterable[Buffer], temporary: bool
) -> dict[str, StoredTensor]:
    """Stores the declared tensors, whose bytes come in order in `chunks`."""
    if not declared:
        raise InvalidArgument("there is no tensor to store")
    loop = asyncio.get_running_loop()
    upload = _Upload(directory, declared)
    # A thread of its own keeps the steps in order, so that the clean-up comes last even after a cancellation.
    thread = ThreadPoolExecutor(1, "upload")
    step = loop.run_in_executor(thread, upload.begin)
    try:
        await step
        gathered: list[Buffer] = []
        size = 0
        async for chunk in chunks:
            gathered.append(chunk)
            size += len(chunk) + 256  # tiny chunks cost memory too
            if size >= _STEP_SIZE:
                await step  # one step is written while the next arrives
                step = loop.run_in_executor(thread, upload.write, gathered)
                gathered, size = [], 0
        await step
        await loop.run_in_executor(thread, upload.write, gathered)
        return await loop.run_in_executor(thread, upload.commit, temporary)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise disk_full() from error
        if error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            raise StoreFull(
                f"the data directory cannot be written ({error.strerror}): see --data-dir"
            ) from error
        raise
    finally:
        step.cancel()
        closed = loop.run_in_executor(thread, upload.close)
        thread.shutdown(wait=False)
        await asyncio.shield(closed)
