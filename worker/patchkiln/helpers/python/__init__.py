"""`patchkiln-python`, which runs in a sandbox. `init` reads a project with the same code.

It imports only the standard library, `packaging` and `yaml`, and its own modules by relative names.
"""
