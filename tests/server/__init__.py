"""A package, so that its tests can share one Redis, worker and server."""
