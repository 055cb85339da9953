"""Runs, for both clients."""

from lossd.client.runs.run import AsyncRun, Losses, Run, delete_run, list_runs, open_run

__all__ = ["AsyncRun", "Losses", "Run", "delete_run", "list_runs", "open_run"]
