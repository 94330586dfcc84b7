"""To be deleted once its importers use patchkiln.workspace.checkout."""

from patchkiln.workspace.checkout import all_tags as current
from patchkiln.workspace.checkout import record_sent_tags as note_held
from patchkiln.workspace.checkout import tag_objects, tags_on

__all__ = ["current", "note_held", "tag_objects", "tags_on"]
