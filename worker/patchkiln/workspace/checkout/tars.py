"""The two tars that make a sandbox's copy of a repository. Their members start with `repo/`.

A snapshot is a whole checkout of one commit, and is written once. A delta turns a snapshot into a job's candidate, at a
cost that follows the change. The copy's .git has a detached HEAD and what `history` chooses, but no remote or hook.

The root trees of commits are loose objects, and all else is packed. So git.sh can remove the root trees of the commits
that are no longer recent, and a check sees the same depth of history whatever the age of the snapshot.
"""

import io
import os
import posixpath
import subprocess
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from pathlib import Path
from tempfile import TemporaryFile
from threading import Lock
from typing import IO

from cachetools import LRUCache, cached

from patchkiln.errors import Fault
from patchkiln.git import trees
from patchkiln.git.formats import GitObject, index_file, is_folder, object_format, object_header, pack_files
from patchkiln.git.process import (
    as_lines,
    os_errors_as_faults,
    repository_config,
    scratch_repository,
)
from patchkiln.git.repository import Repository
from patchkiln.tree import EXECUTABLE, FOLDER, REGULAR, SUBMODULE, Entry, Tree
from patchkiln.workspace.checkout import history
from patchkiln.workspace.checkout.conversion import ATTRIBUTES, Attributes, check_path, converted
from patchkiln.workspace.checkout.external import open_submodule
from patchkiln_sandbox.api import REPO, ROOT
from patchkiln_sandbox.archive import Archive
from patchkiln_sandbox.storage import digest

GIT_SHIM_DIR = f"{ROOT}/{REPO}/.git/patchkiln/bin"
AGE = 10  # seconds by which a snapshot's files are backdated, so that whatever is built from them is newer
CHUNK = 1 << 20
CACHED_BYTES = 8 << 20  # of the objects that recent commits have added

# Our index knows each file's size and mtime, but not its inode or ctime. Old commits have no trees in the copy, so gc
# would fail.
CONFIG = """\
[core]
checkStat = minimal
trustCtime = false
[gc]
auto = 0
[maintenance]
auto = false
[submodule]
active = .
[filter "lfs"]
clean = sh .git/patchkiln/lfs-clean
"""


@os_errors_as_faults()
def write_snapshot(repository: Repository, commit: str, out: IO[bytes]) -> None:
    """Stream a tar of what a checkout of `commit` would be, with a .git whose HEAD is `commit`."""
    archive = Archive(out, int(time.time()) - AGE, REPO)
    archive.folder()
    _write_checkout(archive, repository, commit)
    archive.finish()


def _write_checkout(archive: Archive, repository: Repository, commit: str) -> None:
    entries = _list_tree(repository, commit)
    tracked = list(_write_files(archive, repository, commit, entries))

    git_dir = archive.inside(".git")
    _write_skeleton(git_dir, commit)
    # Git rereads files that are not older than the index.
    index = index_file(tracked, archive.mtime, object_format(commit))
    replace(git_dir, mtime=min(git_dir.mtime + 1, int(time.time()))).file("index", index)
    on_history = history.tags_on(repository, commit)
    _write_refs(git_dir, commit, on_history, {})
    if boundary := history.shallow_boundary(repository):
        git_dir.file("shallow", as_lines(boundary))
    tag_objects = history.tag_objects(on_history)
    tips = history.branches(repository, commit, None).values()
    history.record_sent(repository, commit, [*tag_objects, *tips])
    recent = history.with_files(repository, commit, tips)
    _write_root_trees(git_dir, repository, recent)
    _write_pack(git_dir, repository, commit, [*tag_objects, *_contents(repository, recent)])


def _contents(repository: Repository, commits: list[str]) -> list[str]:
    """All that is below these commits' root trees. A folder is listed even if it is the same as one of those."""
    roots = (repository.tree(commit).list("") for commit in commits)
    tops = {entry.oid for root in roots for entry in root.values() if entry.mode != SUBMODULE}
    return (
        repository.git("rev-list", "--objects", "--no-object-names", "--stdin", input=as_lines(tops)).decode().split()
    )


