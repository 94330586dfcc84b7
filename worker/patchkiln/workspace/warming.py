"""Filling the tools' caches: run a landed commit's checks as cheaply as they can be run, and keep only their caches."""

import math
import os
import re
import shlex
import time
from contextlib import suppress

from patchkiln.config.policy import Check, Policy
from patchkiln.tree import EXECUTABLE, REGULAR, File
from patchkiln.workspace.ahead import check_variables
from patchkiln.workspace.caches import (
    BUILD,
    BYTECODE,
    Caches,
    cargo_profiles,
    crates_in,
    ignore_patterns,
    mypy_may_run_the_project,
    tool_caches,
)
from patchkiln.workspace.services import ServiceFailed, Services
from patchkiln.workspace.workspace import StepFailed, Workspace
from patchkiln_sandbox.api import REPO, ROOT, Command, Sandbox
from patchkiln_sandbox.archive import archive

# These are in seconds.
COMPILING, HURRIED_COMPILING = 30.0, 2.0
UNKNOWN_CHECK, HURRIED_UNKNOWN_CHECK = 120.0, 10.0  # it may be running a whole suite and caching nothing

_NAMES_A_TOOL = re.compile(r"\b(pytest|mypy|ruff|cargo|go|gotestsum|tsc)\b")
_NAMES_A_COMPILER = re.compile(r"\b(cargo|go|gotestsum)\b")
_RUST_TARGETS = [f"{cpu}_UNKNOWN_LINUX_{libc}" for cpu in ("X86_64", "AARCH64") for libc in ("GNU", "MUSL")]
# pytest, Go and cargo compile their tests and run none, also from behind `make` or a script.
_COMPILE_ONLY = (
    'export PYTEST_ADDOPTS="$PYTEST_ADDOPTS --collect-only" GOFLAGS="$GOFLAGS -exec=true" RUSTDOC=true '
    + " ".join(f"CARGO_TARGET_{target}_RUNNER=true" for target in _RUST_TARGETS)
)

# A __pycache__ in a folder of data could be seen by a test, so only the modules at the top and in the project's own
# packages are compiled. With -W error, a module that warns is left to warn when it is imported. -I keeps the
# repository's modules out of the compiler.
_COMPILE_MODULES = """\
import compileall, os, pathlib, re, sys
def compile_package(folder, skipped):
    compileall.compile_dir(folder, maxlevels=0, quiet=2)
    for marker in folder.glob("*/__init__.py"):
        if not marker.parent.is_symlink() and not re.fullmatch(skipped, marker.parent.name):
            compile_package(marker.parent, "tests?")
for top in filter(os.path.isdir, (".", "src", "lib")):
    compile_package(pathlib.Path(top), "test.*|.*tests?|docs?|examples?")
for folder in sys.argv[1:]:
    compileall.compile_dir(folder, quiet=2)
"""
_COMPILED = "/tmp/patchkiln-compiled"  # later bytecode was written by a check
_LISTING = "bytecode-to-test"
# Python warns only when it compiles a module, and a project may have turned warnings into errors.
_REMOVE_DOUBTFUL_BYTECODE = f"""\
import os, sys
for path in open("{_LISTING}", "rb").read().split(b"\\0"):
    folder, name = os.path.split(os.fsdecode(path))
    module, _, tag = name.partition(".")
    if os.path.isfile(path) and os.path.getmtime(path) >= os.path.getmtime("{_COMPILED}"):
        try:
            assert tag.startswith(sys.implementation.cache_tag)
            compile(open(os.path.join(os.path.dirname(folder), module + ".py"), "rb").read(), module, "exec")
        except Exception:
            os.remove(path)
"""
_PYTHON = "python3 -I -W error -c"


def mostly_compiles(policy: Policy) -> bool:
    """Whether filling the caches takes no longer than running the checks without them."""
    return bool(policy.checks) and all(_NAMES_A_COMPILER.search(check.run) for check in policy.checks.values())


