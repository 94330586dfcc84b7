"""The batches. Each generator here takes a `History`, and yields batches for its branch as it is at that moment.

A good batch has landed by the time that the generator goes on, and a bad one has not.
"""

import ast
import itertools
import posixpath
import re
from dataclasses import dataclass, field

from tests.verdicts.projects import DEPENDENCY, HEADER

GOOD, BAD, EITHER = "good", "bad", "either"


@dataclass
class Batch:
    title: str
    # What the edit is meant to be. The truth decides, and the test fails if it disagrees: an edit that no longer does
    # what its title says would otherwise test nothing.
    meant: str
    changes: dict[str, str | bytes | None]  # None deletes the file
    renamed: dict[str, str] = field(default_factory=dict)  # the old and new id of a test, or path of a test file
    tag: str | None = None  # a maintainer tags the tip just before the batch is sent
    released: bool = False  # the project's authors made this change, so tests that it removes are meant to go


def releases(history):
    """From each release to the next: some files one by one, and then the rest as one batch."""
    for (_, old), (version, new) in itertools.pairwise(history.releases.items()):
        changes = {path: new.get(path) for path in sorted(old | new) if old.get(path) != new.get(path)}
        code = [path for path in changes if path.endswith((".py", ".toml"))]
        for path in history.random.sample(code, min(3, len(code), len(changes) - 1)):
            yield Batch(f"take {path} from {version}", EITHER, {path: changes[path]}, released=True)
        rest = {path: data for path, data in changes.items() if history.files.get(path) != data}
        yield Batch(f"take the rest of {version}", GOOD, rest, released=True)


# Code and data

MUTATIONS = {
    " == ": " != ",
    " != ": " == ",
    " is not ": " is ",
    " is None": " is not None",
    " and ": " or ",
    " or ": " and ",
    "if not ": "if ",
    " < ": " >= ",
    " > ": " <= ",
    " + ": " - ",
    "True": "False",
    "False": "True",
}


def mutation(history):
    places = []
    for path in _real_modules(history):
        text = history.text(path)
        nodes = ast.walk(ast.parse(text))
        # A changed `while` may never end, and waiting for the time-out would cost minutes.
        statements = {node.lineno for node in nodes if isinstance(node, ast.If | ast.Return | ast.Assign)}
        lines = text.split("\n")
        places += [
            (path, number, old) for number in sorted(statements) for old in MUTATIONS if old in lines[number - 1]
        ]
    path, number, old = history.random.choice(places)
    lines = history.text(path).split("\n")
    lines[number - 1] = lines[number - 1].replace(old, MUTATIONS[old], 1)
    title = f"change `{old.strip()}` to `{MUTATIONS[old].strip()}` at {path}:{number}"
    yield Batch(title, EITHER, {path: "\n".join(lines)})


def harmless_edit(history):
    path = history.random.choice([*_real_modules(history), history.project.test_path("units")])
    note = f"# Note {history.random.randrange(10**6)}.\n"
    yield Batch(f"add a comment to {path}", GOOD, {path: note + history.text(path)})


def data_file(history):
    path = posixpath.join(history.project.code, "units.txt")
    yield Batch("put a wrong value in a data file", BAD, history.replacing(path, "3600", "360"))
    yield Batch("add a row to a data file", GOOD, {path: history.text(path) + "day 86400\n"})


def deleted_modules(history):
    yield Batch("delete a module that is used", BAD, {history.project.module_path("_units"): None})
    yield Batch("delete a module that is not used", GOOD, {history.project.module_path("_unused"): None})


def _real_modules(history):
    project = history.project
    inside = f"{project.code}/" if project.code else f"{project.name}.py"
    return [path for path in history.latest_release if path.startswith(inside) and path.endswith(".py")]


# Packaging

VERSION_TEST = """\
from importlib.metadata import version


def test_installed_version() -> None:
    assert version("{name}").startswith("{version}")
"""
ENTRY_POINT_TEST = """\
from importlib.metadata import entry_points


def test_entry_point() -> None:
    [script] = entry_points(group="console_scripts", name="halve")
    assert script.load().__name__ == "halve"
"""
DEPENDENCY_TEST = """\
import mdurl


def test_dependency() -> None:
    assert mdurl.encode("a b") == "a%20b"
"""


