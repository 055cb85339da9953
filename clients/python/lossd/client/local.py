"""A private server for a notebook, a script or a test."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
import weakref
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lossd.client.blocking import Client
from lossd.errors import Unavailable

_SERVER_PACKAGES = ("torch", "fastapi", "uvicorn")
_CLIENT_SETTINGS = ("timeout", "retries")
_INHERITED_VARIABLES = re.compile(r"LOSSD_(DEVICE|KERNEL_CACHE|NO_COMPILE|MAX_\w+_SIZE)")
_STOP_SECONDS = 10


class LocalClient(Client):
    """A client that stops its server when it is closed. `urls` has the address of each transport."""

    def __init__(self, transport: str, flags: dict[str, Any]) -> None:
        folder = Path(tempfile.mkdtemp(prefix="lossd-"))
        log = folder / "log"
        private = {"http_port": 0, "grpc_port": 0, "workers": 1, "data_dir": folder / "data"}
        flags.setdefault("log_level", "warning")
        environment = {
            k: v for k, v in os.environ.items() if k[:6] != "LOSSD_" or _INHERITED_VARIABLES.fullmatch(k)
        }
        if key := flags.pop("api_key", None) or "":  # anyone can read a command line
            environment["LOSSD_API_KEY"] = key
        with log.open("wb") as log_file:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "lossd_service", *_arguments(private | flags)],
                stdin=subprocess.PIPE,  # closes with this process, however that ends, and the server follows
                stdout=subprocess.PIPE,
                stderr=log_file,
                text=True,
                env=environment,
                start_new_session=True,  # Ctrl-C in a notebook ends a cell, not the server
            )
        stop = partial(_stop, process, folder, log, os.getpid())
        try:
            assert process.stdout
            urls = re.findall(r"\w+://\S+", process.stdout.readline())
            if len(urls) != 2:
                process.wait()
                reason = log.read_text(errors="replace").strip()
                log.write_text("")
                raise Unavailable(f"the server did not start: {reason}")
            self.urls = dict(zip(("http", "grpc"), urls, strict=True))
            settings = {name: flags[name] for name in _CLIENT_SETTINGS if name in flags}
            super().__init__(self.urls[transport], api_key=key, ca_file=flags.get("tls_cert"), **settings)
        except BaseException:
            stop()
            raise
        self._stop = weakref.finalize(self._session, stop)  # an objective may outlive its client

    def close(self) -> None:
        super().close()
        self._stop()

    def _recipe(self, with_key: bool, kind: type | None = None) -> tuple[Any, ...]:
        return super()._recipe(with_key, Client)


def local(transport: Literal["http", "grpc"] = "http", **flags: Any) -> LocalClient:
    """Starts a server on free loopback ports, with a throwaway data directory, and returns its client.

    `flags` are those of `lossd serve`: `lossd.local(workers=2, device="cpu", no_compile=True)`.
    """
    if transport not in ("http", "grpc"):
        raise ValueError(f"transport must be 'http' or 'grpc', not {transport!r}")
    if missing := [name for name in _SERVER_PACKAGES if importlib.util.find_spec(name) is None]:
        raise ImportError(
            f"a local server needs {', '.join(missing)}: install lossd with its extra, lossd[server]"
        )
    return LocalClient(transport, flags)


def _arguments(flags: dict[str, Any]) -> list[str]:
    arguments = ["--exit-with-stdin"]
    for name, value in flags.items():
        if name != "retries" and value is not None and value is not False:
            arguments.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    return arguments


def _stop(process: subprocess.Popen[str], folder: Path, log: Path, owner: int) -> None:
    if os.getpid() != owner:  # a forked child only borrows the server
        return
    process.terminate()
    try:
        process.communicate(timeout=_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.communicate()
    sys.stderr.write(log.read_text(errors="replace"))
    shutil.rmtree(folder, ignore_errors=True)
