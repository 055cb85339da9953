"""A `lossd serve` process for tests."""

import os
import re
import select
import subprocess
import sys

import psutil

PATIENCE = 180  # seconds: generous, since a busy machine must not fail a test


class Server:
    """Has `http` and `grpc` URLs, `process`, `data_dir` and `log()`. Raises if it cannot start."""

    def __init__(self, folder, *flags, env=None, compile=False):
        self.data_dir, self._log = folder / "data", folder / "log"
        # Variables, so that a test's own flags and variables both override them.
        ours = {
            "HTTP_PORT": 0,
            "GRPC_PORT": 0,
            "WORKERS": 1,
            "DATA_DIR": self.data_dir,
            "NO_COMPILE": not compile,
        }
        variables = {
            name: value for name, value in os.environ.items() if not name.startswith(("LOSSD_", "OTEL_"))
        }
        variables |= {f"LOSSD_{name}": str(value) for name, value in ours.items()} | (env or {})
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "lossd_service", "--exit-with-stdin", *map(str, flags)],
                env=variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        has_spoken = select.select([self.process.stdout], [], [], PATIENCE)[0]
        found = has_spoken and re.fullmatch(
            r"lossd is serving (\S+) and (\S+)\n", self.process.stdout.readline()
        )
        if not found:
            raise RuntimeError(f"the server ended with status {self.stop()}:\n{self.log()}")
        self.http, self.grpc = found.groups()
        self.http_port, self.grpc_port = (int(url.rpartition(":")[2]) for url in found.groups())

    def log(self):
        return self._log.read_text()

    def workers(self):
        """The workers, as `psutil.Process`."""
        return psutil.Process(self.process.pid).children()

    def stop(self):
        """Stops it, if it still runs, and returns its exit status."""
        self.process.stdin.close()
        try:
            return self.process.wait(PATIENCE)
        finally:
            self.process.kill()
            self.process.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
