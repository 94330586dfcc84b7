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
from patchkiln.checks.pytest.orders import Step, file_of
from patchkiln.gate.diff import CONTINUATIONS, BatchDiff, indentation
from patchkiln.gate.rules import only_tests, touched_tests

# All times are in seconds.
FIRST_ROUND = 0.1  # for the likeliest tests, and as much again for their neighbours
SAMPLE = 0.01  # for some of a function's cases, before any function gets more
PER_CASE = 0.00005  # to collect one
PER_FILE = 0.05  # the most that a test file is thought to take to import. The first one imports the project too.
MOST_FILES, MOST_DEFINITIONS = 100, 100

_DEFINITION = re.compile(r"\s*(?:async\s+)?(def|class)\s+(\w+)")
_HARMLESS = re.compile(r"\s*(#|$)|import\s|from\s")


class Selection(NamedTuple):
    steps: list[Step]
    # The test functions whose own code has changed. The parent cannot show what they need of their neighbours.
    changed: frozenset[str]


class _Group(NamedTuple):
    """The tests that one changed definition can affect."""

    tests: list[int]  # by their places in the map
    words: set[str]


def select(suite: SuiteMap, diff: BatchDiff, red: Sequence[str], budget: float) -> Selection:
    """Steps for about `budget` seconds: the tests that failed last time, have changed, or can be affected."""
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

    plan = _Plan(suite)
    named = list(dict.fromkeys([*red, *changed]))
    groups.insert(0, _Group([places[test] for test in named if test in places], set()))
    ranked = [sorted(group.tests, key=lambda place: plan.rank(place, group.words)) for group in groups]
    in_turn = list(dict.fromkeys(place for row in zip_longest(*ranked) for place in row if place is not None))

    plan.add(in_turn, FIRST_ROUND)
    plan.add([tests[0] for tests in ranked if tests], budget)
    if plan.places:
        plan.add(_neighbours(suite, paths, plan), min(FIRST_ROUND, budget))
    first = [plan.step(place) for place in sorted(plan.places)] + [Step(test) for test in named if test not in places]
    later = [plan.step(place) for place in plan.add(in_turn, budget - plan.spent)]
    rest = [Step(suite.tests[place][0]) for place in plan.complete(in_turn, budget - plan.spent)]

    # Settings and shared fixtures can give any test a new need.
    others = set(touched_tests(diff.paths)) - {path for path in paths if not path.endswith("conftest.py")}
    steps = first + later + rest
    return Selection(steps, frozenset([step.function for step in steps] if others else changed))


class _Plan:
    """The tests that have been chosen, and the time that they will take."""

    def __init__(self, suite: SuiteMap) -> None:
        self._suite = suite
        self._files: set[str] = set()
        self.places: set[int] = set()
        self.spent = 0.0

    def step(self, place: int) -> Step:
        name, seconds, cases = self._suite.tests[place]
        return Step(name, min(max(math.ceil(seconds / SAMPLE), 1), cases))

    def rank(self, place: int, words: set[str]) -> float:
        """Tests that are named after the changed code come first, and then the quick ones."""
        return (self._cost(place) + SAMPLE) / math.pow(4, len(words & _words(self._suite.tests[place][0])))

    def add(self, places: Iterable[int], seconds: float) -> list[int]:
        """Choose a sample of each one's cases, for those that fit."""
        added, limit = [], self.spent + seconds
        for place in places:
            if place not in self.places and self.spent + (cost := self._cost(place)) <= limit:
                self.spent += cost
                self.places.add(place)
                self._files.add(file_of(self._suite.tests[place][0]))
                added.append(place)
        return added

    def complete(self, places: Iterable[int], seconds: float) -> Iterator[int]:
        """Those of the sampled tests whose other cases fit."""
        for place in places:
            if place in self.places and self.step(place).stride > 1 and self._suite.tests[place][1] <= seconds:
                seconds -= self._suite.tests[place][1]
                yield place

    def _cost(self, place: int) -> float:
        name, seconds, cases = self._suite.tests[place]
        file = file_of(name)
        importing = 0 if file in self._files else min(self._suite.collecting.get(file, 0), PER_FILE)
        return seconds / self.step(place).stride + cases * PER_CASE + importing


def _neighbours(suite: SuiteMap, paths: list[str], plan: _Plan) -> list[int]:
    """Earlier tests that the chosen ones may lean on: first those in the same files, or that enter a changed file."""
    files = {file_of(suite.tests[place][0]) for place in plan.places}
    near = _bits(tests for path in paths for tests in suite.functions.get(path, {}).values())
    earlier = range(max(plan.places) - 1, -1, -1)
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
