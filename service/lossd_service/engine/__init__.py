"""Turns calls into results: plans them, joins small ones, cuts large ones, and runs their blocks."""

from .engine import Engine
from .running.job import Job, Observer

__all__ = ["Engine", "Job", "Observer"]
