"""What has been worked out from stored tensors, kept under a budget for as long as they are stored."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


class _Entry:
    __slots__ = ("forget", "making", "size", "value")

    value: Any

    def __init__(self, size: int, forget: Callable[[], object]) -> None:
        self.size, self.forget, self.making = size, forget, threading.Lock()


class TensorCache:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._entries: OrderedDict[tuple[int, Hashable], _Entry] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return sum(entry.size for entry in list(self._entries.values()))

    def peek(self, stored: np.ndarray, key: Hashable) -> Any:
        return getattr(self._entries.get((id(stored), key)), "value", None)

    def get(self, stored: np.ndarray, key: Hashable, size: int, make: Callable[[], T]) -> T:
        """The value under `key`, made if need be. The least recently used ones give way."""
        if size > self.budget:
            return make()
        place = (id(stored), key)
        with self._lock:
            if (entry := self._entries.get(place)) is None:
                self.shrink(self.budget - size)
                entry = self._entries[place] = _Entry(
                    size, weakref.finalize(stored, self._entries.pop, place, None)
                )
            self._entries.move_to_end(place)
        with entry.making:
            if not hasattr(entry, "value"):
                try:
                    entry.value = make()
                except BaseException:
                    entry.forget()
                    raise
        return entry.value

    def shrink(self, size: int) -> None:
        excess = self.size - size
        for entry in list(self._entries.values()):
            if excess <= 0:
                return
            entry.forget()
            excess -= entry.size