class Warming:
    """One run, in a sandbox that is thrown away. It is `hurried` if a job waits for it."""

    def __init__(self, workspace: Workspace, *, hurried: bool) -> None:
        self._workspace, self._sandbox, self._hurried = workspace, workspace.sandbox, hurried
        self._request = workspace.request
        self._tree = self._request.repository.tree(self._request.candidate)
        self._written: set[str] = set()
        self._kept: set[str] = set()

    def run(self, known: Caches, *, is_first: bool) -> Caches:
        """Run the checks one by one, which takes less of the machine and shows which of them write caches."""
        policy = self._request.policy
        self._compile(with_environment=is_first)
        useful, useless = set(known.useful), set(known.useless)
        due = {name: check for name, check in policy.checks.items() if name not in useless}
        with suppress(StepFailed):  # the compiler's cache is worth keeping all the same
            self._workspace.run("build", policy.build, "checks_failed")
        if policy.build and self._keep_caches(but_mypy=False):
            useful.add(BUILD)
        if due:
            with suppress(ServiceFailed, StepFailed):
                Services(self._workspace).start()
        for name, check in due.items():
            [outcome] = self._sandbox.run([self._command(name, check)])
            if self._keep_caches(but_mypy=mypy_may_run_the_project(self._tree, check)):
                useful.add(name)
            elif name not in useful and (outcome.ok or not _NAMES_A_TOOL.search(check.run)):
                useless.add(name)
        self._sandbox.run([Command("kill -9 -1")])
        if self._workspace.tracked.altered(self._sandbox):  # the caches are of files that no commit has
            self._kept = set()
            return known.model_copy(update={"useful": frozenset(), "useless": frozenset(policy.checks)})
        self._test_bytecode()
        caches = known.including(self._written, self._crates())
        return caches.model_copy(update={"useful": frozenset(useful), "useless": frozenset(useless)})

    def copy_to(self, target: Sandbox, caches: Caches) -> set[str]:
        """Copy the caches to a sandbox that holds the same commit, and return their paths."""
        if not self._kept:
            return set()
        # The caches know files by their dates, and a check may have changed a file and then restored it.
        self._sandbox.copy(self._kept | set(filter(self._is_tracked, self._written)), target)
        # This is what `go clean -testcache` writes. A pass means that every test ran.
        expiry = File(REGULAR, b"%d\n" % time.time_ns())
        target.write(archive({f"{folder}/testexpire.txt": expiry for folder in caches.go}))
        patterns = shlex.join(ignore_patterns(self._kept))
        target.run([Command(f"mkdir -p .git/info && printf '%s\\n' {patterns} >> .git/info/exclude")])
        return self._kept

    def _compile(self, *, with_environment: bool) -> None:
        script = f"{_PYTHON} {shlex.quote(_COMPILE_MODULES)}" + " $PATCHKILN_ENV" * with_environment
        timeout = HURRIED_COMPILING if self._hurried else COMPILING
        self._sandbox.run([self._workspace.command(None, script, timeout=timeout)])
        self._sandbox.run([Command(f": > {_COMPILED}")])
        self._kept |= set(filter(BYTECODE.fullmatch, self._newly_written()))

    def _command(self, name: str, check: Check) -> Command:
        env = {
            **check_variables(name, self._request.policy),
            "PATCHKILN_REPORT": f"/tmp/report-{name}.xml",
            "PATCHKILN_CHANGED": os.devnull,
        }
        timeout = check.timeout
        if not _NAMES_A_TOOL.search(check.run):
            timeout = min(timeout or math.inf, HURRIED_UNKNOWN_CHECK if self._hurried else UNKNOWN_CHECK)
        return self._workspace.command(None, f"{_COMPILE_ONLY}\n{check.run}", env=env, cwd=check.cwd, timeout=timeout)

    def _keep_caches(self, *, but_mypy: bool) -> bool:
        """Note what the last step cached, and say whether there was anything."""
        written = {path for path in self._newly_written() if not self._is_tracked(path)}
        caches = {path for path in tool_caches(written) if not (but_mypy and path.endswith("/mypy"))}
        # Other runners have run their tests, which may have left bytecode in folders of data.
        if any(map(BYTECODE.fullmatch, caches)):
            caches |= set(filter(BYTECODE.fullmatch, written))
        self._kept |= caches
        return bool(caches)

    def _newly_written(self) -> set[str]:
        new = self._sandbox.changed(ignoring=f"{REPO}/.git") - self._written
        self._written |= new
        return new

    def _test_bytecode(self) -> None:
        """Give up the bytecode of modules that warn, and of those that a step generated."""
        bytecode = set()
        for found in filter(None, map(BYTECODE.fullmatch, list(self._kept))):
            source = f"{found[1].removesuffix('__pycache__')}{found[2]}.py"
            if source in self._written and not self._is_tracked(source):
                self._kept.remove(found[0])
            else:
                bytecode.add(found[0])
        if bytecode:
            self._sandbox.write(archive({_LISTING: File(REGULAR, os.fsencode("\0".join(bytecode)))}))
            script = f"cd {ROOT} && {_PYTHON} {shlex.quote(_REMOVE_DOUBTFUL_BYTECODE)}"
            if not self._sandbox.run([self._workspace.command(None, script)])[0].ok:
                self._kept -= bytecode

    def _crates(self) -> dict[str, str]:
        if not cargo_profiles(self._written):
            return {}
        listing = self._request.repository.git("ls-tree", "-rz", "--name-only", self._request.candidate)
        paths = os.fsdecode(listing).split("\0")
        return crates_in(self._tree, (path for path in paths if f"/{path}".endswith("/Cargo.toml")))

    def _is_tracked(self, path: str) -> bool:
        entry = self._tree.entry(path[len(REPO) + 1 :]) if path.startswith(f"{REPO}/") else None
        return entry is not None and entry.mode in (REGULAR, EXECUTABLE)