def _list_tree(repository: Repository, commit: str) -> dict[str, Entry]:
    """Every file and folder, each folder before its children."""
    entries: dict[str, Entry] = {}
    for record in os.fsdecode(repository.git("ls-tree", "-r", "-t", "-z", commit)).split("\0")[:-1]:
        details, _, path = record.partition("\t")
        mode, _, oid = details.split()
        check_path(path)
        # A link and a folder of one name, or a name with a slash in it, would have tar write through the link.
        folder = path.rpartition("/")[0]
        if path in entries or (folder and (folder not in entries or entries[folder].mode != FOLDER)):
            raise Fault(f"The tree of commit {commit} is malformed at {path!r}.", lasting=True)
        entries[path] = Entry(int(mode, 8), oid)
    return entries


def _write_files(
    archive: Archive, repository: Repository, commit: str, entries: Mapping[str, Entry]
) -> Iterator[tuple[str, Entry, int]]:
    """Write the work tree, and give each tracked path with its size."""
    with converted(repository, commit, entries) as on_host:
        plain = (e.oid for path, e in entries.items() if e.mode not in (FOLDER, SUBMODULE) and path not in on_host)
        with _blob_stream(repository, plain) as blobs:
            for path, entry in entries.items():
                if entry.mode == FOLDER:
                    archive.folder(path)
                elif entry.mode == SUBMODULE:
                    _write_submodule(archive, repository, commit, path, entry.oid)
                    yield path, entry, 0
                elif path in on_host:
                    yield path, entry, _write_host_file(archive, path, on_host[path], entry.mode)
                else:
                    size = blobs.readline().strip()
                    if not size.isdigit():
                        raise Fault(f"The content of {path} in commit {commit} cannot be read.")
                    archive.stream(path, entry.mode, int(size), _chunks(blobs, int(size)))
                    blobs.readline()
                    yield path, entry, int(size)


@contextmanager
def _blob_stream(repository: Repository, oids: Iterable[str]) -> Iterator[IO[bytes]]:
    with TemporaryFile() as wanted:
        wanted.write(as_lines(oids))
        wanted.seek(0)
        command = ("cat-file", "--batch=%(objectsize)", "--buffer")
        with repository.git_process(*command, stdin=wanted, stdout=subprocess.PIPE) as process:
            assert process.stdout
            yield process.stdout


def _write_pack(git_dir: Archive, repository: Repository, commit: str, oids: Iterable[str]) -> None:
    """One pack of `oids` and every commit, which `git describe` and `git log` need."""
    wanted = repository.git("rev-list", commit) + as_lines(oids)
    with scratch_repository(object_format(commit), objects_from=repository.git_dir) as scratch:
        packs = scratch.git_dir / "objects/pack"
        scratch.git("pack-objects", "--quiet", "--window=0", "--compression=1", str(packs / "pack"), input=wanted)
        for file in packs.iterdir():
            _write_host_file(git_dir, f"objects/pack/{file.name}", file)


def _write_skeleton(git_dir: Archive, commit: str) -> None:
    for folder in ("", "objects", "objects/pack", "refs", "patchkiln", "patchkiln/bin"):
        git_dir.folder(folder)
    git_dir.file("config", (repository_config(object_format(commit)) + CONFIG).encode())
    git_dir.file("patchkiln/bin/git", Path(__file__).with_name("git.sh").read_bytes(), EXECUTABLE)
    git_dir.file("patchkiln/lfs-clean", Path(__file__).with_name("lfs-clean.sh").read_bytes())


@dataclass(frozen=True)
class Delta:
    """Remove `delete`, then unpack `tar`. Both are relative to the sandbox's root."""

    tar: bytes
    delete: list[str]
    files: int  # how many tracked files are written or removed
    branch_tips: list[str]  # commits whose files the copy then holds


