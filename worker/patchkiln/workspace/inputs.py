"""Learning what a step read from the copy, so that what it made is reused only while all of that is unchanged.

The step runs under strace, which also shows a file that was only looked for. Access times would not: they miss
`stat`, and on an overlay even `cp`. Whatever keeps the trace from being whole makes the inputs unknown.
"""

import ast
import codecs
import functools
import os
import posixpath
import re
import shlex
import uuid
from collections.abc import Iterable, Iterator
from itertools import accumulate

from patchkiln.git.formats import is_folder
from patchkiln.git.trees import Differences
from patchkiln.results import Model
from patchkiln.tree import LINK, REGULAR, SUBMODULE, Entry, File, Tree
from patchkiln.workspace.checkout import GIT_SHIM_DIR
from patchkiln_sandbox.api import ENV, HOME, REPO, ROOT, Command, Sandbox
from patchkiln_sandbox.archive import archive

MAX_TRACE_BYTES = 128 << 20
_MAX_MODULE_BYTES = 1 << 20

# With -D the step stays the shell's own child, so a process that it leaves behind is not waited for.
# io_uring would open files unseen, and programs do without it when the kernel seems to lack it.
_STRACE = (
    "strace -D -f --seccomp-bpf -qq -y -A -e signal=none -e verbose=none"
    " -e trace=%file,?getdents,getdents64,io_uring_setup -e inject=io_uring_setup:error=ENOSYS"
)
_NAMED = re.compile(rb'(?:<([^<>\n]*)>, )?"((?:[^"\\\n]|\\.)*)"')  # a path, perhaps after the folder that it is in
_OPENED = re.compile(rb"\) += \d+<([^<>\n]*)>")  # with its links resolved
_LISTED = re.compile(rb"getdents\d*\(\d+<([^<>\n]*)>")
_RENAMED = re.compile(rb"^\d+ +rename.*", re.M)
# A recursive glob tries to open every file as a folder, which reads nothing.
_EXAMINING = re.compile(
    rb"^\d+ +(?:(?:newfstatat|statx|l?stat|access|faccessat2?|readlink(?:at)?)\(|open.*\|O_DIRECTORY\b).*\n", re.M
)
# All that an editable install of plain Python writes, named from the sandbox's root.
_EDITABLE_INSTALL = re.compile(
    rf".*\.(dist-info|egg-info)/.*|.*\.(pth|pyc)|.*/(__editable__|_editable_impl)[^/]*|{ENV}/(bin/[^/]+|\.lock|mypy-targets)"
    r"|.*/[^/]*version[^/]*\.py|.*/\.pdm-build/.*|.*/\.gitignore"
    rf"|{REPO}/\.git/.*"  # which we sent
)
_LOOKS_AROUND = re.compile(rb"glob|listdir|scandir|iterdir|walk|subprocess|\bl?stat\(|getsize|getmtime")
_MODULES = (".py", ".pyi")
_BUILD_SCRIPTS = ("setup.py", "build.py")  # are run, and not imported
_RUNS_A_FILE = re.compile(rb"\bexec(?!ut)|\beval\(|runpy|popen|\bsystem\(")
_STATES_A_VERSION = re.compile(rb"""^\w*version\w*[^=\n]*= *[("']""", re.I | re.M)
_IS_A_SCRIPT = re.compile(rb"\A#!|__main__")
_BYTECODE = re.compile(r"__pycache__/([^./]+)\.[^/]+\.pyc")
_TOP_FOLDERS = ("", "src", "lib")  # where an installer finds the names that a project is imported by
_PACKAGING = ("pyproject.toml", "setup.py", "setup.cfg")
_COPY = f"{ROOT}/{REPO}"
_WRITABLE = (f"{ROOT}/", "/tmp/", "/var/tmp/", f"{HOME}/")  # where a step can make a link into the copy


