"""Which tests were renamed or moved. The diff decides: the test's body must stay largely the same.

Definitions are found by their keyword and end where the indentation does, which holds for formatted code in any
language. A test whose definition cannot be found is never paired.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import PurePosixPath
from typing import NamedTuple, Self

from patchkiln.gate.diff import CONTINUATIONS, BatchDiff, find_definition, indentation
from patchkiln.gate.pairing import Pairing

KEPT = 0.75  # the share of the old body's words, and of its assertions' words, that the new body must have
LONGEST_GROWTH = 2.5  # how many times as long the new body may be

_LEVEL = re.compile(r"::| > ")
_FILE_NAME = re.compile(r"\S+\.(py|[cm]?[jt]sx?|bats|rb)")
_WORD = re.compile(r"\w+|[<>=!]=|[<>]")
_USED_NAME = re.compile(r"(?<=\.)[A-Za-z_]\w*|\b[A-Za-z_]\w*(?=\()")  # what is called, and attributes
_ASSERTION = re.compile(r"assert|expect|raises|should|require", re.IGNORECASE)
_SYNTAX = re.compile(r"self$|assert")  # these change when a test goes from unittest's style to pytest's
_PLACEHOLDER = re.compile(r"%[a-z#]|\$\{[^}]*\}|\$\w+")  # in the title of a test with several cases
_COMMENT = re.compile(r'\s*(#(?!\[)|//|""".*"""\s*$)')
_RENAMED = "\0"  # stands for any name that the batch stopped or started defining
_LONGEST_LINE = 1000
_DEEPEST = 16


@dataclass(eq=False)
class _Definition:
    path: str
    keyword: str
    name: str
    outer: "_Definition | None"
    lines: list[str]  # the whole file's
    start: int
    end: int
    rest_of_line: str = ""
    decorators: str = ""  # they may hold the test's cases

    @property
    def body(self) -> str:
        lines = [self.rest_of_line, *self.lines[self.start : self.end]]
        return "\n".join(line for line in lines if not _COMMENT.match(line))


class _TestBody(NamedTuple):
    id: str
    name: str  # of the innermost level of the id that the diff defines
    inherited: tuple[str, ...]  # the levels below that one, which are defined elsewhere
    words: Counter[str]
    asserted: frozenset[str]  # the words of its assertions
    uses: frozenset[str]  # the functions that it calls, and the attributes that it reads

    @classmethod
    def of(cls, test: str, inherited: tuple[str, ...], definition: _Definition, renamed: set[str]) -> Self:
        def words(text: str) -> Iterator[str]:
            return (_RENAMED if word in renamed else word for word in _WORD.findall(text) if not _SYNTAX.match(word))

        body = definition.body
        assertions = "\n".join(line for line in body.split("\n") if _ASSERTION.search(line))
        asserted = {word for word in words(assertions) if not _ASSERTION.search(word)}
        uses = {used for used in _USED_NAME.findall(body) if not used.startswith("assert")} - renamed
        all_words = Counter(words(f"{definition.decorators} {body}"))
        return cls(test, definition.name, inherited, all_words, frozenset(asserted), frozenset(uses))


class _Side:
    """The definitions in the changed files, as the parent or the candidate has them."""

    def __init__(self, files: dict[str, list[str]]) -> None:
        self.by_name: defaultdict[str, list[_Definition]] = defaultdict(list)
        self.names: set[str] = set()  # of definitions, modules and packages
        for path, lines in files.items():
            if lines:
                self.names.update(PurePosixPath(path).with_suffix("").parts)
                for definition in _definitions(path, lines):
                    self.by_name[definition.name].append(definition)
        self.names.update(self.by_name)
        self._templates = {name: _PLACEHOLDER.split(name) for name in self.by_name if _PLACEHOLDER.search(name)}

    def test(self, test: str, renamed: set[str]) -> _TestBody | None:
        levels = _LEVEL.split(test, maxsplit=_DEEPEST)
        file = next((level for level in levels if _FILE_NAME.fullmatch(level)), "")
        for depth in reversed(range(len(levels))):
            filled_in = (name for name, parts in self._templates.items() if _has_in_order(levels[depth], parts))
            for name in chain(_spellings(levels[depth]), filled_in):
                if found := [one for one in self.by_name.get(name, ()) if _may_define(one, test, file)]:
                    best = max(found, key=lambda one: _fit(one, test))
                    return _TestBody.of(test, tuple(levels[depth + 1 :]), best, renamed)
        return None


def find_renames(gone: list[str], added: list[str], diff: BatchDiff) -> dict[str, str]:
    """The new id of each test in `gone` that is now one of `added`. The ids are without parameters."""
    before = _Side({path: diff.file(path).old for path in diff.paths})
    after = _Side({path: diff.file(path).new for path in diff.paths})
    # A test may follow the renaming of the code that it tests.
    new_names = after.names - before.names
    old_names = (before.names - after.names) | _aliases(before, after, new_names)
    old = {test: before.test(test, old_names) for test in gone}
    new = {test: after.test(test, new_names) for test in added}
    pairing = Pairing(filter(None, old.values()), filter(None, new.values()))
    pairing.by(lambda test: (test.inherited, test.name, frozenset(test.words.items())))
    pairing.by(lambda test: (test.inherited, frozenset(test.words.items())))
    pairing.by(lambda test: (test.inherited, test.name), _likeness)
    pairing.by(lambda test: test.inherited, _likeness)

    # When a Go module or a crate is renamed, every id changes, though no test's file does.
    def package_renamed(one: str, other: str) -> float:
        was, now = (set(_WORD.findall(test.partition("::")[0])) for test in (one, other))
        return not _FILE_NAME.fullmatch(one.partition("::")[0]) and all(
            diff.word_changes[word] * (1 if word in now else -1) > 0 for word in was ^ now
        )

    untouched = Pairing((test for test in gone if not old[test]), (test for test in added if not new[test]))
    untouched.by(lambda test: test.partition("::")[2] or None, package_renamed)
    return {one.id: other.id for one, other in pairing.pairs} | dict(untouched.pairs)


def _aliases(before: _Side, after: _Side, new_names: set[str]) -> set[str]:
    """The functions whose body has moved to a new name, and that now only pass calls on to it."""
    moved = {one.body.strip(): name for name in new_names for one in after.by_name.get(name, ())}
    return {
        name
        for name, definitions in before.by_name.items()
        if (new_name := moved.get(definitions[0].body.strip()))
        and any(new_name in _WORD.findall(one.body) for one in after.by_name.get(name, ()))
    }


def _likeness(old: _TestBody, new: _TestBody) -> float:
    # Two tests can share all their set-up, and differ only in the one call that they are about.
    if not old.uses <= new.words.keys():
        return 0
    if len(old.asserted & new.asserted) < KEPT * len(old.asserted):
        return 0
    kept, before, after = (old.words & new.words).total(), old.words.total(), new.words.total()
    return kept / (before + after) if kept and kept >= KEPT * before and after <= LONGEST_GROWTH * before else 0


def _definitions(path: str, lines: list[str]) -> Iterator[_Definition]:
    """The file itself, and then what it defines. Each one's end is set once a later line is indented no further."""
    yield _Definition(path, "file", PurePosixPath(path).name, None, lines, 0, len(lines))
    open_blocks: list[tuple[int, _Definition]] = []
    decorated_from = quote = None
    for index, line in enumerate(lines):
        is_text = quote is not None
        if is_text or not _COMMENT.match(line):
            quote = _open_quote(line, quote, path)
        if is_text or not line.strip() or line.lstrip().startswith(CONTINUATIONS) or _COMMENT.match(line):
            continue
        while open_blocks and open_blocks[-1][0] >= indentation(line):
            open_blocks.pop()[1].end = index
        if found := find_definition(line):
            name, outer = found["name"] or found["title"] or found["macro"], open_blocks[-1][1] if open_blocks else None
            definition = _Definition(path, found["keyword"], name, outer, lines, index + 1, len(lines))
            definition.rest_of_line = line[found.end() :]
            definition.decorators = "\n".join(lines[decorated_from:index]) if decorated_from is not None else ""
            decorated_from = None
            open_blocks.append((indentation(line), definition))
            yield definition
        elif decorated_from is None and line.lstrip().startswith("@"):
            decorated_from = index


