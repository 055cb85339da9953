"""The account of a data directory's bytes, which all its processes keep under one lock.

ledger                         the lock, and the bytes in the next three folders
tensors/<hex>.safetensors      kept until deleted
temporary/<hex>.safetensors    dropped when room is needed; its modification time is its last use
runs/                          kept until deleted
incoming/0-<random>/           an upload under way; its file `lock` holds the bytes that it has taken
"""

import fcntl
import os
import shutil
import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lossd_service.store import tensor_file
from lossd_service.store.disk import BLOCK, StoreFull, disk_full, files_in, footprint, sync_folders, writing

_NUMBER_SIZE = 8


class Reservation:
    """A folder for an upload's files. Its lock ends with the process, which is how a leftover is known."""

    size = 0

    def __init__(self, incoming: Path) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="0-", dir=incoming))
        self._lock = (self.path / "lock").open("wb")
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def resize(self, size: int) -> None:
        os.pwrite(self._lock.fileno(), size.to_bytes(_NUMBER_SIZE, "little"), 0)
        self.size = size

    def release(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._lock.close()

    @staticmethod
    def held_by(path: Path) -> int | None:
        """The bytes that a live upload has taken, or None for a leftover."""
        try:
            with (path / "lock").open("r+b") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return int.from_bytes(lock.read(), "little")
        except PermissionError:
            return 0
        except (FileNotFoundError, NotADirectoryError):
            pass
        return None


class Ledger:
    """Its methods block, and any thread may call them."""

    def __init__(self, root: Path, max_size: int) -> None:
        self.root, self._max_size = root, max_size
        self.kept, self.temporary, self._incoming = (root / n for n in ("tensors", "temporary", "incoming"))
        self._file = root / "ledger"
        # Temporary files at the last count, oldest first. Whatever has been stored or used since is newer.
        self._droppable: OrderedDict[str, tuple[int, int]] = OrderedDict()

    def size(self) -> int:
        """The bytes stored. After a crash it may be too high, until they are next counted."""
        try:
            return int.from_bytes(self._file.read_bytes(), "little")
        except FileNotFoundError:
            return 0

    def recover(self) -> None:
        """Clears away what a killed process left. A directory that can only be read stays as it is."""
        if self._file.exists():
            with suppress(OSError), self.locked():
                self._sweep_incoming()
                self._recount()

    def charge(self, size: int, force: bool = False) -> None:
        """Counts bytes that are about to be written. Unless forced, it makes room for them or refuses."""
        with writing(), self.locked():
            if not force:
                self._drop(self._find_room(size))
            self.add(size)

    def release(self, size: int) -> None:
        with self.locked():
            self.add(-size)

    def reserve(self, size: int) -> Reservation:
        """Refuses an upload that cannot fit, but takes no room yet: its bytes may never come."""
        with self.locked():
            self._find_room(size)
            return Reservation(self._incoming)

    def extend(self, reservation: Reservation, size: int) -> None:
        """An upload that is refused gives its room back at once, so that those beside it can finish."""
        with self.locked():
            try:
                self._drop(self._find_room(size - reservation.size))
            except StoreFull:
                reservation.release()
                raise
            reservation.resize(size)

    @contextmanager
    def locked(self) -> Iterator[None]:
        if not self._incoming.exists():
            for folder in (self.kept, self.temporary, self._incoming):
                folder.mkdir(parents=True, exist_ok=True)
            sync_folders(self.root, self.root.parent)
        with self._file.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not os.fstat(file.fileno()).st_size:
                self._recount()
            yield

    def add(self, size: int) -> None:
        """Needs the lock."""
        self._record(max(0, self.size() + size))

    def remove(self, path: Path) -> None:
        """Needs the lock."""
        size = footprint(path.stat().st_size)
        path.unlink()
        self.add(-size)

    def _find_room(self, size: int) -> list[str]:
        """The temporary files that must go for `size` bytes to fit."""
        incoming = self._sweep_incoming()
        for is_counted in (False, True):
            over_limit = self.size() + incoming + size - self._max_size
            lacking = max(over_limit, size + BLOCK - shutil.disk_usage(self.root).free)
            paths, spare = self._least_recently_used(lacking)
            if spare >= lacking:
                return paths
            if not is_counted:
                self._recount()
        if over_limit <= spare:
            raise disk_full()
        raise StoreFull(
            f"the store has no room for {size:,} bytes: {self.size() + incoming - spare:,} of its "
            f"{self._max_size:,} are taken. Delete stored tensors or runs, or raise --max-store-size"
        )

    def _least_recently_used(self, wanted: int) -> tuple[list[str], int]:
        paths, changed, spare = [], [], 0
        for path, (last_use, size) in self._droppable.items():
            if spare >= wanted:
                break
            with suppress(FileNotFoundError):
                if os.stat(path).st_mtime_ns == last_use:
                    paths.append(path)
                    spare += size
                    continue
            changed.append(path)
        for path in changed:
            del self._droppable[path]
        return paths, spare

    def _drop(self, paths: list[str]) -> None:
        for path in paths:
            del self._droppable[path]
            self.remove(Path(path))

    def _sweep_incoming(self) -> int:
        """Removes the uploads of dead processes, and returns the bytes that the rest have taken."""
        taken = 0
        for path in self._incoming.glob("[0-9]*-*"):
            if (size := Reservation.held_by(path)) is None:
                shutil.rmtree(path, ignore_errors=True)
            taken += size or 0
        return taken

    def _recount(self) -> None:
        temporary = sorted(
            files_in(self.temporary, tensor_file.PATTERN), key=lambda file: file[1].st_mtime_ns
        )
        self._droppable = OrderedDict((p, (it.st_mtime_ns, footprint(it.st_size))) for p, it in temporary)
        files = (*temporary, *files_in(self.kept, tensor_file.PATTERN), *files_in(self.root / "runs"))
        self._record(sum(footprint(status.st_size) for _, status in files))

    def _record(self, size: int) -> None:
        with self._file.open("r+b") as file:  # in place, which works on a full disk too
            file.write(size.to_bytes(_NUMBER_SIZE, "little"))