@os_errors_as_faults()
def delta(
    repository: Repository, snapshot: str, parent: str, commit: str, *, newer_than: float, branch: str | None = None
) -> Delta:
    """Turn the copy of `snapshot` into the files of `commit`, with the difference from `parent` staged.

    HEAD and the target `branch` are at `parent`.

    Written files are dated now, or in the whole second after `newer_than` if that is later, because build tools
    and Python's bytecode cache take a file with an old time to be unchanged.
    """
    out = io.BytesIO()
    archive = Archive(out, max(int(time.time()), int(newer_than) + 1), REPO)
    before, after = repository.tree(snapshot), repository.tree(commit)
    differences = repository.compare(snapshot, commit)
    written = {path: new for path, (_, new) in differences.items() if new}
    rules = tuple((path, new) for path, (_, new) in differences.items() if posixpath.basename(path) == ATTRIBUTES)
    if rules:
        converts = _under_new_attributes(repository, snapshot, commit, rules)
        written |= {path: entry for path, entry in converts.items() if path not in differences}
    for path in differences:
        check_path(path)

    folders = {folder for path in written for folder in _folders_above(path)}
    for folder in sorted(folders):
        if not is_folder(before.entry(folder)):
            archive.folder(folder)
    with converted(repository, commit, written) as on_host:
        for path, entry in written.items():
            if entry.mode == SUBMODULE:
                _write_submodule(archive, repository, commit, path, entry.oid)
            elif path in on_host:
                _write_host_file(archive, path, on_host[path], entry.mode)
            else:
                archive.file(path, repository.blob(entry.oid), entry.mode)

    branches = history.branches(repository, parent, branch)
    _update_git_dir(archive.inside(".git"), repository, snapshot, parent, commit, branches)
    archive.finish()
    delete = [f"{REPO}/{path}" for path in sorted(set(_paths_to_delete(after, differences)))]
    return Delta(out.getvalue(), delete, len(differences.keys() | written.keys()), list(branches.values()))


def _paths_to_delete(after: Tree, differences: trees.Differences) -> Iterator[str]:
    """Every changed path except a plain edit is deleted first, since a new path may hold what `prepare` left.

    A folder that the tree no longer has is deleted whole, or a stale __pycache__ would keep its package importable.
    """
    for path, sides in differences.items():
        if not all(side and side.mode in (REGULAR, EXECUTABLE) for side in sides):
            yield next((folder for folder in _folders_above(path) if not is_folder(after.entry(folder))), path)


# The answer depends on `commit` only through `changed`, so jobs that follow such a commit share one listing.
@cached(LRUCache(16), key=lambda repository, snapshot, _, changed: (repository, snapshot, changed), lock=Lock())
def _under_new_attributes(
    repository: Repository, snapshot: str, commit: str, changed: tuple[tuple[str, Entry | None], ...]
) -> dict[str, Entry]:
    """The snapshot's files that the changed .gitattributes files may check out differently."""
    scopes = tuple(path.removesuffix(ATTRIBUTES) for path, _ in changed)
    old, new = Attributes(repository.tree(snapshot)), Attributes(repository.tree(commit))
    return {
        path: entry
        for path, entry in _list_tree(repository, snapshot).items()
        if entry.mode in (REGULAR, EXECUTABLE)
        and path.startswith(scopes)
        and (old.may_convert(path) or new.may_convert(path))
    }


def _update_git_dir(
    git_dir: Archive, repository: Repository, snapshot: str, parent: str, commit: str, branches: Mapping[str, str]
) -> None:
    """Add the objects that the snapshot's .git lacks, and move its HEAD to `parent`."""
    objects = repository.objects
    boundary = history.shallow_boundary(repository)
    commits = history.commits_beyond(repository, snapshot, parent)
    on_history = history.tags_on(repository, snapshot, commits)
    sent = history.already_sent(repository, snapshot)
    recent = history.with_files(repository, parent, branches.values())
    # A branch may have forked long ago, and then it is a great deal to send the default branch's files.
    held = history.with_files(repository, snapshot, sent.intersection(branches.values()))
    new = [one for one in recent if one not in held]

    kinds = dict.fromkeys(commits, "commit")
    kinds |= dict.fromkeys(history.tag_objects(on_history) - sent, "tag")
    for kind, oid in trees.added_objects(objects, repository.tree_id(parent), repository.tree_id(commit)):
        kinds[oid] = kind
    pack = [GitObject(kind, objects.read(kind, oid), oid) for oid, kind in kinds.items()]
    pack += _old_files(repository, held, new)
    for name, data in pack_files(pack, object_format(parent)).items():
        git_dir.file(f"objects/pack/{name}", data)
    _write_root_trees(git_dir, repository, new)
    _write_refs(git_dir, parent, on_history, branches)
    if commits & boundary:
        git_dir.file("shallow", as_lines(boundary))

    # git.sh reads these.
    git_dir.file("patchkiln/to-stage", as_lines([repository.tree_id(commit)]))
    git_dir.file("patchkiln/trees-to-keep", _loose_names(repository, recent))
    edge = (one for one in recent if not set(history.parents(repository, one)).issubset(recent))
    git_dir.file("patchkiln/edge", as_lines(edge))


