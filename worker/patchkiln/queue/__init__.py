"""All access to Redis. store.py lists every key and state, and each transition is one atomic call of the Lua script."""
