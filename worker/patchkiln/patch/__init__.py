"""The patch engine. It is pure: calls and a tree in, new file contents or errors out."""
