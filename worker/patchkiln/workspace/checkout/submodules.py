"""To be deleted once its importers use patchkiln.workspace.checkout."""

from patchkiln.workspace.checkout import open_submodule

__all__ = ["open_submodule"]
