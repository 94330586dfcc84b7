"""`patchkiln serve`: the HTTP API, the review page and metrics. A thin layer over the queue, with no job logic."""
