"""Where each of many blocks of lines first and last occurs, in one pass over a file (Aho-Corasick, on lines)."""

import sys
from collections.abc import Iterable

NOWHERE = (sys.maxsize, -1)


def first_and_last(blocks: Iterable[bytes], text: bytes) -> dict[bytes, tuple[int, int]]:
    """The line indexes at which each block first and last begins in `text`, or NOWHERE."""
    children: list[dict[bytes, int]] = [{}]
    states = {}
    for block in blocks:
        state = 0
        for line in block.split(b"\n")[:-1]:
            state = children[state].setdefault(line, len(children))
            if state == len(children):
                children.append({})
        states[block] = state

    fallback = [0] * len(children)
    by_depth = list(children[0].values())
    for state in by_depth:
        for line, child in children[state].items():
            shorter = fallback[state]
            while shorter and line not in children[shorter]:
                shorter = fallback[shorter]
            fallback[child] = children[shorter].get(line, 0)
            by_depth.append(child)

    first, last = [sys.maxsize] * len(children), [-1] * len(children)
    state = 0
    for end, line in enumerate(text.split(b"\n")[:-1], 1):
        while state and line not in children[state]:
            state = fallback[state]
        if state := children[state].get(line, 0):
            if last[state] < 0:
                first[state] = end
            last[state] = end

    # Where a block ends, so does each block that is a suffix of it.
    for state in reversed(by_depth):
        if shorter := fallback[state]:
            first[shorter], last[shorter] = min(first[shorter], first[state]), max(last[shorter], last[state])
    return {
        block: (first[state] - block.count(b"\n"), last[state] - block.count(b"\n")) if last[state] >= 0 else NOWHERE
        for block, state in states.items()
    }
