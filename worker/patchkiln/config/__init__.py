"""The operator's file, a repository's policy, and how the two merge."""
