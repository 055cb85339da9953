"""gRPC works in a forked child only if no thread was inside it at the fork. So a fork waits for a pause."""

import os
import threading

_PATIENCE = 0.5  # seconds; most children never use gRPC, and should not wait long for a slow call


class _ForkGate:
    """Hold it, with `with`, while inside gRPC. Any number of threads can."""

    def __init__(self) -> None:
        self._entry = threading.Lock()
        self._inside: set[int] = set()
        self._left = threading.Event()
        self._is_broken = False

    def __enter__(self) -> None:
        if self._is_broken:
            raise RuntimeError(
                "this process was forked during a long gRPC call, so gRPC cannot work in it; "
                "use an http:// URL, or multiprocessing's 'spawn' method"
            )
        with self._entry:
            self._inside.add(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        self._inside.discard(threading.get_ident())
        if not self._inside and self._entry.locked():
            self._left.set()

    def before_fork(self) -> None:
        self._entry.acquire()
        self._left.clear()
        if self._inside:
            self._left.wait(_PATIENCE)

    def in_parent(self) -> None:
        self._entry.release()

    def in_child(self) -> None:
        self._is_broken |= bool(self._inside)
        self._inside, self._left = set(), threading.Event()
        self._entry.release()


gate = _ForkGate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=gate.before_fork, after_in_parent=gate.in_parent, after_in_child=gate.in_child)
