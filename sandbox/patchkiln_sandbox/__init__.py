"""Run commands on a copy of a tree, in a sandbox that is used once."""
