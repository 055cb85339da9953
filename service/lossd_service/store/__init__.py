"""Tensors that are sent once and used often, shared by every worker on the same data directory."""

from lossd_service.store.store import Store

__all__ = ["Store"]
