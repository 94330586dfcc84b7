"""A draft's tools for libraries that Patchkiln does not otherwise need. Each module has an extra of its name."""
