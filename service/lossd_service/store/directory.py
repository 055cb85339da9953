"""The data directory, and the rules that let many processes change it at once.

    tensors/<hex>.safetensors      kept until deleted
    temporary/<hex>.safetensors    dropped when room is needed; its modification time is its last use
    incoming/<bytes>-<random>/     an upload under way, and the room promised to it
    ledger                         the lock around every change, and the bytes stored

A file reaches its name by a rename once it is whole and on disk, so readers need no lock.
"""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lossd.errors import LossdError, ResourceExhausted
from lossd_service.store import tensor_file

_LEDGER_SIZE = 8


class StoreFull(ResourceExhausted):
    http_status = 507


def disk_full() -> StoreFull:
    return StoreFull(
        "the disk of the data directory is full: delete stored tensors, free space, or move --data-dir"
    )


class Reservation:
    """A folder for an upload's files. Its lock ends with the process, which is how a leftover is known."""

    def __init__(self, incoming: Path, size: int) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=f"{size}-", dir=incoming))
        self._lock = (self.path / "lock").open("wb")
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def release(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._lock.close()

    @staticmethod
    def is_held(path: Path) -> bool:
        try:
            with (path / "lock").open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return True
        except (FileNotFoundError, NotADirectoryError):
            pass
        return False


class Directory:
    def __init__(self, root: Path, max_size: int) -> None:
        self._root = root
        self._max_size = max_size
        self._kept, self.temporary, self._incoming = (root / n for n in ("tensors", "temporary", "incoming"))
        self._ledger = root / "ledger"

    def places(self, name: str) -> tuple[Path, Path]:
        """Where a file may be. It only ever moves from the first to the second, so look in this order."""
        return self.temporary / name, self._kept / name

    def files(self) -> list[tuple[Path, os.stat_result]]:
        found = {}
        for folder in (self.temporary, self._kept):
            for path in folder.glob(tensor_file.PATTERN):
                with suppress(FileNotFoundError):
                    found[path.name] = path, path.stat()
        return list(found.values())

    def size(self) -> int:
        """The bytes stored. After a crash it may be too high, until they are next counted."""
        try:
            return int.from_bytes(self._ledger.read_bytes(), "little")
        except FileNotFoundError:
            return 0

    def recover(self) -> None:
        """Clears away what a killed process left. A directory that can only be read stays as it is."""
        if self._ledger.exists():
            with suppress(OSError), self._locked():
                self._sweep_incoming()
                self._recount()

    def reserve(self, size: int) -> Reservation:
        """Promises room for `size` bytes, dropping temporary tensors if that is what it takes."""
        if not self._incoming.exists():
            for folder in (self._kept, self.temporary, self._incoming):
                folder.mkdir(parents=True, exist_ok=True)
            _sync(self._root, self._root.parent)
        with self._locked():
            promised = self._sweep_incoming()
            if self.size() + promised + size > self._max_size or size > shutil.disk_usage(self._root).free:
                self._make_room(size, promised)
            self._record(self.size())  # the ledger takes its disk block before the upload can take the last
            return Reservation(self._incoming, size)

    def commit(self, name: str, staged: Path | None, temporary: bool) -> Path | None:
        """Makes the tensor durable under `name`, from `staged` unless it is there already, and says where."""
        as_temporary, as_kept = self.places(name)
        with self._locked():
            existing = next((path for path in (as_kept, as_temporary) if path.exists()), None)
            target = as_temporary if temporary and existing != as_kept else as_kept
            if existing and not _is_sound(existing):
                self._remove(existing)
                existing = None
            if existing:
                existing.rename(target)
            elif staged:
                self._record(self.size() + staged.stat().st_size)
                staged.rename(target)
            else:
                return None
            touch(target)
            _sync(self._kept, self.temporary)
        return target

    def delete(self, name: str) -> bool:
        if not self._kept.exists():
            return False
        with self._locked():
            paths = [path for path in self.places(name) if path.exists()]
            for path in paths:
                self._remove(path)
                _sync(path.parent)
        return bool(paths)

    def _make_room(self, size: int, promised: int) -> None:
        files = self._recount()
        over_limit = self.size() + promised + size - self._max_size
        lacking = max(over_limit, size - shutil.disk_usage(self._root).free)
        droppable = sorted((s.st_mtime_ns, s.st_size, p) for p, s in files if p.parent == self.temporary)
        spare = sum(file_size for _, file_size, _ in droppable)
        if over_limit > spare:
            raise StoreFull(
                f"the store has no room for {size:,} bytes: {self.size() + promised - spare:,} of its "
                f"{self._max_size:,} are taken. Delete stored tensors, or raise --max-store-size"
            )
        if lacking > spare:
            raise disk_full()
        for _, file_size, path in droppable:
            if lacking <= 0:
                break
            self._remove(path)
            lacking -= file_size

    def _sweep_incoming(self) -> int:
        """Removes the uploads of dead processes, and returns the bytes promised to the rest."""
        promised = 0
        for path in self._incoming.glob("[0-9]*-*"):
            if Reservation.is_held(path):
                promised += int(path.name.partition("-")[0])
            else:
                shutil.rmtree(path, ignore_errors=True)
        return promised

    def _remove(self, path: Path) -> None:
        size = path.stat().st_size
        path.unlink()
        self._record(max(0, self.size() - size))

    def _recount(self) -> list[tuple[Path, os.stat_result]]:
        files = self.files()
        self._record(sum(status.st_size for _, status in files))
        return files

    def _record(self, size: int) -> None:
        with self._ledger.open("r+b") as ledger:  # in place, which works on a full disk too
            ledger.write(size.to_bytes(_LEDGER_SIZE, "little"))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._ledger.open("ab") as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            if not os.fstat(ledger.fileno()).st_size:
                self._recount()
            yield


def touch(path: Path) -> None:
    """Notes a use. The file system's own clock is too coarse to order two of them."""
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(),) * 2)


def _is_sound(path: Path) -> bool:
    try:
        tensor_file.load(path)
    except LossdError:
        return False
    return True


def _sync(*folders: Path) -> None:
    for folder in folders:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