class Inputs(Model):
    """Paths are relative to the copy's root, which is ""."""

    known: bool = True
    history: bool = False  # it looked into .git, whose HEAD, index and tags differ for every job
    paths: frozenset[str] = frozenset()  # opened, examined or looked for, with the folders above them
    listed: frozenset[str] = frozenset()  # folders
    relative: frozenset[str] = frozenset()  # paths whose starting folder the trace does not show
    examined: frozenset[str] = frozenset()  # files of which only the existence and the mode matter
    extensible: frozenset[str] = frozenset()  # listed folders to which files may be added all the same
    version_modules: frozenset[str] = frozenset()  # of which only the `_declarations` matter

    @property
    def reusable(self) -> bool:
        return self.known and not self.history

    def changed_by(self, differences: Differences, before: Tree, after: Tree) -> bool:
        """Whether the step might make something else of `after` than it made of `before`."""
        if not self.reusable:
            return True
        for path, (old, new) in differences.items():
            if redirects(path, (old, new)):
                return True
            if old and new and old.mode == new.mode:
                if path in self.examined:
                    continue
                if path in self.version_modules and _declare_the_same(before.read(path), after.read(path)):
                    continue
            if not (old and new):
                folder, name = posixpath.split(path)
                is_harmless = new and folder in self.extensible and name != "__init__.py"
                path = _outermost_missing(path, after if old else before)
                if posixpath.dirname(path) in self.listed and not is_harmless:
                    return True
            if self._has(path):
                return True
        return False

    def deleted_by(self, differences: Differences) -> bool:
        return any(new is None and (not self.known or self._has(path)) for path, (_, new) in differences.items())

    def is_relative(self, path: str) -> bool:
        """Whether one of the `relative` paths may be this one."""
        names = path.split("/")
        return any("/".join(names[start:]) in self.relative for start in range(len(names)))

    def _has(self, path: str) -> bool:
        return path in self.paths or self.is_relative(path)


UNKNOWN = Inputs(known=False)


def redirects(path: str, sides: Iterable[Entry | None]) -> bool:
    """Whether a change to this path may change what other paths lead to or hold."""
    return path.endswith(".gitattributes") or any(side and side.mode in (LINK, SUBMODULE) for side in sides)


