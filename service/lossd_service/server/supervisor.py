"""The parent process: it starts the workers, replaces one that dies or hangs, and stops them all.

Workers are forks of it, so they share its imports and a replacement serves within a fraction of a second.
For that it must never start a thread, gRPC or CUDA.
"""

import gc
import multiprocessing
import os
import resource
import shutil
import signal
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from lossd_service.server import devices, ports
from lossd_service.server.logs import log
from lossd_service.server.metrics import Metrics
from lossd_service.server.settings import Settings, StartError
from lossd_service.server.worker import WorkerConfig, run_worker

_fork = multiprocessing.get_context("fork")
_TICK = 0.1
_HUNG_TICKS = 1200  # ticks, not time, so that a machine's sleep does not count
_LONGEST_PAUSE = 10.0  # before a worker that keeps failing is tried again
_LAST_WORDS = 3.0  # beyond the grace period, for refusing what is left
_OPEN_FILES = 65536


class _Child:
    def __init__(self, config: WorkerConfig, index: int, failures: int = 0) -> None:
        self.index, self.failures = index, failures
        self.news, report = _fork.Pipe(duplex=False)
        self.process = _fork.Process(target=run_worker, args=(config, index, report), name=f"lossd-{index}")
        self.process.start()
        report.close()
        self.is_ready = False
        self.problem = ""
        self.replace_at: float | None = None
        self.heartbeat, self.silent_ticks = 0, 0

    def listen(self) -> None:
        """A worker reports once: None when it serves, or why it cannot."""
        if not self.news.closed and self.news.poll():
            with self.news, suppress(EOFError):
                self.problem = self.news.recv() or ""
                self.is_ready = not self.problem


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        flags, cores = settings.flags, devices.usable_cores()
        gpus = 0 if flags.device == "cpu" else devices.count_gpus()
        assigned = devices.assign_devices(flags.device, flags.workers, gpus, cores)
        chosen, self._port_holders = ports.reserve(settings)
        is_mixed = "cpu" in assigned and len(set(assigned)) > 1
        gpu_sockets = Path(tempfile.mkdtemp(prefix="lossd-")) if is_mixed else None
        self._config = WorkerConfig(
            settings, chosen, assigned, cores, Metrics(len(assigned)), gpu_sockets, os.pipe()
        )
        self._children: list[_Child] = []
        self._stopping = self._hurry = False

    def run(self) -> None:
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, self._on_signal)
        _allow_many_connections()
        gc.freeze()  # collections then skip what is imported: quicker, and its pages stay shared
        try:
            self._start()
            while not self._stopping:
                self._wait()
                for child in self._children:
                    self._look_after(child)
        finally:
            self._stop()
            if self._config.gpu_sockets:
                shutil.rmtree(self._config.gpu_sockets, ignore_errors=True)

    def _on_signal(self, number: int, _: Any) -> None:
        self._hurry = self._stopping and number == signal.SIGINT
        self._stopping = True

    def _start(self) -> None:
        config = self._config
        self._children += (_Child(config, index) for index in range(len(config.devices)))
        while not all(child.is_ready for child in self._children):
            self._wait()
            if self._stopping:
                return
            for child in self._children:
                if child.problem or (child.news.closed and not child.is_ready):
                    raise StartError(child.problem or "a worker died while starting; the log says why")
        secure = "s" if config.settings.tls else ""
        http, grpc = map(config.settings.authority, config.ports)
        print(f"lossd is serving http{secure}://{http} and grpc{secure}://{grpc}", flush=True)
        log.info("serving", extra={"devices": config.devices, "data_dir": str(config.settings.data_dir)})

    def _wait(self) -> None:
        """Sleeps for a tick, or until a worker reports or dies."""
        sources: list[Any] = [child.process.sentinel for child in self._children if child.replace_at is None]
        sources += [child.news for child in self._children if not child.news.closed]
        if self._config.settings.flags.exit_with_stdin:
            sources.append(0)
        if 0 in wait(sources, _TICK) and not os.read(0, 4096):
            self._stopping = True
        for child in self._children:
            child.listen()

    def _look_after(self, child: _Child) -> None:
        metrics, index = self._config.metrics, child.index
        if child.process.is_alive():
            child.silent_ticks = child.silent_ticks + 1 if child.heartbeat == metrics.heartbeats[index] else 0
            child.heartbeat = metrics.heartbeats[index]
            if child.silent_ticks == _HUNG_TICKS:
                child.problem = "it hung"
                child.process.kill()
            return
        if child.replace_at is None:
            metrics.pending[index] = metrics.resident[index] = metrics.grown[index] = 0
            metrics.building[index] = 0
            child.failures = 0 if child.is_ready else child.failures + 1
            child.replace_at = time.monotonic() + min(child.failures, _LONGEST_PAUSE)
            facts = {"worker": index, "exit_code": child.process.exitcode, "problem": child.problem or None}
            log.warning("a worker ended and will be replaced", extra=facts)
        if time.monotonic() >= child.replace_at and not self._stopping:
            metrics.restarts[0] += 1
            child.news.close()
            child.process.close()
            self._children[index] = _Child(self._config, index, child.failures)

    def _stop(self) -> None:
        flags = self._config.settings.flags
        deadline = time.monotonic() + flags.drain_delay + flags.grace_period + _LAST_WORDS
        running = [child.process for child in self._children]
        for process in running:
            process.terminate()
        while (
            (running := [p for p in running if p.is_alive()])
            and time.monotonic() < deadline
            and not self._hurry
        ):
            wait([process.sentinel for process in running], _TICK)
        for process in running:
            log.warning("killing a worker that did not stop", extra={"worker_pid": process.pid})
            process.kill()
            process.join()


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files would let that many idle connections shut out the rest."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
