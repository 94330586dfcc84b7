"""Turn whatever a caller holds into a list of calls."""

from patchkiln.intake.batch import read_batch
from patchkiln.intake.limits import MAX_OPERATIONS, MAX_REQUEST_BYTES

__all__ = ["MAX_OPERATIONS", "MAX_REQUEST_BYTES", "read_batch"]
