"""To be deleted once its importers use patchkiln.git.formats."""

from patchkiln.git.formats import is_folder

__all__ = ["is_folder"]