def _open_quote(line: str, quote: str | None, path: str) -> str | None:
    """The quote of the string that is still open after this line. Such a string may be indented in any way."""
    for mark in re.findall(r"\"{3}|'{3}" if path.endswith((".py", ".java")) else r"(?<!\\)`", line):
        quote = mark if quote is None else None if mark == quote else quote
    return quote


def _spellings(level: str) -> Iterator[str]:
    """What the source may call a level of an id, longest first. Runners put suites, packages and folders before it."""
    for text in dict.fromkeys([level[-_LONGEST_LINE:], level.partition("(")[0][-_LONGEST_LINE:]]):
        yield text
        yield from (text[found.end() :] for found in re.finditer(r"[ ./$]", text))


def _has_in_order(text: str, parts: list[str]) -> bool:
    for part in filter(None, parts):
        if part not in text:
            return False
        text = text.partition(part)[2]
    return True


def _may_define(definition: _Definition, test: str, file: str) -> bool:
    if file and not f"/{definition.path}".endswith(f"/{file}"):
        return False
    # An inherited method is a different test in each subclass.
    outer = definition.outer
    return not (outer and outer.keyword == "class" and outer.name not in _WORD.findall(test))


def _fit(definition: _Definition, test: str) -> tuple[bool, int]:
    """How well the definition's suite and path match the id."""
    in_suite = definition.outer is None or definition.outer.name in test
    return in_suite, len(set(_WORD.findall(definition.path)) & set(_WORD.findall(test)))
