"""Pairing the parent's items with the candidate's, one to one."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")
_TRIES = 200  # partners that one item is compared with, which keeps the time linear


class Pairing(Generic[T]):
    """Each call of `by` moves items from `old` and `new` to `pairs`, so the surest key goes first."""

    def __init__(self, old: Iterable[T], new: Iterable[T]) -> None:
        self.old, self.new = list(old), list(new)
        self.pairs: list[tuple[T, T]] = []

    def by(self, key: Callable[[T], Hashable], likeness: Callable[[T, T], float] | None = None) -> None:
        """Pair items whose keys are equal and not None. With `likeness`, take the best partner that is above 0."""
        if not (self.old and self.new):
            return
        waiting: defaultdict[Hashable, deque[int]] = defaultdict(deque)
        for index, item in enumerate(self.old):
            waiting[key(item)].append(index)
        waiting.pop(None, None)
        taken, unpaired = set(), []
        for item in self.new:
            partners = waiting[key(item)]
            if likeness:
                scores = [likeness(self.old[partners[at]], item) for at in range(min(len(partners), _TRIES))]
                best = scores.index(max(scores)) if any(scores) else None
            else:
                best = 0 if partners else None
            if best is None:
                unpaired.append(item)
            else:
                taken.add(partners[best])
                self.pairs.append((self.old[partners[best]], item))
                del partners[best]
        self.old = [item for index, item in enumerate(self.old) if index not in taken]
        self.new = unpaired