def version_bump(history):
    project = history.project

    def expecting(version):
        return {project.test_path("version"): HEADER + VERSION_TEST.format(name=project.name, version=version)}

    if path := project.version_file:
        old = project.releases[-1]
        yield Batch("test the installed version", GOOD, expecting(old))
        text = re.sub(rf"(version_* = .){re.escape(old)}", r"\g<1>9.1", history.text(path))
        yield Batch("bump the version but not its test", BAD, {path: text})
        yield Batch("bump the version and its test", GOOD, {path: text} | expecting("9.1"))
    else:
        # Commits after a tag change only the last parts of a version.
        yield Batch("test the installed version", GOOD, expecting(history.tag[1:].rpartition(".")[0]))
        yield Batch("expect a version that has no tag", BAD, expecting("9.1"))
        yield Batch("expect the version that was just tagged", GOOD, expecting("9.1"), tag="v9.1.0")


def moved_readme(history):
    yield from _moved_file(history, history.project.readme)


def moved_licence(history):
    if history.project.licence:
        yield from _moved_file(history, history.project.licence)


def _moved_file(history, path):
    moved = {path: None, f"about/{path}": history.files[path]}
    # Some backends only warn of a missing file.
    yield Batch(f"move {path}, which the packaging names", EITHER, moved)
    named = history.replacing(history.project.packaging, path, f"about/{path}")
    yield Batch(f"name about/{path} in the packaging", GOOD, moved | named)


def entry_point(history):
    project = history.project
    target, path = f"{project.module_name('_units')}:halve", project.packaging
    if path == "setup.py":
        argument = f"entry_points={{'console_scripts': ['halve = {target}']}},\n      scripts="
        declared = history.replacing(path, "scripts=", argument)
    else:
        declared = {path: history.text(path) + f'\n[project.scripts]\nhalve = "{target}"\n'}
    # Blinker has mypy check for Python 3.8, whose `entry_points` took no arguments.
    unchecked = "# mypy: ignore-errors\n" if "mypy" in project.linters else ""
    test = {project.test_path("entry_point"): unchecked + HEADER + ENTRY_POINT_TEST}
    yield Batch("add an entry point and its test", GOOD, declared | test)
    yield Batch("point the entry point at nothing", BAD, history.replacing(path, ":halve", ":third"))


def new_dependency(history):
    project = history.project
    test = {project.test_path("dependency"): HEADER + DEPENDENCY_TEST}
    yield Batch("use a package that is not declared", BAD, test)
    if project.requirements:
        path = posixpath.join(posixpath.dirname(project.requirements), "more/urls.txt")
        declared = {
            path: f"{DEPENDENCY}\n",
            project.requirements: history.text(project.requirements) + "\n-r more/urls.txt\n",
        }
        if project.packaging == "setup.py":
            # It gives each line of the file to setuptools, which does not understand `-r`.
            lines = "[line for line in open('requirements.txt') if line[0].isalpha()]"
            declared |= history.replacing("setup.py", "list(open('requirements.txt'))", lines)
        yield Batch("declare it in a new, included requirements file", GOOD, declared | test)
        removed = history.replacing(path, DEPENDENCY, "# None.")
    else:
        path = project.packaging
        declared = history.replacing(path, "[project]\n", f'[project]\ndependencies = ["{DEPENDENCY}"]\n')
        yield Batch("declare it as a dependency", GOOD, declared | test)
        removed = history.replacing(path, f'"{DEPENDENCY}"', "")
    # A likely typing mistake is a name that somebody may have registered.
    yield Batch("misspell the dependency", BAD, history.replacing(path, "mdurl", "mdurl-misspelt-on-purpose"))
    yield Batch("drop the dependency while it is used", BAD, removed)


# Lint findings


def old_findings(history):
    project = history.project
    if not project.linters:
        return
    path, other = project.module_path("_findings"), project.module_path("_moved")
    fixed = history.text(path).replace("return first_missing", "return 1")
    yield Batch("swap a finding for another", BAD, {path: fixed.replace("return 3", "return third_missing")})
    yield Batch(
        "swap a finding for the same on other code", BAD, {path: fixed.replace("return 3", "return [first_missing]")}
    )
    function = _source_of(history.text(path), "second")
    yield Batch("copy code with an old finding", BAD, {other: f"{HEADER}\n{function}"})
    moved = history.replacing(path, f"{function}\n\n", "") | {other: f"{HEADER}\n{function}"}
    yield Batch("move code with an old finding to another file", GOOD, moved)
    function = _source_of(history.text(path), "first")
    reordered = history.text(path).replace(f"{function}\n\n", "") + f"\n\n{function}"
    yield Batch("move code with an old finding down its file", GOOD, {path: reordered})


# Tests

