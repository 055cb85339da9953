"""What Inductor is told, so that it makes quick code from plain definitions."""

from typing import Any

DECOMPOSITIONS: dict[str, dict[Any, Any]] = {"cpu": {}, "cuda": {}}
SETTINGS: dict[str, dict[str, Any]] = {"cpu": {"cpp.threads": 1}, "cuda": {}}
