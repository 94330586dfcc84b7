"""Choosing the tests that are likeliest to show a batch's faults soonest."""

import math
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import islice, zip_longest
from operator import or_
from typing import NamedTuple

from patchkiln.checks.pytest.maps import SuiteMap
from patchkiln.checks.pytest.orders import Sample, file_of
from patchkiln.gate.diff import CONTINUATIONS, BatchDiff, indentation
from patchkiln.gate.rules import only_tests, touched_tests

# All times are in seconds.
FIRST_ROUND = 0.4  # for the likeliest tests
NEIGHBOURS = 0.1
SECOND_ROUND = 1.0  # the least that is worth another sandbox
SAMPLE = 0.01  # for some of a function's cases, before any function gets more
PER_CASE = 0.00005  # to collect one
PER_FILE = 0.05  # the most that a test file is thought to take to import. The first one imports the project too.
MOST_FILES, MOST_DEFINITIONS = 100, 100

_DEFINITION = re.compile(r"\s*(?:async\s+)?(def|class)\s+(\w+)")
_HARMLESS = re.compile(r"\s*(#|$)|import\s|from\s")


class Selection(NamedTuple):
    # Each runs in a sandbox of its own and in the usual order, so that no test meets what a later one has left.
    rounds: list[Sample]
    # The test functions whose own code has changed. The parent cannot show what they need of their neighbours.
    changed: frozenset[str]


class _Group(NamedTuple):
    """The tests that one changed definition can affect."""

    tests: list[int]  # by their places in the map
    words: set[str]


def select(suite: SuiteMap, diff: BatchDiff, red: Sequence[str], budget: float) -> Selection:
    """Tests for about `budget` seconds: the tests that failed last time, have changed, or can be affected."""
    places = {name: place for place, (name, _, _) in enumerate(suite.tests)}
    test_files = set(only_tests(diff.paths))
    paths = list(islice((path for path in diff.paths if path.endswith(".py")), MOST_FILES))
    changed: list[str] = []
    groups: list[_Group] = []
    for path in paths:
        file = posixpath.relpath(path, suite.root)
        is_test = path in test_files or file in suite.collecting
        for name in islice(_changed_definitions(diff, path), MOST_DEFINITIONS):
            test = "::".join([file, *name.split(".")])
            if is_test and (test in places or name.rpartition(".")[2].startswith("test")):
                changed.append(test)
            elif group := _group(suite, diff, path, name):
                groups.append(group)
                changed += [suite.tests[place][0] for place in group.tests if is_test]

    named = list(dict.fromkeys([*red, *changed]))
    groups.insert(0, _Group([places[test] for test in named if test in places], set()))
    plan = _Plan(suite)
    ranked = [sorted(group.tests, key=lambda place: plan.rank(place, group.words)) for group in groups]
    in_turn = list(dict.fromkeys(place for row in zip_longest(*ranked) for place in row if place is not None))

    rounds: list[Sample] = []
    has_two = budget >= FIRST_ROUND + SECOND_ROUND
    for seconds in (FIRST_ROUND, budget - FIRST_ROUND) if has_two else (budget,):
        plan = _Plan(suite)
        plan.add(in_turn, seconds)
        if rounds or not has_two:  # a slow test may be the only one to enter a definition
            plan.add([tests[0] for tests in ranked if tests], budget)
        plan.complete(in_turn, seconds - plan.spent)
        in_turn = [place for place in in_turn if plan.strides.get(place) != 1]
        if plan.strides:
            plan.add(_neighbours(suite, paths, plan), NEIGHBOURS)
        new = {} if rounds else {test: 1 for test in named if test not in places}
        rounds.append({suite.tests[place][0]: stride for place, stride in plan.strides.items()} | new)
        ranked = [[place for place in tests if place not in plan.strides] for tests in ranked]

    # Settings and shared fixtures can give any test a new need.
    others = set(touched_tests(diff.paths)) - {path for path in paths if not path.endswith("conftest.py")}
    unsure = frozenset(test for sample in rounds for test in sample) if others else frozenset(changed)
    return Selection(list(filter(None, rounds)), unsure)