def _old_files(repository: Repository, held: list[str], new: list[str]) -> Iterator[GitObject]:
    """What the `new` commits hold and the `held` ones lack, but for root trees. Both lists are nearest first."""
    whole, last = set(held), held[0]
    for commit in reversed(new):
        base = next((one for one in history.parents(repository, commit) if one in whole), last)
        yield from _added(repository, base, commit)
        whole.add(last := commit)


def _size(objects: list[GitObject]) -> int:
    """Never under a 256th of the cache, which small commits would otherwise take ten thousand jobs to fill."""
    return max(sum(200 + len(item.data) for item in objects), CACHED_BYTES // 256)


# Every job sends the same few commits, until the snapshot is renewed.
@cached(LRUCache(CACHED_BYTES, _size), lock=Lock())
def _added(repository: Repository, old: str, new: str) -> list[GitObject]:
    added = trees.added_objects(repository.objects, repository.tree_id(old), repository.tree_id(new))
    return [GitObject(kind, repository.objects.read(kind, oid), oid) for kind, oid in islice(added, 1, None)]


def _folders_above(path: str) -> Iterator[str]:
    """From the top down, without the root."""
    return accumulate(path.split("/")[:-1], posixpath.join)


# What both tars use.


def _write_refs(git_dir: Archive, head: str, tags: Iterable[history.Tag], branches: Mapping[str, str]) -> None:
    """Scripts that are written for CI name a branch as `origin/main` as often as `main`."""
    refs = {f"{folder}/{name}": oid for folder in ("heads", "remotes/origin") for name, oid in branches.items()}
    refs |= {f"tags/{tag.name}": tag.oid for tag in tags}
    git_dir.file("HEAD", as_lines([head]))
    git_dir.file("packed-refs", as_lines(f"{oid} refs/{name}" for name, oid in refs.items()))


def _write_root_trees(git_dir: Archive, repository: Repository, commits: list[str]) -> None:
    """With a list of them, which stays beside those of the layers below."""
    if commits:
        for oid in {repository.tree_id(commit) for commit in commits}:
            git_dir.file(f"objects/{oid[:2]}/{oid[2:]}", _loose_tree(repository, oid))
        git_dir.file(f"patchkiln/trees-sent-{digest(commits)}", _loose_names(repository, commits))


@cached(LRUCache(CACHED_BYTES // 4, len), lock=Lock())
def _loose_tree(repository: Repository, oid: str) -> bytes:
    data = repository.objects.read("tree", oid)
    return zlib.compress(object_header("tree", data) + data, 0)


def _loose_names(repository: Repository, commits: list[str]) -> bytes:
    return as_lines([" ".join(f"{oid[:2]}/{oid[2:]}" for oid in map(repository.tree_id, commits))])


def _write_submodule(archive: Archive, repository: Repository, commit: str, path: str, oid: str) -> None:
    archive.folder(path)
    with open_submodule(repository, commit, path, oid) as module:
        if module:
            _write_checkout(archive.inside(path), module, oid)


def _write_host_file(archive: Archive, path: str, source: Path, mode: int = REGULAR) -> int:
    size = source.stat().st_size
    with source.open("rb") as stream:
        archive.stream(path, mode, size, _chunks(stream, size))
    return size


def _chunks(stream: IO[bytes], size: int) -> Iterable[bytes]:
    """Exactly the next `size` bytes."""
    while size:
        chunk = stream.read(min(size, CHUNK))
        if not chunk:
            raise Fault("A file ended early while the repository was being copied.")
        size -= len(chunk)
        yield chunk
