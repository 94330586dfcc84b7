"""The edits. They are drawn with a fixed seed, tried in a plain container, and kept between invocations.

A change takes back one hunk of what the authors changed since an earlier version, and leaves every check as it was.
The version number itself is left alone.
A break turns one line's condition or value around, gets past the linters, and fails a test.
"""

import ast
import difflib
import itertools
import json
import random
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import PurePosixPath

from benchmarks.inputs import CACHE
from benchmarks.suites.peers import TIMED_OUT, Installed, Kept, Texts, with_report
from benchmarks.suites.projects import Files, Project
from benchmarks.work import expect
from patchkiln.config.policy import holds_tests

COMMENTS = {".py": "#", ".rs": "//", ".go": "//", ".js": "//", ".ts": "//"}
SWAPS = {" == ": " != ", " != ": " == ", " and ": " or ", " && ": " || ", "if not ": "if ", " is None": " is not None"}
SWAPS |= {" + 1": " - 1", " > ": " <= ", "return True": "return False", "return true": "return false"}
MARK = "Edit 00000000"  # stands for a comment that is new in every job, so that nobody has seen the tree before
TRIES = 40  # for each edit that is wanted
LONG = 30  # seconds; a longer suite first tries an edit on the test files that are named after the edited one
_NOT_SOURCE = re.compile(r"(^|[/_.])(tests?|testing|docs?|examples?|bench\w*|fuzz|conftest|setup|noxfile|build)[/_.]")
_STATEMENT = re.compile(r"\s+(if|elif|return|\} else if) ")


@dataclass(frozen=True)
class Hunk:
    path: str
    start: int  # the lines that it replaces, counted from 0
    end: int
    text: str

    def renewed(self) -> "Hunk":
        return Hunk(self.path, self.start, self.end, self.text.replace(MARK, f"Edit {secrets.token_hex(4)}"))

    def is_near(self, other: "Hunk") -> bool:
        return self.path == other.path and self.start <= other.end + 3 and other.start <= self.end + 3


def applied(project: Project, hunks: list[Hunk]) -> Texts:
    """The files that these hunks change. They must not overlap."""
    files: dict[str, list[str]] = {}
    for hunk in sorted(hunks, key=lambda hunk: -hunk.start):
        lines = files.setdefault(hunk.path, project.text(hunk.path).splitlines(keepends=True))
        lines[hunk.start : hunk.end] = [hunk.text]
    return {path: "".join(lines) for path, lines in files.items()}


def find(installed: Installed, changes: int, breaks: int) -> tuple[list[Hunk], list[Hunk]]:
    with ExitStack() as stack:
        search = _Search(installed, stack)
        project = installed.project
        code = (hunk for hunk in _changes(project) if "__version__ =" not in hunk.text)
        good = search.first(changes, "change", code, search.is_harmless)
        apart = (hunk for hunk in _breaks(project) if not any(hunk.is_near(change) for change in good))
        return good, search.first(breaks, "break", apart, search.is_caught)


