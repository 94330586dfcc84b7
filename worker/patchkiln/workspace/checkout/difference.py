"""What turns the copy of a snapshot into the copy of a candidate, at a cost that follows the change."""

import io
import posixpath
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from threading import Lock

from cachetools import LRUCache, cached

from patchkiln.git import trees
from patchkiln.git.folder import is_folder
from patchkiln.git.process import os_errors_as_faults
from patchkiln.git.repository import Repository
from patchkiln.tree import EXECUTABLE, REGULAR, SUBMODULE, Entry, Tree
from patchkiln.workspace.checkout import dotgit, formats, history, tags
from patchkiln.workspace.checkout.archive import check_path
from patchkiln.workspace.checkout.attributes import ATTRIBUTES, Attributes
from patchkiln.workspace.checkout.conversion import converted
from patchkiln.workspace.checkout.snapshot import list_tree, write_host_file, write_submodule
from patchkiln_sandbox.api import REPO
from patchkiln_sandbox.archive import Archive


@dataclass(frozen=True)
class Delta:
    """Remove `delete`, then unpack `tar`. Both are relative to the sandbox's root."""

    tar: bytes
    delete: list[str]
    files: int  # how many tracked files are written or removed


@os_errors_as_faults()
def delta(repository: Repository, snapshot: str, parent: str, commit: str, *, newer_than: float) -> Delta:
    """Turn the copy of `snapshot` into the files of `commit`, with HEAD at `parent` and the difference staged.

    Written files are dated now, or in the whole second after `newer_than` if that is later, because build tools
    and Python's bytecode cache take a file with an old time to be unchanged.
    """
    out = io.BytesIO()
    archive = Archive(out, max(int(time.time()), int(newer_than) + 1), REPO)
    before, after = repository.tree(snapshot), repository.tree(commit)
    differences = repository.compare(snapshot, commit)
    written = {path: new for path, (_, new) in differences.items() if new}
    if rules := tuple((path, new) for path, (_, new) in differences.items() if posixpath.basename(path) == ATTRIBUTES):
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
                write_submodule(archive, repository, commit, path, entry.oid)
            elif path in on_host:
                write_host_file(archive, path, on_host[path], entry.mode)
            else:
                archive.file(path, repository.blob(entry.oid), entry.mode)

    _write_git_dir(archive.inside(".git"), repository, snapshot, parent, commit)
    archive.finish()
    delete = [f"{REPO}/{path}" for path in sorted(set(_in_the_way(after, differences)))]
    return Delta(out.getvalue(), delete, len(differences.keys() | written.keys()))


def _in_the_way(after: Tree, differences: trees.Differences) -> Iterator[str]:
    """All but plain edits are cleared first: a new path may hold something that `prepare` left.

    A folder that the tree no longer has goes whole, or a stale __pycache__ would keep its package importable.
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
        for path, entry in list_tree(repository, snapshot).items()
        if entry.mode in (REGULAR, EXECUTABLE)
        and path.startswith(scopes)
        and (old.may_convert(path) or new.may_convert(path))
    }


def _write_git_dir(git_dir: Archive, repository: Repository, snapshot: str, parent: str, commit: str) -> None:
    objects = repository.objects
    boundary = history.shallow_boundary(repository)
    commits = history.commits_beyond(objects, snapshot, parent, boundary)
    on_history = tags.tags_on(repository, snapshot, commits)
    kinds = dict.fromkeys(commits, "commit")
    kinds |= dict.fromkeys(tags.tag_objects(on_history) - tags.held(repository, snapshot), "tag")
    for old, new in ((snapshot, parent), (parent, commit)):
        for _, _, entry in trees.differences(objects, repository.tree_id(old), repository.tree_id(new)):
            if entry and entry.mode != SUBMODULE:
                kinds[entry.oid] = "tree" if is_folder(entry) else "blob"

    pack = {oid: formats.packed(kind, objects.read(kind, oid)) for oid, kind in kinds.items()}
    for name, data in formats.pack_files(pack, formats.object_format(parent)).items():
        git_dir.file(f"objects/pack/{name}", data)
    dotgit.write_refs(git_dir, parent, {tag.name: tag.oid for tag in on_history})
    if commits & boundary:
        git_dir.file("shallow", dotgit.lines(boundary))
    dotgit.stage_on_first_use(git_dir, repository.tree_id(commit))


def _folders_above(path: str) -> Iterator[str]:
    """From the top down, without the root."""
    return accumulate(path.split("/")[:-1], posixpath.join)
