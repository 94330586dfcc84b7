"""Where a Python project declares its dependencies, and commands that read them from there when `setup` runs."""

import ast
import configparser
import contextlib
import re
import shlex
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from patchkiln.config import paths
from patchkiln.init.project import Project, dig

_FILES = ("/*requirements*.txt", "/requirements/*.txt", "/test*/requirements*.txt")
_MAIN_FILES = re.compile(r"requirements(/(base|main|common))?\.txt")
_FOR_TESTS = re.compile(r"(^|[/_-])(tests?|testing)(_require|[/_-]requirements)?(\.txt)?$")
_NAME = re.compile(r"^\s*([A-Za-z0-9][\w.-]*)", re.M)

# Running setup.py would need the source.
_READ_SETUP_PY = """\
import ast
nodes = list(ast.walk(ast.parse(open("setup.py", "rb").read())))
given = {{node.arg: node.value for node in nodes if isinstance(node, ast.keyword)}}
named = {{ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}}
read = lambda key: ast.literal_eval(named.get(ast.unparse(given[key]), given[key])) if key in given else []
print({}, sep="\\n")
"""
_READ_SETUP_CFG = """\
import configparser
given = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=["#"])
given.read("setup.cfg", "utf-8-sig")
print({}, sep="\\n")
"""


class DependencyList(NamedTuple):
    """One list of dependencies."""

    kind: Literal["pyproject", "extra", "group", "file", "setup.py", "setup.cfg"]
    name: str
    packages: frozenset[str]
    main: bool = False  # the project cannot run without it
    declared: bool = True  # False: the file has no such list yet, but a batch may add one
    expression: str = ""  # reads it, in the script for setup.py or setup.cfg


def find_sources(project: Project, pyproject: dict[str, Any]) -> list[DependencyList]:
    return [*_in_pyproject(pyproject), *_in_setup_cfg(project), *_in_setup_py(project), *_in_files(project, pyproject)]


def choose(sources: list[DependencyList], tools: list[str]) -> list[DependencyList]:
    """The main lists, the one for tests, and the shortest that brings each tool that is still lacking."""
    chosen = [source for source in sources if source.main]
    chosen += [source for source in sources if _FOR_TESTS.search(source.name) and not source.main]
    for tool in tools:
        offers = [source for source in sources if tool in source.packages]
        if offers and not any(source in chosen for source in offers):
            # A list for type checking often names pytest too, but not what the tests need.
            chosen.append(min(offers, key=lambda s: (tool == "pytest" and "dev" not in s.name, len(s.packages))))
    return chosen


def with_includes(project: Project, path: str) -> list[str]:
    """A requirements file and all that it includes."""
    return paths.with_includes([path], lambda file: project.text(file).encode() if file in project.files else None)


def script_installs(chosen: list[DependencyList]) -> Iterator[str]:
    for kind, script in (("setup.cfg", _READ_SETUP_CFG), ("setup.py", _READ_SETUP_PY)):
        if expressions := [source.expression for source in chosen if source.kind == kind]:
            yield install_printed(script.format(", ".join(expressions)))


def install_printed(script: str) -> str:
    # Through a file, as a pipe would hide the script's failure.
    return f"python -c {shlex.quote(script)} >/tmp/wanted.txt && uv pip install -r /tmp/wanted.txt"


def _names(requirements: Any) -> frozenset[str]:
    text = requirements if isinstance(requirements, str) else "\n".join(map(str, requirements or ()))
    return frozenset(name.lower().replace("_", "-") for name in _NAME.findall(text))


def _in_pyproject(pyproject: dict[str, Any]) -> Iterator[DependencyList]:
    dynamic = dig(pyproject, "project", "dynamic") or ()
    # With either list dynamic, uv would have to build the project to read the other.
    if "project" in pyproject and not {"dependencies", "optional-dependencies"} & set(dynamic):
        yield DependencyList("pyproject", "", _names(dig(pyproject, "project", "dependencies")), main=True)
        for name, requirements in (dig(pyproject, "project", "optional-dependencies") or {}).items():
            yield DependencyList("extra", name, _names(requirements))
    for name, requirements in pyproject.get("dependency-groups", {}).items():
        yield DependencyList("group", name, _names(requirements))
    if requirements := dig(pyproject, "tool", "uv", "dev-dependencies"):
        yield DependencyList("group", "dev", _names(requirements))


def _in_files(project: Project, pyproject: dict[str, Any]) -> Iterator[DependencyList]:
    named = dig(pyproject, "tool", "setuptools", "dynamic", "dependencies", "file") or []
    named = [named] if isinstance(named, str) else named
    for path in dict.fromkeys([*project.find(*_FILES), *named]):
        packages = _names([project.text(file) for file in with_includes(project, path)])
        yield DependencyList("file", path, packages, main=path in named or bool(_MAIN_FILES.fullmatch(path)))


def _in_setup_cfg(project: Project) -> Iterator[DependencyList]:
    given = configparser.ConfigParser(interpolation=None)
    with contextlib.suppress(configparser.Error):  # setuptools will say what is wrong with it
        given.read_string(project.text("setup.cfg"))
    places = [("options", key) for key in ("install_requires", "setup_requires", "tests_require")]
    if given.has_section("metadata") and not given.get("options", "install_requires", fallback=""):
        yield _not_yet("setup.cfg", 'given.get("options", "install_requires", fallback="")')
    if given.has_section("options.extras_require"):
        places += [("options.extras_require", key) for key in given["options.extras_require"]]
    for section, key in places:
        if (value := given.get(section, key, fallback="")) and not value.strip().startswith("file:"):
            expression = f'given.get("{section}", "{key}", fallback="")'
            yield DependencyList("setup.cfg", key, _names(value), key.endswith("_requires"), expression=expression)


def _in_setup_py(project: Project) -> Iterator[DependencyList]:
    try:
        nodes = list(ast.walk(ast.parse(project.text("setup.py"))))
    except (SyntaxError, ValueError):
        return
    named = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
    given = {node.arg: node.value for node in nodes if isinstance(node, ast.keyword)}
    if nodes[1:] and "install_requires" not in project.text("setup.py"):
        yield _not_yet("setup.py", '*read("install_requires")')
    for key in ("install_requires", "setup_requires", "tests_require", "extras_require"):
        try:
            value = ast.literal_eval(named.get(ast.unparse(given[key]), given[key]))
        except (KeyError, ValueError):  # absent, or computed
            continue
        if isinstance(value, dict):
            for name, requirements in value.items():
                yield DependencyList("setup.py", name, _names(requirements), expression=f'*read("{key}")["{name}"]')
        elif isinstance(value, list | tuple):
            yield DependencyList(
                "setup.py", key, _names(value), key.endswith("_requires"), expression=f'*read("{key}")'
            )


def _not_yet(kind: Literal["setup.py", "setup.cfg"], expression: str) -> DependencyList:
    return DependencyList(kind, "install_requires", frozenset(), main=True, declared=False, expression=expression)
