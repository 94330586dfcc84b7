"""A fresh sandbox that holds a commit: environments, snapshots, and the copy that a sandbox sees."""
