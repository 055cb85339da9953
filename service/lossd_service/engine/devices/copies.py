"""What has been worked out from stored tensors, kept under a budget for as long as they are stored."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


class Copies:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._entries: OrderedDict[tuple[int, Hashable], tuple[Any, int, weakref.finalize]] = OrderedDict()
        self._making = threading.RLock()

    @property
    def size(self) -> int:
        return sum(size for _, size, _ in list(self._entries.values()))

    def peek(self, stored: np.ndarray, key: Hashable) -> Any:
        entry = self._entries.get((id(stored), key))
        return entry and entry[0]

    def get(self, stored: np.ndarray, key: Hashable, size: int, make: Callable[[], T]) -> T:
        """The value under `key`, made if need be. The least recently used ones give way."""
        if size > self.budget:
            return make()
        place = (id(stored), key)
        with self._making:
            if place not in self._entries:
                while self.size + size > self.budget and self.evict():
                    pass
                self._entries[place] = make(), size, weakref.finalize(stored, self._entries.pop, place, None)
            self._entries.move_to_end(place)
            return self._entries[place][0]

    def evict(self) -> bool:
        """Drops the least recently used value, if there is one."""
        with self._making:
            for _, _, forget in list(self._entries.values())[:1]:
                forget()
                return True
        return False
