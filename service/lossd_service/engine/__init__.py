"""Turns calls into results: plans them, batches small ones, cuts large ones, and runs their blocks."""

from .engine import Engine
from .job import Job, Observer

__all__ = ["Engine", "Job", "Observer"]
