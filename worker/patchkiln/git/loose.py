"""To be deleted once its importers use patchkiln.git.formats."""

from patchkiln.git.formats import new_object

__all__ = ["new_object"]
