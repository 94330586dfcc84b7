"""What each tool caches, which of its files may be kept for later jobs, and when they cannot be believed.

A job's files are dated after everything in its snapshot, so each of these tools notices an edit to its own sources.
What a tool may overlook is handled here, by removing that part of its cache or by doing without the caches.
"""

import configparser
import posixpath
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from typing import Self

from patchkiln.config.policy import Check, Policy
from patchkiln.git.trees import Differences
from patchkiln.results import Model
from patchkiln.tree import Tree
from patchkiln.workspace.inputs import redirects
from patchkiln_sandbox.api import REPO, ROOT
from patchkiln_sandbox.storage import digest

BUILD = ""  # stands for `build` among the names of checks

_FOLDER = "caches"  # beside the copy, where `grep -r` does not find the old text in them
_VARIABLES = {"mypy": "MYPY_CACHE_DIR", "ruff": "RUFF_CACHE_DIR"}

# Paths are named from the sandbox's root.
BYTECODE = re.compile(r"(.*/__pycache__)/([^./]+)\.([^/]+)\.pyc")  # the folder, the module and the tag
_OWN_FOLDER = re.compile(rf"({_FOLDER}/[^/]+/(?:mypy|ruff))/")
_GO = re.compile(r"(.*)/([0-9a-f]{2})/\2[0-9a-f]{62}-[ad]")
_CARGO_UNIT = re.compile(r"(.*)/\.fingerprint/(([^/]+)-[0-9a-f]{16})/([^/]+)")  # the profile, unit, crate and file
_CARGO_FOLDERS = ("deps", "build", "incremental", ".fingerprint")
_CARGO_MARKERS = ("CACHEDIR.TAG", ".rustc_info.json")
_TSC_OUTPUT = (".js", ".cjs", ".mjs", ".jsx", ".ts", ".cts", ".mts", ".map")

_SETTINGS = re.compile(
    r"pyproject\.toml|setup\.cfg|tox\.ini|\.?pytest\.(ini|toml)|\.?mypy\.ini|[jt]sconfig.*\.json|package\.json"
)
_MYPY_SETTINGS = ("mypy.ini", ".mypy.ini", "pyproject.toml", "setup.cfg")
_SAFE_MYPY_PLUGINS = {"pydantic.mypy", "pydantic.v1.mypy", "numpy.typing.mypy_plugin", "sqlalchemy.ext.mypy.plugin"}
_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".inc")  # Go overlooks those that cgo takes from another folder


def cache_variables(name: str, check: Check, policy: Policy) -> dict[str, str]:
    """Where a check's tools keep their caches. Every run of the check gets these, warm or cold."""
    if policy.warm == []:
        return {}
    # Tests that run a tool on projects of their own must not share one cache.
    runs_tests = "pytest" in check.run
    return {
        variable: f"{ROOT}/{_FOLDER}/{digest(name)}/{tool}"
        for tool, variable in _VARIABLES.items()
        if variable not in policy.env and (tool in check.run or not runs_tests)
    }


def steps_of(policy: Policy) -> str:
    """A digest of the commands that fill the caches."""
    return digest(policy.build, [(name, check.run, check.env, check.cwd) for name, check in policy.checks.items()])


class Caches(Model):
    """What is known of the caches in a snapshot."""

    steps: str  # from `steps_of`
    useful: frozenset[str] = frozenset()  # the checks that have written a cache
    useless: frozenset[str] = frozenset()  # those that wrote none, which are not run again
    ruff: frozenset[str] = frozenset()  # its caches
    go: frozenset[str] = frozenset()
    crates: frozenset[str] = frozenset()  # what cargo knows of the repository's own crates
    build_scripts: dict[str, frozenset[str]] = {}  # the part that is a build script's result, by the crate's folder

    def can_gain(self, policy: Policy) -> bool:
        """Whether running the checks on a later commit could add anything."""
        return bool(self.useful or policy.checks.keys() - self.useless)

    def serve(self, policy: Policy, differences: Differences) -> bool:
        """Whether the caches may be used at all, once these files have changed."""
        return self.steps == steps_of(policy) and not any(
            # A link that leads to another file of the same size and date looks unchanged.
            redirects(path, sides)
            or _SETTINGS.fullmatch(posixpath.basename(path))
            or (self.go and path.endswith(_HEADERS))
            for path, sides in differences.items()
        )

    def stale(self, differences: Differences) -> Iterator[str]:
        """The paths to remove, once these files have changed."""
        # Ruff's findings in one file depend on which others exist.
        if not _only_edits(differences, (".py", ".pyi")):
            yield from self.ruff
        # A macro or a build script may read any file without telling cargo.
        if not _only_edits(differences, (".rs",)):
            yield from self.crates
        for folder, results in self.build_scripts.items():
            if any(path.startswith(folder) for path in differences):
                yield from results

    def including(self, written: Set[str], crates: Mapping[str, str]) -> Self:
        """With the caches among the `written` paths. `crates` are the repository's own, with their folders."""
        own, scripts = set(self.crates), dict(self.build_scripts)
        for profile, unit, crate, file in _groups(_CARGO_UNIT, written):
            if crate in crates:
                paths = {f"{profile}/.fingerprint/{unit}", f"{profile}/build/{unit}"}
                own |= paths
                if file.startswith("run-"):
                    scripts[crates[crate]] = scripts.get(crates[crate], frozenset()) | paths
        ruff = {folder for (folder,) in _groups(_OWN_FOLDER, written) if folder.endswith("ruff")}
        go = {folder for folder, _ in _groups(_GO, written)}
        update = {"ruff": self.ruff | ruff, "go": self.go | go, "crates": frozenset(own), "build_scripts": scripts}
        return self.model_copy(update=update)


