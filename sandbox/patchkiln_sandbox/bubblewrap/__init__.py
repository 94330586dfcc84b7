"""Sandboxes with no engine: bubblewrap, on the host's own system folders, around the same supervisor as in Docker."""
