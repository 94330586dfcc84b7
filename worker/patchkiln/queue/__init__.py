"""Jobs in Redis: their states, the queue and the merge queue. Every transition is one atomic script call."""
