"""Run commands on a copy of a tree, in a sandbox that is used once.

Start with api.py, which is the whole interface. docker/ and bubblewrap/ each implement its `Backend`. They share the
layer cache in cache.py, and supervised/, which turns any started container into a `Sandbox`.

A new backend needs a `supervised.container.Container`, a `cache.VolumeDriver`, and a `Backend` that joins them.
"""
