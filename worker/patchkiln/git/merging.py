"""Replaying a change on a branch that has moved, with no work tree."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from patchkiln.errors import PatchkilnError
from patchkiln.git.commit import COMMITTER, Signature, format_commit
from patchkiln.git.formats import GitObject, is_folder, new_object, object_format
from patchkiln.git.objects import Objects
from patchkiln.git.process import Git, GitFailed, scratch_repository
from patchkiln.git.scratch import having
from patchkiln.git.trees import CommitTree, as_changes, compare
from patchkiln.tree import SUBMODULE, Changes

SHOWN_FILES = 10
SHOWN_LINES = 60  # of each file
SHOWN_COLUMNS = 300
BASE, ONTO = b"1", b"2"  # git's stage numbers


class MergeConflict(PatchkilnError):
    def __init__(self, paths: list[str], text: str) -> None:
        super().__init__(text)
        self.paths, self.text = paths, text


def merge(objects: Objects, base: str, commit: str, onto: str) -> Changes:
    """The change from `base` to `commit`, as changes to `onto`. Git merges only where the two sides overlap."""
    before, ours, theirs = (CommitTree(objects, oid) for oid in (base, commit, onto))
    files = compare(objects, before.root.oid, ours.root.oid)
    if not _disjoint(files, before, ours, theirs):
        trees = before.root.oid, ours.root.oid, theirs.root.oid
        try:
            merged = _merge_trees(objects, *trees)
        except MergeConflict as conflict:
            # `union` is built into git and runs no code. The branch's attributes choose it, and not the batch's.
            if not (unions := having(theirs, conflict.paths, "merge", "union")):
                raise
            merged = _merge_trees(objects, *trees, unions)
        files = compare(objects, theirs.root.oid, merged)
    return as_changes(objects, files)


def _disjoint(paths: Iterable[str], before: CommitTree, ours: CommitTree, theirs: CommitTree) -> bool:
    """Whether the branch left the batch's files alone, and neither side removed a folder that the other changed."""
    folders: set[str] = set()
    for path in paths:
        if before.entry(path) != theirs.entry(path):
            return False
        folder = posixpath.dirname(path)
        while folder and folder not in folders:
            folders.add(folder)
            folder = posixpath.dirname(folder)
    return all(
        before.entry(folder) == theirs.entry(folder)
        or (is_folder(ours.entry(folder)) and is_folder(theirs.entry(folder)))
        for folder in folders
    )


def _merge_trees(objects: Objects, base: str, ours: str, theirs: str, unions: Sequence[str] = ()) -> str:
    # Before 2.40, `merge-tree` cannot be told the base. So we make up three commits whose only merge base is ours.
    root = _temporary_commit(base, None, "base")
    onto, batch = _temporary_commit(theirs, root.oid, "branch"), _temporary_commit(ours, root.oid, "batch")
    objects.write([root, onto, batch])
    with objects.cache.watching(), _merging_git(objects, unions, object_format(base)) as git:
        done = git.run("merge-tree", "--write-tree", "-z", onto.oid, batch.oid)
        if done.returncode not in (0, 1) or not done.stdout:
            raise GitFailed("merge-tree", done.stderr)
    listing, _, messages = done.stdout.partition(b"\0\0")
    tree, *entries = listing.split(b"\0")
    if done.returncode == 0:
        return tree.decode()

    stages: defaultdict[str, dict[bytes, str]] = defaultdict(dict)
    for entry in entries:
        fields, _, name = entry.partition(b"\t")
        mode, oid, stage = fields.split()
        stages[os.fsdecode(name)] |= {stage: oid.decode()} if int(mode, 8) != SUBMODULE else {}
    # Each message follows a field that names its kind, and only the message ends in a newline.
    reasons = [text.strip() for text in os.fsdecode(messages).split("\0") if re.match(r"(?s)CONFLICT.*\n$", text)]
    parts = reasons[:SHOWN_FILES]
    if len(reasons) > SHOWN_FILES:
        parts.append(f"... and {len(reasons) - SHOWN_FILES} more conflicts")
    for path, blobs in list(stages.items())[:SHOWN_FILES]:
        lines = _current_lines(objects, tree.decode(), path, blobs, onto.oid) if ONTO in blobs else ""
        if lines:
            parts.append(f"\n{path} now reads:\n{lines}")
    text = "\n".join(parts).replace(onto.oid, "the branch").replace(batch.oid, "the batch")
    # Git moves a file that a folder displaces to "NAME~SIDE".
    paths = sorted({path.removesuffix(f"~{onto.oid}").removesuffix(f"~{batch.oid}") for path in stages})
    raise MergeConflict(paths, os.fsencode(text).decode(errors="replace"))


@contextmanager
def _merging_git(objects: Objects, unions: Sequence[str], hash_name: str) -> Iterator[Git]:
    """The cache's own attributes allow no merge driver, so a union merge has a git dir of its own."""
    git = objects.cache.ready()
    if not unions:
        yield git
        return
    # A path is escaped twice: as a pattern, and then for the quotes around that.
    patterns = (os.fsencode(re.sub(r"[\\*?[]", r"\\\g<0>", f"/{path}")) for path in unions)
    quoted = (
        "".join(chr(byte) if bytes([byte]).isalnum() else f"\\{byte:03o}" for byte in pattern) for pattern in patterns
    )
    with scratch_repository(hash_name, attributes="".join(f'"{path}" merge=union\n' for path in quoted)) as scratch:
        yield Git(scratch.git_dir, env={"GIT_OBJECT_DIRECTORY": str(objects.cache.path / "objects")})


def _temporary_commit(tree: str, parent: str | None, message: str) -> GitObject:
    nobody = Signature(*COMMITTER, 0)
    return new_object("commit", format_commit(tree, parent, nobody, nobody, message), like=tree)


def _current_lines(objects: Objects, merged: str, path: str, blobs: dict[bytes, str], label: str) -> str:
    """The branch's numbered lines around each conflict; if git marked none, around each of the branch's changes."""
    data = objects.read("blob", blobs[ONTO])
    if b"\0" in data:
        return ""
    lines = data.decode(errors="replace").removesuffix("\n").split("\n")
    marked = _hunks(objects, f"{merged}:{path}", blobs[ONTO], holding=f"< {label}".encode())
    spans = marked or (_hunks(objects, blobs[BASE], blobs[ONTO]) if BASE in blobs else []) or [range(1, len(lines) + 1)]
    numbers = [number for span in spans for number in span]
    shown = [
        f"{number:>5}| {lines[number - 1][:SHOWN_COLUMNS].removesuffix(chr(13))}" for number in numbers[:SHOWN_LINES]
    ]
    if len(numbers) > SHOWN_LINES:
        shown.append(f"... and {len(numbers) - SHOWN_LINES} more lines")
    return "\n".join(shown)


def _hunks(objects: Objects, old: str, new: str, holding: bytes = b"") -> list[range]:
    """The lines of the blob `new` that each hunk of the difference covers."""
    hunks = objects.cache.ready().run("diff", old, new, "--").stdout.split(b"\n@@ ")[1:]
    spans = (re.match(rb"\S+ \+(\d+)(?:,(\d+))?", hunk) for hunk in hunks if holding in hunk)
    return [range(int(span[1]), int(span[1]) + int(span[2] or 1)) for span in spans if span]
