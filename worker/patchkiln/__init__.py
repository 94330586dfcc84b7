"""Apply a model's patch calls in a sandbox, run the checks, and commit all of it or none of it."""
