"""Running jobs: small ones joined on the event loop, large ones cut into blocks on threads."""
