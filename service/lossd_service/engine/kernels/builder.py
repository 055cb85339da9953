"""The one builder of a kernel cache, which all workers share. It starts on demand and ends when idle.

Workers and builder meet in a folder. A worker takes its turn, leaves an order, and waits until that is gone.
Whoever finds no builder alive starts one. Locks end with their processes, so a crash leaves nobody stuck.
"""

import faulthandler
import fcntl
import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from . import library
from .names import file_name, fingerprint
from .variant import Variant

IDLE = 30  # seconds after which a builder ends
NICENESS = 10  # a tenth of a core that is in demand, and all of one that is not
_PATIENCE = 900  # seconds for one build
_POLL = 0.02
# Collecting garbage would be a third of the imports' time.
_START = f"import gc; gc.disable(); from {__name__} import main; main()"


def compiler_command() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def order(variant: Variant, target: Path) -> None:
    """Returns once a sound kernel is at `target`, or raises what kept it from being built."""
    target.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    (folder := target.parent / f"builder-{fingerprint()}").mkdir(exist_ok=True)
    pending, failure = folder / f"{target.stem}.order", folder / f"{target.stem}.failure"
    with (folder / "turn").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        if library.read(target):
            return
        for stale in [*folder.glob("*.order"), *folder.glob("*.failure")]:
            stale.unlink(missing_ok=True)
        (folder / "draft").write_bytes(pickle.dumps(variant))
        (folder / "draft").replace(pending)
        starts = 0
        while pending.exists():
            # One builder may have ended with its worker, but a second that ends has crashed on this order.
            if _start_unless_alive(folder, may_start=starts < 2):
                if starts == 2:
                    pending.unlink(missing_ok=True)
                    raise RuntimeError(
                        f"the builder ended: {(folder / 'log').read_text(errors='replace')[-2000:]}"
                    )
                starts += 1
            time.sleep(_POLL)
        if failure.exists():
            raise RuntimeError(failure.read_text())


def _start_unless_alive(folder: Path, may_start: bool) -> bool:
    """Tells whether there was no builder."""
    with (folder / "alive").open("w") as alive:
        try:
            fcntl.flock(alive, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        if may_start:
            command = [sys.executable, "-P", "-W", "ignore", "-c", _START, str(folder)]
            with (folder / "log").open("w") as log:
                child = subprocess.Popen(
                    ["nice", "-n", str(NICENESS), *command],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    pass_fds=[alive.fileno()],  # and with it the lock
                    process_group=0,
                )
            threading.Thread(target=_reap, args=[child], name="lossd-builder", daemon=True).start()
    return True


def _reap(child: subprocess.Popen[bytes]) -> None:
    with child:
        child.wait()


def _serve(folder: Path, scratch: Path) -> None:
    build, busy = None, time.monotonic()
    while time.monotonic() < busy + IDLE:
        time.sleep(_POLL)
        for pending in folder.glob("*.order"):
            faulthandler.dump_traceback_later(_PATIENCE, exit=True)  # a stuck build would hold up all others
            try:
                from .build import Build  # seconds of imports, which a later torch may lack

                build = build or Build(scratch)
                variant = pickle.loads(pending.read_bytes())
                target = folder.parent / file_name(variant)
                if target.stem != pending.stem:
                    raise RuntimeError("its source has changed since the server started")
                build(variant, target)
            except Exception as error:
                pending.with_suffix(".failure").write_text(f"{type(error).__name__}: {error}"[:2000])
            faulthandler.cancel_dump_traceback_later()
            pending.unlink(missing_ok=True)
            busy = time.monotonic()


def _end(scratch: Path) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # the C++ compiler too; this process leads its own group


def _end_with_parent(scratch: Path) -> None:
    os.read(0, 1)
    _end(scratch)


def main() -> None:
    folder = Path(sys.argv[1])
    shutil.rmtree(scratch := folder / "scratch", ignore_errors=True)
    scratch.mkdir()
    threading.Thread(target=_end_with_parent, args=[scratch], daemon=True).start()
    _serve(folder, scratch)
    _end(scratch)
