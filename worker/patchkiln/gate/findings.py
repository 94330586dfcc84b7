"""Which of a linter's findings are old: those where the same message stands on the same code."""

import re
from collections.abc import Hashable
from functools import cache
from typing import NamedTuple

from patchkiln.gate.diff import BatchDiff, indentation
from patchkiln.gate.pairing import Pairing
from patchkiln.results import Failure
from patchkiln.tree import ChangedLines

# As in "already defined on line 12", which changes whenever code above it does.
_LINE_NUMBER = re.compile(r"(?<=\bline )\d+|(?<=\w:)\d+(:\d+)?\b")
_WORD = re.compile(r"\w+")


class _Context(NamedTuple):
    """A line and its neighbours, without their white space."""

    code: str
    enclosing: str  # the nearest line above that is indented less; "" at the top level
    above: str | None
    below: str | None


class _Finding(NamedTuple):
    failure: Failure
    says: Hashable  # the rule and the message
    place: Hashable = None  # where it is in the candidate, if the diff left its line alone
    hunk: ChangedLines | None = None  # otherwise, the hunk that holds its line
    context: _Context | None = None
    file_moves: bool = False  # only one side has its file


def pair_findings(before: list[Failure], after: list[Failure], diff: BatchDiff) -> Pairing[Failure]:
    @cache
    def contexts(path: str, on_parent: bool) -> dict[int, _Context]:
        return _contexts(diff.file(path).old if on_parent else diff.file(path).new)

    def locate(failure: Failure, on_parent: bool) -> _Finding:
        path, line = failure.file, failure.line
        finding = _Finding(failure, (failure.id, _LINE_NUMBER.sub("", failure.message)))
        if path is None or path not in diff.paths:
            # The code of a generated file is not in the diff, so its line numbers cannot be followed.
            is_tracked = path is not None and diff.candidate.entry(path) is not None
            return finding._replace(place=(path, line if is_tracked else None))
        file = diff.file(path)
        finding = finding._replace(file_moves=not (file.old and file.new))
        if not line:
            return finding._replace(place=(path, None))
        where = file.follow(line) if on_parent else file.added_by(line) or line
        if isinstance(where, int):
            return finding._replace(place=(path, where))
        return finding._replace(hunk=where, context=contexts(path, on_parent).get(line))

    pairing = Pairing((locate(one, True) for one in before), (locate(one, False) for one in after))
    pairing.by(lambda f: f.place and (f.says, f.place))
    # Moved code takes some of its surroundings along. The same short line in another function is other code.
    pairing.by(lambda f: f.context and (f.says, f.context.code, f.context.enclosing))
    pairing.by(lambda f: f.context and f.context.above and (f.says, f.context.code, f.context.above))
    pairing.by(lambda f: f.context and f.context.below and (f.says, f.context.code, f.context.below))
    pairing.by(lambda f: f.hunk and (f.says, f.failure.file, f.hunk), _edited_in_place)
    # A finding about a whole file has no line, or the first.
    pairing.by(lambda f: (f.says, f.failure.file) if f.failure.line == 1 else None)
    pairing.by(lambda f: f.says if f.file_moves and not f.failure.line else None)

    failures = Pairing((one.failure for one in pairing.old), (one.failure for one in pairing.new))
    failures.pairs = [(old.failure, new.failure) for old, new in pairing.pairs]
    return failures


def _edited_in_place(old: _Finding, new: _Finding) -> float:
    """The share of words that two lines have in common, if it is at least half."""
    before, after = (set(_WORD.findall(one.context.code if one.context else "")) for one in (old, new))
    share = len(before & after) / max(min(len(before), len(after)), 1)
    return share if share >= 0.5 else 0


def _contexts(lines: list[str]) -> dict[int, _Context]:
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    codes = [None, *(" ".join(line.split()) for _, line in filled), None]
    contexts = {}
    open_blocks = [(-1, "")]
    for index, (number, line) in enumerate(filled):
        above, code, below = codes[index : index + 3]
        assert code
        while open_blocks[-1][0] >= indentation(line):
            open_blocks.pop()
        contexts[number] = _Context(code, open_blocks[-1][1], above, below)
        open_blocks.append((indentation(line), code))
    return contexts