class _Plan:
    """The tests that have been chosen for one round, and the time that they will take."""

    def __init__(self, suite: SuiteMap) -> None:
        self._suite = suite
        self._files: set[str] = set()
        self.strides: dict[int, int] = {}  # by place
        self.spent = 0.0

    def rank(self, place: int, words: set[str]) -> float:
        """Tests that are named after the changed code come first, and then the quick ones."""
        return (self._cost(place) + SAMPLE) / math.pow(4, len(words & _words(self._suite.tests[place][0])))

    def add(self, places: Iterable[int], seconds: float) -> None:
        """Choose some of each one's cases, for those that fit."""
        limit = self.spent + seconds
        for place in places:
            if place not in self.strides and self.spent + (cost := self._cost(place)) <= limit:
                self.spent += cost
                self.strides[place] = self._stride(place)
                self._files.add(file_of(self._suite.tests[place][0]))

    def complete(self, places: Iterable[int], seconds: float) -> None:
        """Choose their other cases too, for those that fit."""
        for place in places:
            if self.strides.get(place, 1) > 1 and self._suite.tests[place][1] <= seconds:
                seconds -= self._suite.tests[place][1]
                self.strides[place] = 1

    def _stride(self, place: int) -> int:
        _, seconds, cases = self._suite.tests[place]
        return min(max(math.ceil(seconds / SAMPLE), 1), cases)

    def _cost(self, place: int) -> float:
        name, seconds, cases = self._suite.tests[place]
        file = file_of(name)
        importing = 0 if file in self._files else min(self._suite.collecting.get(file, 0), PER_FILE)
        return seconds / self._stride(place) + cases * PER_CASE + importing


def _neighbours(suite: SuiteMap, paths: list[str], plan: _Plan) -> list[int]:
    """Earlier tests that the chosen ones may lean on: first those in the same files, or that enter a changed file."""
    files = {file_of(suite.tests[place][0]) for place in plan.strides}
    near = _bits(tests for path in paths for tests in suite.functions.get(path, {}).values())
    earlier = range(max(plan.strides) - 1, -1, -1)
    return sorted(earlier, key=lambda place: (file_of(suite.tests[place][0]) not in files, not near >> place & 1))


def _group(suite: SuiteMap, diff: BatchDiff, path: str, name: str) -> _Group | None:
    known = suite.functions.get(path, {})
    short_name = name.rpartition(".")[2]  # Pythons before 3.11 know no other
    bits = _bits(tests for other, tests in known.items() if other == short_name or f"{other}.".startswith(f"{name}."))
    is_new = name and not re.search(rf"\b(def|class) {short_name}\b", "\n".join(diff.file(path).old))
    if is_new and not bits and ("." not in name or only_tests([path])):
        return None  # only changed code can call it, whereas a new method may override another
    words = _words(f"{posixpath.basename(path).removesuffix('.py')} {name}")
    # Code that runs on import is entered by no test.
    if bits := bits or _bits(known.values()):
        return _Group([place for place in range(len(suite.tests)) if bits >> place & 1], words)
    return _Group([place for place, (test, _, _) in enumerate(suite.tests) if words & _words(test)], words)


def _changed_definitions(diff: BatchDiff, path: str) -> Iterator[str]:
    """The qualified names of the functions and classes with a changed line. "" stands for the module's own code."""
    file, seen = diff.file(path), set()
    for hunk in file.hunks:
        for lines, numbers in ((file.new, hunk.new), (file.old if file.new else [], hunk.old)):
            for number in numbers[:: len(numbers) // 200 + 1] if lines else ():
                if not _HARMLESS.match(lines[number - 1]) and (name := _enclosing(lines, number - 1)) not in seen:
                    seen.add(name)
                    yield name
    if not seen and not only_tests([path]):  # only imports or white space have changed
        yield ""


def _enclosing(lines: list[str], index: int) -> str:
    """The outermost function that holds the line, with its classes. It goes by indentation, so any Python will do."""
    names: list[str] = []
    depth = 1 << 30
    for above in range(index, -1, -1):
        line = lines[above]
        text = line.lstrip()
        if not text or text.startswith(("#", *CONTINUATIONS)) or indentation(line) >= depth:
            continue
        depth = indentation(line)
        if text.startswith("@"):
            line = next((below for below in lines[above : above + 2000] if _DEFINITION.match(below)), "")
        if found := _DEFINITION.match(line):
            names = [found[2], *(names if found[1] == "class" else ())]
        if depth == 0:
            break
    return ".".join(names)


def _bits(numbers: Iterable[str]) -> int:
    return reduce(or_, (int(number, 16) for number in numbers), 0)


def _words(name: str) -> set[str]:
    words = re.findall(r"[A-Z]?[a-z]{3,}|[A-Z]{3,}(?![a-z])", name)
    return {word.lower().removesuffix("s") for word in words} - {"test", "init", "get"}
