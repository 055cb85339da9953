"""A cache whose keys are callers' text."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

T = TypeVar("T")

_LONGEST_KEY = 1024


def cached_if_short(function: Callable[..., T]) -> Callable[..., T]:
    """As `lru_cache`, for a function of strings and bytes. Long ones are never kept."""
    cached = lru_cache(maxsize=256)(function)

    def find(*texts: Any) -> T:
        return cached(*texts) if sum(map(len, texts)) <= _LONGEST_KEY else function(*texts)

    return find