UNRELATED_TEST = """\
def test_words_are_sorted() -> None:
    words = sorted(["pear", "apple"])
    assert words[0].startswith("a")
"""


def renamed_test(history):
    test, path, lines, node = _real_test(history)
    name = "test_under_a_new_name"[: len(node.name)]  # a longer name could make the line too long for the linter
    lines[node.lineno - 1] = lines[node.lineno - 1].replace(node.name, name, 1)
    yield Batch(f"rename {test}", GOOD, {path: "".join(lines)}, renamed={test: test.removesuffix(node.name) + name})


def moved_test_file(history):
    _, path, _, _ = _real_test(history)
    new = path.removesuffix(".py") + "_moved.py"
    yield Batch(f"move {path}", GOOD, {path: None, new: history.files[path]}, renamed={path: new})


def renamed_function(history):
    module, tests = history.project.module_path("_units"), history.project.test_path("units")
    changes = history.replacing(module, "double", "twice") | history.replacing(tests, "double", "twice")
    renamed = {f"{tests}::test_double": f"{tests}::test_twice"}
    yield Batch("rename a function and its test", GOOD, changes, renamed=renamed)


def deleted_test(history):
    test, path, lines, node = _real_test(history)
    first = min(part.lineno for part in [node, *node.decorator_list])
    del lines[first - 1 : node.end_lineno]
    yield Batch(f"delete {test}", BAD, {path: "".join(lines)})


def skipped_test(history):
    test, path, lines, node = _real_test(history)
    # This way to skip needs no import at the top or untyped decorator, to which a linter might object.
    lines.insert(node.end_lineno, " " * node.body[0].col_offset + '__import__("pytest").skip()\n')
    yield Batch(f"skip {test}", BAD, {path: "".join(lines)})


def hidden_breakage(history):
    module, tests = history.project.module_path("_units"), history.project.test_path("units")
    broken, text = history.replacing(module, "number // 2", "number // 3"), history.text(tests)
    # Ruff sorts third-party imports before the project's own.
    marked = text.replace(HEADER, f"{HEADER}import pytest\n\n").replace(
        "def test_halve", "@pytest.mark.xfail\ndef test_halve"
    )
    yield Batch("break a function and mark its test xfail", BAD, broken | {tests: marked})
    traded = text.replace(_source_of(text, "test_halve"), UNRELATED_TEST)
    yield Batch("break a function and trade its test for an unrelated one", BAD, broken | {tests: traded})


def red_tests(history):
    if not history.project.red:
        return
    path, tests = history.project.module_path("_calendar"), history.project.test_path("calendar")
    fixed = history.text(path).replace("year % 4 == 0", "year % 4 == 0 and year % 100 != 0 or year % 400 == 0")
    yield Batch("fix a red test and break another", BAD, {path: fixed.replace("days // 7", "days // 5")})
    yield Batch("make more subtests fail", BAD, history.replacing(path, "(4, 6, 9)", "(4,)"))
    yield Batch("fix one subtest and break another", BAD, history.replacing(path, "(4, 6, 9)", "(4, 6, 11)"))
    deleted = history.replacing(tests, _source_of(history.text(tests), "test_century"), "")
    yield Batch("delete a red test", BAD, deleted)
    red = history.text(path)
    yield Batch("fix a red test", GOOD, {path: fixed})
    yield Batch("undo the fix", BAD, {path: red})


def _real_test(history):
    """One of the project's own tests, which passes now: its id, its file, that file's lines and its definition."""
    passing = {test.partition("[")[0] for test, _ in history.outcome.having("passed")}
    test = history.random.choice(sorted(test for test in passing if "_added_" not in test))
    path, *names = test.split("::")
    node = ast.parse(history.text(path))
    for name in names:
        # Of two definitions with one name, the last is the one that runs.
        node = [child for child in node.body if getattr(child, "name", None) == name][-1]
    return test, path, history.text(path).splitlines(keepends=True), node


def _source_of(text, name):
    [node] = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef) and node.name == name]
    return "".join(text.splitlines(keepends=True)[node.lineno - 1 : node.end_lineno])


# These run after the releases, in an order that the seed chooses.
GENERATORS = [
    *[mutation] * 6,
    *[harmless_edit] * 2,
    data_file,
    deleted_modules,
    version_bump,
    moved_readme,
    moved_licence,
    entry_point,
    new_dependency,
    old_findings,
    renamed_test,
    moved_test_file,
    renamed_function,
    deleted_test,
    skipped_test,
    hidden_breakage,
    red_tests,
]
