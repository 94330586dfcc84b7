"""Apply a unified diff with `git apply`, in a scratch folder that holds only the files that it names."""

import os
import re
import stat
import subprocess
from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path

from patchkiln.errors import Fault
from patchkiln.git.process import ScratchRepository, scratch_repository
from patchkiln.patch.errors import PatchError, abridged, one_line, quote
from patchkiln.patch.paths import clean_path
from patchkiln.tree import EXECUTABLE, FOLDER, LINK, REGULAR, SUBMODULE, Changes, File, Tree

TIMEOUT = 60
MAX_MAILS = 1000
# Git's memory is limited, because a few bytes of a binary diff can stand for gigabytes.
_MEMORY_KIB = 1 << 20
_RAW_BYTES = "* -text -filter -ident -working-tree-encoding !eol\n"

_MAIL = re.compile(rb"^From [0-9a-f]{40,64} Mon Sep 17 00:00:00 2001\n", re.MULTILINE)
_FIRST_HEADER = re.compile(rb"^(?:diff --git |--- .*\n\+\+\+ ).*\n", re.MULTILINE)
_GIT_HEADER = re.compile(rb"^diff --git (.*)", re.MULTILINE)
_NAMES = re.compile(rb'^--- "?([^\t\n]*)(?:\t.*)?\n\+\+\+ "?([^\t\n]*)(?:\t.*)?\n@@ ', re.MULTILINE)
_SHA256 = re.compile(rb"^index [0-9a-f]{64}\.\.", re.MULTILINE)
_GITLINK = re.compile(rb"^(?:(?:old|new|new file|deleted file) mode|index \S+) 160000$", re.MULTILINE)
_NO_CONTENT = re.compile(rb"^(?:Only in .*|Binary files .* differ|Submodule \S+ [0-9a-f]+\.\..*)$", re.MULTILINE)


def apply_unified(diff: bytes, tree: Tree) -> Changes:
    """What the diff, or the series of mails, changes in `tree`."""
    patches = _patches(diff)
    whole = b"".join(patches)
    # A binary diff is checked against the object ids in its header, so the hash function must match.
    with scratch_repository("sha256" if _SHA256.search(whole) else "sha1", attributes=_RAW_BYTES) as scratch:
        applier = _Applier(scratch, whole)
        paths = applier.paths(whole)
        before: dict[str, File] = {}
        for path in paths:
            entry = tree.entry(path)
            if entry and entry.mode not in (FOLDER, SUBMODULE):
                before[path] = File(entry.mode, tree.read(path))
        applier.write(before)
        try:
            # One at a time: given them all at once, git revives a file that one mail edits and the next deletes.
            for patch in patches:
                applier.apply(patch)
        except PatchError as error:
            raise PatchError(f"{error}{_line_end_advice(whole, before)}", paths) from None
        after = dict(applier.read())
    return {path: after.get(path) for path in sorted(before.keys() | after) if after.get(path) != before.get(path)}


def _patches(diff: bytes) -> list[bytes]:
    diff = diff.removeprefix(BOM_UTF8)
    # Git and diff end their own headers in LF even for CRLF files, so a CR there was added when the diff was saved.
    header = _FIRST_HEADER.search(diff)
    if header and header[0].endswith(b"\r\n"):
        diff = diff.replace(b"\r\n", b"\n")
    if not diff.endswith(b"\n"):
        diff += b"\n"
    patches = []
    for number, part in enumerate(_MAIL.split(diff)):
        # A mail's message may quote a plain diff above the real one.
        header = (_GIT_HEADER.search(part) if number else None) or _FIRST_HEADER.search(part)
        patch = part[header.start() :] if header else b""
        if gap := _NO_CONTENT.search(patch if number else part):
            raise PatchError(
                f"The diff names a change without its content: {quote(gap[0])}. Use `git diff --binary` or `diff -ruN`."
            )
        if _GITLINK.search(patch):
            raise PatchError("The diff changes a submodule, which a patch cannot do.")
        if patch:
            patches.append(patch)
    if not patches:
        raise PatchError("The diff has no file headers: expected `diff --git`, or `--- OLD` and `+++ NEW`.")
    if len(patches) > MAX_MAILS:
        raise PatchError(f"The series has more than {MAX_MAILS} mails. Send it as one diff.")
    return patches


