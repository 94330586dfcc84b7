"""The copy that a sandbox sees: what a checkout would be, as tars whose members start with `repo/`."""

from patchkiln.workspace.checkout.conversion import checked_in, checked_out
from patchkiln.workspace.checkout.difference import Delta, delta
from patchkiln.workspace.checkout.dotgit import GIT_SHIM_DIR
from patchkiln.workspace.checkout.snapshot import write_snapshot

__all__ = ["GIT_SHIM_DIR", "Delta", "checked_in", "checked_out", "delta", "write_snapshot"]
