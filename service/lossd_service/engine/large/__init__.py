"""Large calls, run a block at a time on threads."""