def _has_prefixes(diff: bytes) -> bool:
    """Whether each name starts with a folder to drop, as in `a/x b/x` and `old/x new/x`, but not `x.orig x`."""
    if headers := _GIT_HEADER.findall(diff):
        return not any(names[: len(names) // 2] == names[len(names) // 2 + 1 :] for names in headers)
    for old, new in _NAMES.findall(diff):
        (old_top, _, old_rest), (new_top, _, new_rest) = old.partition(b"/"), new.partition(b"/")
        usual = old.startswith((b"a/", b"./", b"/dev/null")) and new.startswith((b"b/", b"./", b"/dev/null"))
        if not usual and not (old_top != new_top and old_rest and old_rest == new_rest):
            return False
    return True


def _line_end_advice(diff: bytes, files: dict[str, File]) -> str:
    crlf = [path for path, file in files.items() if b"\r\n" in file.data and b"\0" not in file.data]
    if not crlf or b"\r\n" in diff:
        return ""
    return f"\n{one_line(crlf[0])} has CRLF line ends and the diff does not. Save it with `git diff --output=FILE`."


class _Applier:
    """Runs `git apply` in a scratch repository, and moves files into and out of its work tree."""

    def __init__(self, scratch: ScratchRepository, diff: bytes) -> None:
        self._work = scratch.work_tree
        self._strip = "-p1" if _has_prefixes(diff) else "-p0"
        self._env = {
            "PATH": os.environ.get("PATH", os.defpath),
            "LC_ALL": "C",
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_DIR": str(scratch.git_dir),
            "GIT_WORK_TREE": str(self._work),
        }

    def paths(self, diff: bytes) -> list[str]:
        """Every path that the diff names. Git lists a rename's new name, so the reversed diff gives the old one."""
        forward, backward = (
            [row.split(b"\t", 2) for row in self.apply(diff, "--numstat", "-z", *reverse).split(b"\0")[:-1]]
            for reverse in ([], ["--reverse"])
        )
        # Git passes over lines beyond the count in a hunk's header as if they were prose.
        counted = sum(int(added) + int(removed) for added, removed, _ in forward if added != b"-")
        headers = 2 * len(_NAMES.findall(diff)) + diff.count(b"\n-- \n") - diff.startswith(b"-")
        if diff.count(b"\n+") + diff.count(b"\n-") - headers > counted:
            raise PatchError(
                "The diff has `+` or `-` lines outside its hunks. Check the line counts in each `@@` line."
            )
        return list(dict.fromkeys(clean_path(os.fsdecode(row[2])) for row in forward + backward))

    def apply(self, diff: bytes, *options: str) -> bytes:
        command = ["git", "apply", "--whitespace=nowarn", self._strip, *options]
        if b"\n " not in diff:  # without this, git puts the additions of a diff with no context at the end of the file
            command.append("--unidiff-zero")
        limited = ["sh", "-c", f'ulimit -v {_MEMORY_KIB} 2>/dev/null; exec "$@"', "sh", *command]
        try:
            done = subprocess.run(
                limited, input=diff, capture_output=True, cwd=self._work, env=self._env, timeout=TIMEOUT
            )
        except subprocess.TimeoutExpired:
            raise PatchError(f"The diff took more than {TIMEOUT} s to apply.") from None
        lines = [one_line(line.removeprefix(b"error: ")) for line in done.stderr.splitlines()]
        message = "\n".join(abridged(lines, "lines"))
        if done.returncode not in (0, 1, 128) or (done.returncode and "No space left on device" in message):
            raise Fault(f"git apply ended with status {done.returncode}: {message}")
        if done.returncode:
            raise PatchError(f"The diff does not apply:\n{message}")
        return done.stdout

    def write(self, files: dict[str, File]) -> None:
        # These come from one tree, so none of them lies below a link among them.
        for path, file in files.items():
            target = self._work / path
            target.parent.mkdir(parents=True, exist_ok=True)
            if file.mode == LINK:
                target.symlink_to(os.fsdecode(file.data))
            else:
                target.write_bytes(file.data)
                target.chmod(stat.S_IMODE(file.mode))

    def read(self) -> Iterator[tuple[str, File]]:
        for folder, subfolders, names in os.walk(self._work):
            for place in (Path(folder, name) for name in subfolders + names):
                path, mode = place.relative_to(self._work).as_posix(), place.lstat().st_mode
                if stat.S_ISLNK(mode):
                    yield path, File(LINK, os.readlink(bytes(place)))  # noqa: PTH115 (Path would tidy the target)
                elif stat.S_ISREG(mode):
                    yield path, File(EXECUTABLE if mode & stat.S_IXUSR else REGULAR, place.read_bytes())
