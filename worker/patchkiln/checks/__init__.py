"""Running a policy's commands on a candidate: its checks, their services, the parent's run, and the fixers."""