def tool_caches(written: Set[str]) -> set[str]:
    """Of the paths that one step wrote, those to keep. Plain bytecode, which any Python writes, is not counted."""
    kept = {folder for (folder,) in _groups(_OWN_FOLDER, written)}
    kept |= {found[0] for found in map(_GO.match, written) if found}
    kept |= {path for path in written if (found := BYTECODE.fullmatch(path)) and "-pytest-" in found[3]}
    for profile in cargo_profiles(written):
        # Whole folders would be copied again for each commit, with every dependency in them.
        folders = "|".join(map(re.escape, _CARGO_FOLDERS))
        kept |= {path for (path,) in _groups(re.compile(f"({re.escape(profile)}/(?:{folders})/[^/]+)"), written)}
        above = posixpath.dirname(profile)
        kept |= written & {f"{top}/{name}" for top in (above, posixpath.dirname(above)) for name in _CARGO_MARKERS}
    # With its record but without its output, tsc would take the output to be there.
    if not any(path.endswith(_TSC_OUTPUT) for path in written):
        kept |= {path for path in written if path.endswith(".tsbuildinfo")}
    return kept


def mypy_may_run_the_project(tree: Tree, check: Check) -> bool:
    """Whether mypy has a plugin, such as Django's, that may read the project's files without telling the cache."""
    plugins: set[str] = set()
    for name in (*_MYPY_SETTINGS, *re.findall(r"[\w./-]+\.(?:ini|cfg|toml)\b", check.run)):
        for path in {name, posixpath.normpath(posixpath.join(check.cwd, name))}:
            with suppress(ValueError, KeyError, TypeError, configparser.Error):
                text, ini = tree.read(path).decode("utf-8-sig"), configparser.RawConfigParser()
                if not path.endswith(".toml"):
                    ini.read_string(text)
                settings = tomllib.loads(text)["tool"] if path.endswith(".toml") else ini
                plugins.update(re.findall(r"[\w./:-]+", str(settings["mypy"]["plugins"])))
    return not plugins <= _SAFE_MYPY_PLUGINS


def cargo_profiles(written: Iterable[str]) -> set[str]:
    """Folders such as target/debug."""
    return {profile for profile, *_ in _groups(_CARGO_UNIT, written)}


def crates_in(tree: Tree, manifests: Iterable[str]) -> dict[str, str]:
    """Each crate's folder, which is empty or ends with a slash."""
    crates: dict[str, str] = {}
    for path in manifests:
        with suppress(ValueError, KeyError, TypeError):  # a template, or the root of a workspace
            name = tomllib.loads(tree.read(path).decode("utf-8-sig"))["package"]["name"]
            folder = path.removesuffix("Cargo.toml")
            crates[name] = posixpath.commonprefix([crates.get(name, folder), folder])
    return crates


def ignore_patterns(kept: Set[str]) -> list[str]:
    """Keep the caches out of `git status`."""
    markers = (posixpath.split(path) for path in kept if path.startswith(f"{REPO}/") and path.endswith(_CARGO_MARKERS))
    return ["__pycache__/", "*.tsbuildinfo", *sorted({f"{folder[len(REPO) :]}/" for folder, _ in markers})]


def _only_edits(differences: Differences, suffixes: tuple[str, ...]) -> bool:
    return all(old and new and path.endswith(suffixes) for path, (old, new) in differences.items())


def _groups(pattern: re.Pattern[str], paths: Iterable[str]) -> set[tuple[str, ...]]:
    return {found.groups() for found in map(pattern.match, paths) if found}
