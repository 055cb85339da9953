"""Small calls, run many at a time on the event loop."""
