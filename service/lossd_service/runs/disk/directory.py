"""Finding, creating and deleting runs."""

import hashlib
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import orjson

from lossd.errors import Internal, LossdError, NotFound
from lossd_service.runs.definition import Definition
from lossd_service.runs.disk import journal
from lossd_service.runs.disk.files import checksum, damaged, locked, write_synced
from lossd_service.runs.disk.folder import Folder
from lossd_service.store import Ledger, footprint, sync_folders, writing

VERSION = 1
_DEFINITION = "definition.jsonl"
_KEY_PATTERN = "[0-9a-f]" * 64


class Run(NamedTuple):
    name: str
    uid: str  # tells it from other runs that had or will have its name
    created: float
    definition: Definition
    folder: Folder
    written: int  # when it was created, by the file system's clock

    def check_uid(self, uid: str | None) -> None:
        if uid and uid != self.uid:
            raise self.replaced()

    def replaced(self) -> NotFound:
        return NotFound(f"these rows were meant for an earlier run named {self.name!r}: open it again", "run")


class Directory:
    def __init__(self, ledger: Ledger) -> None:
        self._root, self._ledger = ledger.root / "runs", ledger
        self._scratch = self._root / "scratch"
        self._names: dict[Path, str] = {}  # a folder can only ever have one

    def find(self, name: str) -> Run:
        if (run := self.load(self._place(name))) is None:
            raise not_found(name)
        return run

    def create(self, name: str, definition: Definition) -> Run:
        """The run of this name: a new one, unless there is one already."""
        place = self._place(name)
        while (run := self.load(place)) is None:
            with writing():
                self._root.mkdir(parents=True, exist_ok=True)
                with self._changing():
                    if not place.exists():
                        self._draft(name, definition)
                        self._scratch.rename(place)
                        sync_folders(self._root, self._root.parent, self._root.parent.parent)
        return run

    def delete(self, name: str) -> None:
        """Works on a damaged run too."""
        place = self._place(name)
        if not place.exists():
            raise not_found(name)
        with writing(), self._changing():
            try:
                place.rename(self._scratch)
            except FileNotFoundError:
                raise not_found(name) from None
            sync_folders(self._root)

    def places(self) -> dict[str, Path]:
        """Each run's folder, by its name. One whose name cannot be read goes by that of its folder."""
        known, names, places = self._names, {}, {}
        for place in self._root.glob(_KEY_PATTERN):
            try:
                if name := known.get(place) or getattr(self.load(place), "name", None):
                    names[place], places[name] = name, place
            except LossdError:
                places[f"runs/{place.name}"] = place
        self._names = names
        return places

    def load(self, place: Path) -> Run | None:
        try:
            return self._read(place)
        except (FileNotFoundError, NotADirectoryError):
            if not place.exists():
                return None
        with locked(self._root / "lock"):  # it may only have been created or deleted meanwhile
            try:
                return self._read(place) if place.exists() else None
            except FileNotFoundError as error:
                raise damaged(Path(error.filename), "is missing") from None

    def last_change(self) -> int:
        """When a run was last created or deleted, by the file system's clock, which all replicas share."""
        try:
            descriptor = os.open(
                self._root, os.O_RDONLY
            )  # a network file system may answer a mere stat from its cache
        except OSError:
            return 0
        try:
            return os.fstat(descriptor).st_mtime_ns
        finally:
            os.close(descriptor)

    def recover(self) -> None:
        """Finishes a delete that a killed process began."""
        if self._scratch.exists():
            with suppress(OSError), self._changing():
                pass

    def _place(self, name: str) -> Path:
        """The only way from a caller's text to a path."""
        return self._root / hashlib.sha256(name.encode()).hexdigest()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with locked(self._root / "lock"):
            self._clear_scratch()
            try:
                yield
            finally:
                self._clear_scratch()

    def _clear_scratch(self) -> None:
        if self._scratch.exists():
            size = 0
            for path in self._scratch.rglob("*"):
                with suppress(FileNotFoundError):
                    size += footprint(path.stat().st_size) if path.is_file() else 0
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._ledger.release(size)

    def _draft(self, name: str, definition: Definition) -> None:
        uid, now = secrets.token_hex(8), time.time()
        content = orjson.dumps({"name": name, "uid": uid, "created": now, **definition.to_dict()}) + b"\n"
        content = orjson.dumps({"format": VERSION, "checksum": f"{checksum(content):016x}"}) + b"\n" + content
        self._ledger.charge(footprint(len(content)) + footprint(journal.START))
        folder = Folder(self._scratch / uid, name, self._ledger)
        folder.path.mkdir(parents=True)
        write_synced(self._scratch / _DEFINITION, content)
        with folder.lock():  # its file exists from now on, so that a full or read-only disk can be read
            journal.write(folder.journal_path, [], now)
        sync_folders(folder.path, self._scratch)

    def _read(self, place: Path) -> Run:
        path = place / _DEFINITION
        first, _, content = path.read_bytes().partition(b"\n")
        try:
            header = orjson.loads(first)
            version, is_sound = header["format"], header.get("checksum") == f"{checksum(content):016x}"
        except (ValueError, LookupError, TypeError):
            raise damaged(path, "is damaged") from None
        if version != VERSION:
            where = path.relative_to(self._root.parent)
            raise Internal(f"{where} is in format {version!r:.20}, but this lossd reads format {VERSION}")
        if not is_sound:
            raise damaged(path, "is damaged")
        stored = orjson.loads(content)
        folder = Folder(place / stored["uid"], stored["name"], self._ledger)
        folder.path.stat()
        definition, written = Definition.from_dict(stored), path.stat().st_mtime_ns
        return Run(stored["name"], stored["uid"], stored["created"], definition, folder, written)


def not_found(name: str) -> NotFound:
    return NotFound(f"there is no run named {name!r}; GET /v1/runs or `lossd runs` lists them", "run")
