"""The memory that pending requests may hold, over all workers."""

import time
from collections import Counter

from lossd.errors import ResourceExhausted, Unavailable
from lossd_service.api.limits import in_units, too_large

_SMALL = 1 << 20


class Budget:
    def __init__(self, limit: int, shares: list[int] | memoryview | None = None, worker: int = 0) -> None:
        """`shares` is memory that all workers see, with what each holds. Each writes only its own."""
        self.limit = limit
        self.held = 0
        self.last_large = 0.0  # when a request last took more than a little
        self.last_overload = 0.0
        self.shares = [0] if shares is None else shares
        self._worker = worker
        self._scratch = Counter({0: 1})  # how many requests claim each size
        self._limit_for_large = limit - limit // 16  # the rest is kept for small requests

    @property
    def room(self) -> int:
        return self.limit - sum(self.shares)

    def resize(self, old: int, new: int) -> int:
        """Changes what one request holds and returns that, or refuses. Shrinking always succeeds."""
        # Writing before reading needs no lock: two workers that race may both refuse, but not both take.
        held = self.shares[self._worker] = self.held + new - old
        if new > old and (total := sum(self.shares)) > self._limit_for_large:
            may_use_the_rest = new <= _SMALL or total - new <= _SMALL
            if total > self.limit or not may_use_the_rest:
                self.shares[self._worker] = self.held
                if new > self.limit:
                    raise self.too_large(new)
                self.last_overload = time.monotonic()
                raise self.overloaded()
        if new > _SMALL:
            self.last_large = time.monotonic()
        self.held = held
        return new

    def claim_scratch(self, size: int, held: int) -> None:
        """For a request that holds `held`. Calls take turns at scratch, so only the largest claim counts."""
        if size > (largest := max(self._scratch)):
            self.resize(held + largest, held + size)
        self._scratch[size] += 1

    def release_scratch(self, size: int) -> None:
        largest = max(self._scratch)
        self._scratch -= Counter([size])
        self.resize(largest, max(self._scratch))

    def too_large(self, size: int) -> ResourceExhausted:
        what = f"the memory that this needs, {in_units(size)},"
        return too_large(what, self.limit, "--max-pending-size", "send fewer rows or calls at a time")

    def overloaded(self) -> Unavailable:
        return Unavailable(
            f"overloaded: pending calls fill the {in_units(self.limit)} of --max-pending-size; retry shortly"
        )
