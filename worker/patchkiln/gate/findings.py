"""Which of a linter's findings are old: those where the same message stands on the same code."""

import re
from collections.abc import Hashable
from functools import cache, partial
from typing import NamedTuple

from patchkiln.gate.diff import CONTINUATIONS, BatchDiff, find_definition, indentation
from patchkiln.gate.pairing import Pairing
from patchkiln.results import Failure
from patchkiln.tree import ChangedLines

# As in "already defined on line 12", which changes whenever code above it does.
_LINE_NUMBER = re.compile(r"(?<=\bline )\d+|(?<=\w:)\d+(:\d+)?\b")
_WORD = re.compile(r"\w+")


class _Context(NamedTuple):
    """A line and its surroundings, without their white space."""

    code: str
    definition: str  # the first line of the function or class that it is in; "" outside any
    around: tuple[str | None, ...]  # itself, with the two lines above it and the two below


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
    # Moved code takes its function along, or at least two neighbours. The same line elsewhere is other code.
    pairing.by(lambda f: f.context and (f.says, f.context.code, f.context.definition))
    for start in range(3):
        pairing.by(partial(_three_lines, start))
    pairing.by(lambda f: f.hunk and (f.says, f.failure.file, f.hunk), _edited_in_place)
    # A finding about a whole file has no line, or the first.
    pairing.by(lambda f: (f.says, f.failure.file) if f.failure.line == 1 else None)
    pairing.by(lambda f: f.says if f.file_moves and not f.failure.line else None)

    failures = Pairing((one.failure for one in pairing.old), (one.failure for one in pairing.new))
    failures.pairs = [(old.failure, new.failure) for old, new in pairing.pairs]
    return failures


def _three_lines(start: int, finding: _Finding) -> Hashable:
    lines = finding.context.around[start : start + 3] if finding.context else (None,)
    return None if None in lines else (finding.says, lines)


def _edited_in_place(old: _Finding, new: _Finding) -> float:
    """The share of words that two lines have in common, if it is at least half."""
    before, after = (set(_WORD.findall(one.context.code if one.context else "")) for one in (old, new))
    share = len(before & after) / max(min(len(before), len(after)), 1)
    return share if share >= 0.5 else 0


def _contexts(lines: list[str]) -> dict[int, _Context]:
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    codes = [None, None, *(" ".join(line.split()) for _, line in filled), None, None]
    contexts = {}
    open_definitions = [(-1, "")]
    for index, (number, line) in enumerate(filled):
        code = " ".join(line.split())
        while open_definitions[-1][0] >= indentation(line) and not code.startswith(CONTINUATIONS):
            open_definitions.pop()
        contexts[number] = _Context(code, open_definitions[-1][1], tuple(codes[index : index + 5]))
        if find_definition(line):
            open_definitions.append((indentation(line), code))
    return contexts
