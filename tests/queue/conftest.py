from tests.queue.slots import slots
from tests.rig import rig

__all__ = ["rig", "slots"]
