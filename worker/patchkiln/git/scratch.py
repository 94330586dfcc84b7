"""Ask git about files that are in no commit yet: their attributes, what `git add` would do, and binary patches.

Each answer takes a scratch repository and a process, so git is asked only about the paths that a rule might name.
"""

import os
import posixpath
import re
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import NamedTuple, Self

from patchkiln.errors import Fault
from patchkiln.git.process import Git, GitFailed, ScratchRepository, os_errors_as_faults, scratch_repository
from patchkiln.patch.errors import PatchError, one_line
from patchkiln.tree import EXECUTABLE, REGULAR, Entry, Tree

TIMEOUT = 60
ATTRIBUTES = ".gitattributes"
# Git's memory is limited, because a few bytes of a binary patch can stand for gigabytes.
_MEMORY_KIB = 1 << 20
_RAW_BYTES = "* -text -filter -ident !working-tree-encoding !eol\n"
# On Linux, `text` and `eol=lf` leave a blob as it is on its way out.
_CONVERTS = re.compile(r"\s(eol=crlf|ident\b|working-tree-encoding=|filter=lfs)")
_SHA256 = re.compile(rb"^index [0-9a-f]{64}\.\.", re.MULTILINE)


class _NamePattern(NamedTuple):
    """A pattern for a file's own name, which matches at least what one of git's patterns does."""

    glob: str
    # The plain text at its two ends, which spares most patterns from being compiled.
    start: str
    end: str

    @classmethod
    def of(cls, pattern: str) -> Self:
        # Quotes, escapes, macros and some classes mean something else to fnmatch.
        is_odd = re.search(r'["\\]|\[(attr]|\^|!?]|[^]]*[/\[])', pattern)
        glob = "*" if is_odd else pattern.rstrip("/").rpartition("/")[2]
        plain = re.split(r"[*?[\]]", glob)
        return cls(glob, plain[0], plain[-1])

    def may_match(self, name: str) -> bool:
        # To git, a `?` or a class is one byte.
        return (
            name.startswith(self.start)
            and name.endswith(self.end)
            and (not name.isascii() or fnmatchcase(name, self.glob))
        )


