"""The processes: a supervisor, and workers that each serve REST and gRPC on one loop."""

import os
import signal
import sys
from collections.abc import Sequence

from lossd.cli.serve_flags import parse_flags
from lossd_service.server import heap, logs, ports
from lossd_service.server.settings import Settings, StartError

_ENVIRONMENT = {
    # The engine runs its own threads, and a library's pool would not survive the fork.
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    # Workers fork before gRPC starts, and its fork handlers would only slow their own subprocesses.
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    # Arrow's usual heap takes huge pages, and clearing those holds small calls up during a report.
    "ARROW_DEFAULT_MEMORY_POOL": "jemalloc",
}


def main(arguments: Sequence[str]) -> int:
    flags = parse_flags(arguments, os.environ)
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda *_: os._exit(0))  # until there are workers, there is nothing to finish
    os.environ.update(_ENVIRONMENT)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    logs.configure(flags.log_level)
    heap.keep_freed_memory()
    try:
        settings = Settings.from_flags(flags)
        ports.check_free(settings)
        # This takes seconds, so the cheap checks come first. Every worker then inherits it.
        from lossd_service.server.supervisor import Supervisor

        Supervisor(settings).run()
    except (StartError, ImportError) as error:  # the latter from a broken plug-in
        print(f"lossd serve: error: {error}", file=sys.stderr)
        return 1
    return 0
