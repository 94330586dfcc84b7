"""To be deleted once its importers use patchkiln.git.refs."""

from patchkiln.git.refs import Moved, Refused

__all__ = ["Moved", "Refused"]
