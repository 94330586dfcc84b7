"""Learning what a step read from the copy, so that what it made is reused only while all of that is unchanged.

The step runs under strace, which also shows a file that was only looked for. Access times would not: they miss
`stat`, and on an overlay even `cp`. Whatever keeps the trace from being whole makes the inputs unknown.
"""

import codecs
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
from patchkiln_sandbox.api import HOME, REPO, ROOT, Command, Sandbox
from patchkiln_sandbox.archive import archive

MAX_TRACE_BYTES = 128 << 20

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
_COPY = f"{ROOT}/{REPO}"
_WRITABLE = (f"{ROOT}/", "/tmp/", f"{HOME}/")  # where a step can make a link into the copy


class Inputs(Model):
    """Paths are relative to the copy's root, which is ""."""

    known: bool = True
    history: bool = False  # it looked into .git, whose HEAD, index and tags differ for every job
    paths: frozenset[str] = frozenset()  # opened, examined or looked for, with the folders above them
    listed: frozenset[str] = frozenset()  # folders
    relative: frozenset[str] = frozenset()  # paths whose starting folder the trace does not show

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
            if not (old and new):
                path = _outermost_missing(path, after if old else before)
                if posixpath.dirname(path) in self.listed:
                    return True
            if self._has(path):
                return True
        return False

    def deleted_by(self, differences: Differences) -> bool:
        return any(new is None and (not self.known or self._has(path)) for path, (_, new) in differences.items())

    def _has(self, path: str) -> bool:
        names = path.split("/")
        return path in self.paths or any("/".join(names[start:]) in self.relative for start in range(len(names)))


UNKNOWN = Inputs(known=False)


def redirects(path: str, sides: Iterable[Entry | None]) -> bool:
    """Whether a change to this path may change what other paths lead to or hold."""
    return path.endswith(".gitattributes") or any(side and side.mode in (LINK, SUBMODULE) for side in sides)


class Tracer:
    """Traces scripts in one sandbox."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._file = f"/tmp/trace-{uuid.uuid4().hex}"
        [probe] = sandbox.run([Command(f"{self._traced('true')} && grep -q execve {self._file}")])
        self.works = probe.ok  # the image has strace, and the kernel allows it

    def wrap(self, script: str) -> str:
        return self._traced(script) if self.works else script

    def inputs(self, tree: Tree) -> Inputs:
        """What the wrapped scripts read of `tree`, which is the commit in the copy."""
        _, trace = self._sandbox.read([self._file], MAX_TRACE_BYTES).get(self._file, (0, b""))
        if not self.works or not 0 < len(trace) <= MAX_TRACE_BYTES:
            return UNKNOWN
        absolute, relative = _named(trace)
        absolute |= set(map(_decode, set(_OPENED.findall(trace))))
        resolved = self._resolve(absolute | {f"{_COPY}/{path}" for path in relative})
        renamed = _in_copy(_named(b"\n".join(_RENAMED.findall(trace)), base=_COPY)[0])
        # Under another name, the files of a renamed folder would not be recognised.
        if resolved is None or any(is_folder(tree.entry(path)) for path in renamed):
            return UNKNOWN

        # Every command is looked for in the folder of our wrapper for git.
        steps = (step for path in absolute | resolved if not path.startswith(GIT_SHIM_DIR) for step in _steps(path))
        paths = _in_copy(set(steps))
        return Inputs(
            history=any(".git" in path.split("/")[:-1] for path in paths),
            # A change below an untracked folder would add that folder, so what is inside need not be kept.
            paths=frozenset(path for path in paths if is_folder(tree.entry(posixpath.dirname(path)))),
            listed=frozenset(path for path in _in_copy(map(_decode, _LISTED.findall(trace))) if tree.entry(path)),
            relative=frozenset(re.sub(r"^(\.\./)+", "", step) for path in relative for step in _steps(path)),
        )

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
