"""Live events on their way to Redis."""

from patchkiln.results import Event

HEARTBEAT = 0.2  # seconds; each heartbeat also sends the live events, and notices a cancel


class EventBuffer:
    """Live events that wait for the next call to Redis. Any thread may add one."""

    def __init__(self) -> None:
        self._events: list[Event] = []

    def add(self, event: Event) -> None:
        self._events.append(event)

    def take(self) -> list[Event]:
        """Joins a check's neighbouring pieces of output, so that a chatty check costs one event per heartbeat."""
        count = len(self._events)  # other threads may be adding more
        joined: list[Event] = []
        for event in self._events[:count]:
            last = joined[-1] if joined else None
            if last and last.type == event.type == "log" and last.data["check"] == event.data["check"]:
                last.data["text"] += event.data["text"]
            else:
                joined.append(event)
        del self._events[:count]
        return joined
