"""The copy of a repository that a sandbox sees: what `git checkout` would make, written as tars."""

from patchkiln.workspace.checkout.conversion import checked_in, checked_out
from patchkiln.workspace.checkout.external import open_submodule
from patchkiln.workspace.checkout.history import all_tags, record_sent, tag_objects, tags_on
from patchkiln.workspace.checkout.tars import GIT_SHIM_DIR, Delta, delta, write_snapshot

__all__ = [
    "GIT_SHIM_DIR",
    "Delta",
    "all_tags",
    "checked_in",
    "checked_out",
    "delta",
    "open_submodule",
    "record_sent",
    "tag_objects",
    "tags_on",
    "write_snapshot",
]
