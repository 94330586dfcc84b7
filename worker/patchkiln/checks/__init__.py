"""Running a candidate's checks in a sandbox, on a cached environment and snapshot."""
