"""What Patchkiln can do for a check because it runs pytest. `plugin/` and `launch.sh` run inside the sandbox."""