class RuleFiles:
    """A tree's .gitattributes or .gitignore files, read as they are needed. In doubt, a rule may name a path."""

    def __init__(self, tree: Tree, name: str, pattern_of: Callable[[str], str | None]) -> None:
        self._tree, self._name, self._pattern_of = tree, name, pattern_of
        self._patterns: dict[str, list[_NamePattern]] = {}
        self.files: dict[str, Entry] = {}  # those that were read so far

    def may_name(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        return any(pattern.may_match(name) for pattern in self._in_force(folder))

    @contextmanager
    def laid_out(self) -> Iterator[ScratchRepository]:
        """A scratch repository whose work tree holds the files that were read so far."""
        with os_errors_as_faults(), scratch_repository("sha1") as scratch:
            _write(scratch, {path: self._tree.read(path) for path in self.files})
            yield scratch

    def _in_force(self, folder: str) -> list[_NamePattern]:
        if folder not in self._patterns:
            inherited = self._in_force(posixpath.dirname(folder)) if folder else []
            self._patterns[folder] = inherited + self._read(posixpath.join(folder, self._name))
        return self._patterns[folder]

    def _read(self, path: str) -> list[_NamePattern]:
        entry = self._tree.entry(path)
        if entry is None or entry.mode not in (REGULAR, EXECUTABLE):
            return []
        self.files[path] = entry
        rules = os.fsdecode(self._tree.read(path)).removeprefix("\ufeff").split("\n")
        patterns = (self._pattern_of(rule) for rule in rules if rule.strip() and rule[0] != "#")
        return [_NamePattern.of(pattern) for pattern in patterns if pattern]


def attribute_rules(tree: Tree, wanted: re.Pattern[str] = _CONVERTS) -> RuleFiles:
    """By default, the rules that make a checked-out file differ from its blob."""
    return RuleFiles(tree, ATTRIBUTES, lambda rule: rule.split()[0] if wanted.search(rule) else None)


def having(tree: Tree, paths: Iterable[str], attribute: str, value: str | None = None) -> list[str]:
    """The paths for which the attribute has this value or, if none is given, any value."""
    rules = attribute_rules(tree, re.compile(rf"\s{attribute}={value or ''}"))
    likely = list(filter(rules.may_name, paths))
    if not likely:
        return []
    with rules.laid_out() as scratch:
        fields = split_at_nul(scratch.git("check-attr", "-z", "--stdin", attribute, input=nul_terminated(likely)))
    found = zip(fields[::3], fields[2::3], strict=True)
    return [path for path, given in found if (given == value if value else given not in ("unspecified", "unset"))]


def ignored(tree: Tree, paths: Iterable[str]) -> dict[str, str]:
    """The paths that the tree's .gitignore files exclude, each with the rule and where it stands."""
    rules = RuleFiles(tree, ".gitignore", lambda rule: None if rule[0] == "!" else rule.rstrip(" \r"))

    def may_exclude(path: str) -> bool:
        return bool(path) and (rules.may_name(path) or may_exclude(posixpath.dirname(path)))

    # With ./ in front, git cannot take a leading colon for the start of a pathspec's magic.
    likely = [f"./{path}" for path in paths if may_exclude(path)]
    if not likely:
        return {}
    with rules.laid_out() as scratch:
        done = _run(scratch, "check-ignore", "--no-index", "-v", "-z", "--stdin", input=nul_terminated(likely))
    if done.returncode > 1:
        raise GitFailed("check-ignore", done.stderr)
    fields = split_at_nul(done.stdout)
    found = zip(*(fields[column::4] for column in range(4)), strict=True)
    return {path[2:]: f"`{rule}` in {source}, line {line}" for source, line, rule, path in found if rule[0] != "!"}


def check_in(
    tree: Tree, files: Mapping[str, bytes], previous: Mapping[str, bytes], *, are_utf8: bool = False
) -> dict[str, bytes]:
    """The blobs that `git add` would store in the place of the `previous` ones. No filter is run.

    With `are_utf8`, the files are not in their `working-tree-encoding`.
    """
    rules = attribute_rules(tree, re.compile(r"\s(text|crlf|eol=|ident|working-tree-encoding=)"))
    likely = {
        path: data
        for path, data in files.items()
        if (not are_utf8 or b"\r\n" in data or b"$Id" in data) and rules.may_name(path)
    }
    if not likely:
        return dict(files)
    with rules.laid_out() as scratch:
        # Under `text=auto`, git keeps CRLF in a file whose blob already has it, so it must see that blob.
        _add(scratch, {path: previous[path] for path in likely if b"\r\n" in previous.get(path, b"")}, _RAW_BYTES)
        _add(scratch, likely, "* !working-tree-encoding\n" * are_utf8)
        return {**files, **_from_index(scratch, likely, _RAW_BYTES)}


def check_out(tree: Tree, blobs: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files that a checkout would make of these blobs. No filter is run."""
    rules = attribute_rules(tree)
    likely = {path: data for path, data in blobs.items() if rules.may_name(path)}
    if not likely:
        return dict(blobs)
    with rules.laid_out() as scratch:
        _add(scratch, likely, _RAW_BYTES)
        return {**blobs, **_from_index(scratch, likely, "")}


def apply_binary(patch: bytes, data: bytes | None) -> bytes:
    """`patch` is a binary diff's `index` line and all from `GIT binary patch` on. Git verifies both object ids."""
    header = b"diff --git a/file b/file\n" + b"new file mode 100644\n" * (data is None)
    with os_errors_as_faults(), scratch_repository("sha256" if _SHA256.match(patch) else "sha1") as scratch:
        _write(scratch, {} if data is None else {"file": data})
        env = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1", "GIT_DIR": str(scratch.git_dir)}
        command = ["sh", "-c", f"ulimit -v {_MEMORY_KIB} 2>/dev/null; exec git apply"]
        try:
            done = subprocess.run(
                command, input=header + patch, capture_output=True, cwd=scratch.work_tree, env=env, timeout=TIMEOUT
            )
        except subprocess.TimeoutExpired:
            raise PatchError(f"Its binary patch took more than {TIMEOUT} s to apply.") from None
        message = _first_error(done.stderr)
        if done.returncode not in (0, 1, 128) or b"No space left on device" in done.stderr:
            raise Fault(f"git apply ended with status {done.returncode}: {message}")
        if done.returncode:
            raise PatchError(f"Its binary patch does not apply: {message}")
        return (scratch.work_tree / "file").read_bytes()


def nul_terminated(paths: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{path}\0" for path in paths))


def split_at_nul(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def _write(scratch: ScratchRepository, files: Mapping[str, bytes]) -> None:
    for path, data in files.items():
        target = scratch.work_tree / path
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(data)


def _add(scratch: ScratchRepository, files: Mapping[str, bytes], overrides: str) -> None:
    if files:
        _write(scratch, files)
        _convert(scratch, files, overrides, "update-index", "--add")


def _from_index(scratch: ScratchRepository, files: Mapping[str, bytes], overrides: str) -> dict[str, bytes]:
    records = (record.partition("\t") for record in _convert(scratch, files, overrides, "checkout-index", "--temp"))
    return {path: (scratch.work_tree / name).read_bytes() for name, _, path in records}


def _convert(scratch: ScratchRepository, files: Mapping[str, bytes], overrides: str, *command: str) -> list[str]:
    """Run a command that converts these files, with `overrides` in force above the tree's attributes."""
    (scratch.git_dir / "info/attributes").write_text(overrides)
    done = _run(scratch, *command, "-z", "--stdin", input=nul_terminated(files))
    # A checkout that cannot encode a file says so, and still ends with status 0.
    for line in done.stderr.splitlines():
        if re.match(rb"(error|fatal): .*encod", line):
            named = [path for path in files if os.fsencode(f"'{path}'") in line]
            raise PatchError(f"It does not suit its `working-tree-encoding`: {_first_error(line)}.", named or [*files])
    if done.returncode:
        raise GitFailed(command[0], done.stderr)
    return split_at_nul(done.stdout)


def _run(scratch: ScratchRepository, *args: str, input: bytes) -> subprocess.CompletedProcess[bytes]:
    return Git(scratch.git_dir, cwd=scratch.work_tree).run(*args, input=input)


def _first_error(stderr: bytes) -> str:
    return one_line(re.sub(rb"^(error|fatal): ", b"", stderr.partition(b"\n")[0]), 400)
