"""The interfaces. Each one decodes a request, passes it through the `Gateway` and encodes the reply."""