class _Search:
    def __init__(self, installed: Installed, stack: ExitStack) -> None:
        self.installed, self.stack, self.project = installed, stack, installed.project
        self.stored = CACHE / "edits" / f"{installed.folder.name}.json"
        self.stored.parent.mkdir(exist_ok=True)
        self.tried = json.loads(self.stored.read_text()) if self.stored.exists() else {}
        self.container: Kept | None = None

    def first(self, count: int, kind: str, hunks: Iterator[Hunk], suits: Callable[[Hunk], bool]) -> list[Hunk]:
        def is_wanted(hunk: Hunk) -> bool:
            key = json.dumps([kind, asdict(hunk)])
            if key not in self.tried:
                self.tried[key] = suits(hunk)
                self.stored.write_text(json.dumps(self.tried, indent=1))
            return self.tried[key]

        found = list(itertools.islice(filter(is_wanted, itertools.islice(hunks, TRIES * count)), count))
        expect(len(found) == count, f"{len(found)} of {count} edits of the kind '{kind}' were found")
        return found

    def is_harmless(self, hunk: Hunk) -> bool:
        if not self._passes_linters(hunk) or ((near := self._nearby_tests(hunk)) and self._test_status(*near)):
            return False
        return self._test_status() == 0

    def is_caught(self, hunk: Hunk) -> bool:
        near = self._nearby_tests(hunk)
        return self._passes_linters(hunk) and self._test_status(*near) not in (0, TIMED_OUT)

    def _passes_linters(self, hunk: Hunk) -> bool:
        self.container = self.container or self.stack.enter_context(Kept(self.installed))
        self.container.ready({})
        texts = applied(self.project, [hunk])
        self.container.write(texts)
        # An edit that the formatter rewrites would not land as it was sent.
        self.container.run(self.installed.shell(*self.installed.fix(texts)))
        if (self.container.folder / "repo" / hunk.path).read_bytes() != texts[hunk.path].encode():
            return False
        policy, old = self.installed.policy, self.installed.baseline.failing_linters
        for name, check in policy.checks.items():
            if check.report and not holds_tests(check.report):
                step = with_report(self.installed.step(check, changed=texts))
                done = self.container.run(self.installed.shell(*policy.build, step))
                if done.output.count("\n") != old[name] if name in old else done.status:
                    return False
        return True

    def _test_status(self, *files: str) -> int:
        policy, timeout = self.installed.policy, 3 * self.installed.baseline.seconds + 5
        tests = [check for check in policy.checks.values() if not check.report or holds_tests(check.report)]
        steps = [self.installed.step(check, *files, timeout=timeout) for check in tests]
        return self.container.run(self.installed.shell(*policy.build, *steps)).status

    def _nearby_tests(self, hunk: Hunk) -> list[str]:
        if self.installed.baseline.seconds < LONG:
            return []
        name = f"test_{PurePosixPath(hunk.path).name}"
        return [path for path in self.project.files if PurePosixPath(path).name == name]


def _changes(project: Project) -> Iterator[Hunk]:
    """The authors' hunks. After them, for a project with too few, comments alone."""
    hunks, earlier = [], _sources(project.earlier)
    for path, text in _sources(project.files).items():
        if earlier.get(path, text) != text:
            now, then = text.splitlines(keepends=True), earlier[path].splitlines(keepends=True)
            for group in difflib.SequenceMatcher(None, now, then).get_grouped_opcodes(3):
                edits = [opcode for opcode in group if opcode[0] != "equal"]
                (_, start, _, first, _), (_, _, end, _, last) = edits[0], edits[-1]
                hunks.append(Hunk(path, start, end, _marked(path, then[first:last], now[start:])))
    random.Random(1).shuffle(hunks)
    yield from (hunk for hunk in hunks if _changes_code(project, hunk))
    for hunk in _breaks(project):
        yield Hunk(hunk.path, hunk.start, hunk.start, _marked(hunk.path, [], [hunk.text]))


def _marked(path: str, lines: list[str], following: list[str]) -> str:
    indent = next((re.match(r"[ \t]*", line)[0] for line in lines + following if line.strip()), "")
    return "".join([f"{indent}{COMMENTS[PurePosixPath(path).suffix]} {MARK}\n", *lines])


def _breaks(project: Project) -> Iterator[Hunk]:
    hunks = [
        Hunk(path, number, number + 1, line.replace(old, new, 1))
        for path, text in _sources(project.files).items()
        for number, line in enumerate(text.splitlines(keepends=True))
        if _STATEMENT.match(line)
        for old, new in SWAPS.items()
        if old in line
    ]
    random.Random(1).shuffle(hunks)
    return (hunk for hunk in hunks if _changes_code(project, hunk))


def _sources(files: Files) -> Texts:
    return {
        path: data.decode()
        for path, (mode, data) in files.items()
        if PurePosixPath(path).suffix in COMMENTS and not _NOT_SOURCE.search(path) and mode != 0o120000
        if data.endswith(b"\n") and b"\r" not in data and data.decode(errors="replace").encode() == data
    }


def _changes_code(project: Project, hunk: Hunk) -> bool:
    try:
        return _code(hunk.path, applied(project, [hunk])[hunk.path]) != _code(hunk.path, project.text(hunk.path))
    except SyntaxError:
        return False


def _code(path: str, text: str) -> str:
    """What is left without comments, docstrings and layout."""
    if not path.endswith(".py"):
        return "".join(re.sub(r"//.*", "", text).split())
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = None
    return ast.dump(tree)