class Tracer:
    """Traces scripts in one sandbox."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._scripts: list[str] = []
        self._file = f"/tmp/trace-{uuid.uuid4().hex}"
        [probe] = sandbox.run([Command(f"{self._traced('true')} && grep -q execve {self._file}")])
        self.works = probe.ok  # the image has strace, and the kernel allows it

    def wrap(self, script: str) -> str:
        self._scripts.append(script)
        return self._traced(script) if self.works else script

    def inputs(self, tree: Tree, written: list[str]) -> Inputs:
        """What the wrapped scripts read of `tree`, which is the commit in the copy, to make the `written` files."""
        _, trace = self._sandbox.read([self._file], MAX_TRACE_BYTES).get(self._file, (0, b""))
        if not self.works or not 0 < len(trace) <= MAX_TRACE_BYTES:
            return UNKNOWN
        reached, used = self._reached(trace), self._reached(_EXAMINING.sub(b"", trace))
        renamed = _in_copy(_named(b"\n".join(_RENAMED.findall(trace)), base=_COPY)[0])
        # Under another name, the files of a renamed folder would not be recognised.
        if reached is None or used is None or any(is_folder(tree.entry(path)) for path in renamed):
            return UNKNOWN

        inputs = Inputs(
            # A search for packages asks of every folder whether it is one.
            history=any(".git" in path.split("/")[:-1] for path in reached - {".git/__init__.py"}),
            # A change below an untracked folder would add that folder, so what is inside need not be kept.
            paths=frozenset(path for path in reached if is_folder(tree.entry(posixpath.dirname(path)))),
            listed=frozenset(path for path in _in_copy(map(_decode, _LISTED.findall(trace))) if tree.entry(path)),
            relative=frozenset(re.sub(r"^(\.\./)+", "", step) for path in _named(trace)[1] for step in _steps(path)),
        )
        return _relaxed(inputs, tree, used, written, self._scripts)

    def _reached(self, trace: bytes) -> set[str] | None:
        """The paths of the copy that these calls name or pass through."""
        absolute, relative = _named(trace)
        absolute |= set(map(_decode, set(_OPENED.findall(trace))))
        resolved = self._resolve(absolute | {f"{_COPY}/{path}" for path in relative})
        if resolved is None:
            return None
        # Every command is looked for in the folder of our wrapper for git.
        paths = (path for path in absolute | resolved if not path.startswith(GIT_SHIM_DIR))
        return _in_copy({step for path in paths for step in _steps(path)})

    def _traced(self, script: str) -> str:
        return f"{_STRACE} -o {self._file} /bin/sh -c {shlex.quote(script)}"

    def _resolve(self, paths: set[str]) -> set[str] | None:
        """Where the paths lead, through any links."""
        name = posixpath.basename(self._file)
        listing = "".join(f"{path}\0" for path in paths if path.startswith(_WRITABLE))
        self._sandbox.write(archive({name: File(REGULAR, os.fsencode(listing))}))
        script = f"xargs -0r realpath -mz -- < {name} > {self._file}; status=$?; rm {name}; exit $status"
        [outcome] = self._sandbox.run([Command(script, cwd=".")])
        _, resolved = self._sandbox.read([self._file], MAX_TRACE_BYTES).get(self._file, (0, b""))
        return set(os.fsdecode(resolved).split("\0")) if outcome.ok and len(resolved) <= MAX_TRACE_BYTES else None


def _relaxed(inputs: Inputs, tree: Tree, used: set[str], written: list[str], scripts: list[str]) -> Inputs:
    """Leave out what a Python installer looks at only to list the files of an sdist.

    Of a module that was never opened, neither the size nor the date matters. If the step made an editable install and
    nothing else, and no script of the project can have looked around, that goes for every file. Nor does a new file
    below the top folders matter then, unless it joins others that were read, such as licences. Nor do the functions
    of a module that was read for its version, and was neither run nor copied.
    """
    files = {path for path in inputs.paths if (entry := tree.entry(path)) and not is_folder(entry)}
    opened = {path for path in files if path in used or inputs.is_relative(path)}
    modules = {path for path in opened if path.endswith(_MODULES)}
    version_modules = _version_modules(modules, tree, used | inputs.relative, written, scripts)
    is_editable_install = (
        any(path.endswith(".dist-info/direct_url.json") for path in written)
        and all(map(_EDITABLE_INSTALL.fullmatch, written))
        and not any(_LOOKS_AROUND.search(tree.read(path)) for path in modules - version_modules)
    )
    if not is_editable_install:
        return inputs.model_copy(update={"examined": frozenset(p for p in files - opened if p.endswith(_MODULES))})
    with_data = {posixpath.dirname(path) for path in opened - modules}
    projects = {"", *(posixpath.dirname(path) for path in files if posixpath.basename(path) in _PACKAGING)}
    top_folders = {posixpath.join(project, top).rstrip("/") for project in projects for top in _TOP_FOLDERS}
    return inputs.model_copy(
        update={
            "examined": frozenset(files - opened),
            "extensible": inputs.listed.difference(top_folders, with_data),
            "version_modules": frozenset(version_modules),
        }
    )


def _version_modules(modules: set[str], tree: Tree, used: set[str], written: list[str], scripts: list[str]) -> set[str]:
    """Those of the opened modules that state a version, unless there is a sign that more was done than reading it."""
    imported = {_BYTECODE.sub(r"\1.py", path) for path in used if path.endswith(".pyc")}
    copied = set(map(posixpath.basename, written))  # as setuptools does with `scripts`
    found = {
        path
        for path in modules
        if (name := posixpath.basename(path)) not in (*_BUILD_SCRIPTS, *copied)
        and not any(name in script for script in scripts)
        and not any(f"/{path}".endswith(f"/{other}") for other in imported)
        and _STATES_A_VERSION.search(tree.read(path))
        and (name == "__init__.py" or not _IS_A_SCRIPT.search(tree.read(path)))
    }
    # Many a setup.py runs the version module with `exec`, which looks for no bytecode.
    return set() if any(_RUNS_A_FILE.search(tree.read(path)) for path in modules - found) else found


def _declare_the_same(old: bytes, new: bytes) -> bool:
    return _declarations(old) is not None and _declarations(old) == _declarations(new)


@functools.lru_cache(maxsize=8)
def _declarations(module: bytes) -> list[str | bytes] | None:
    """All that an installer can take from a module without calling its functions. None if that is not known.

    Some parse it, for its constants and its docstring, and others search its lines.
    """
    if len(module) > _MAX_MODULE_BYTES:
        return None
    try:
        statements = ast.parse(module).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # perhaps it only needs a newer Python than ours
        return None
    lines = (line for line in module.splitlines() if b"version" in line.lower() and b"=" in line)
    return [*map(ast.dump, filter(_may_declare, statements)), *lines]


def _may_declare(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return "version" in statement.name.lower()
    return not isinstance(statement, ast.Import | ast.ImportFrom) or "version" in ast.dump(statement).lower()


def _named(trace: bytes, base: str = "") -> tuple[set[str], set[str]]:
    """The absolute and the relative paths that the calls name. `base` stands in for a folder that is not shown."""
    paths = {posixpath.join(_decode(folder) or base, _decode(name)) for folder, name in set(_NAMED.findall(trace))}
    absolute = {path for path in paths if path.startswith("/")}
    return absolute, paths - absolute


def _decode(escaped: bytes) -> str:
    return os.fsdecode(codecs.decode(escaped, "unicode_escape").encode("latin-1"))


def _steps(path: str) -> Iterator[str]:
    """Each path that the kernel passes through on its way to this one."""
    return map(posixpath.normpath, accumulate(path.split("/"), "{}/{}".format))


def _in_copy(paths: Iterable[str]) -> set[str]:
    normal = map(posixpath.normpath, paths)
    return {path[len(_COPY) + 1 :] for path in normal if f"{path}/".startswith(f"{_COPY}/")}


def _outermost_missing(path: str, tree: Tree) -> str:
    """The highest folder that comes or goes with the file, given the tree that lacks it; or else the file."""
    return next((step for step in _steps(path) if not is_folder(tree.entry(step))), path)
