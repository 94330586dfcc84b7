"""Between a blob and the file that a checkout holds: line endings, `ident`, encodings and Git LFS."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from patchkiln.errors import Fault
from patchkiln.git.formats import object_format
from patchkiln.git.process import scratch_repository
from patchkiln.git.repository import Repository
from patchkiln.git.scratch import ATTRIBUTES as ATTRIBUTES
from patchkiln.git.scratch import attribute_rules, check_in, having, nul_terminated, split_at_nul
from patchkiln.git.trees import is_storable
from patchkiln.patch.errors import PatchError
from patchkiln.tree import EXECUTABLE, LINK, REGULAR, Entry, File, Tree
from patchkiln.workspace.checkout.external import lfs_contents


class Attributes:
    """Says which files of a tree a checkout might convert, so that git need not be started for the others."""

    def __init__(self, tree: Tree) -> None:
        self.may_convert = attribute_rules(tree).may_name


@contextmanager
def converted(repository: Repository, commit: str, entries: Mapping[str, Entry]) -> Iterator[dict[str, Path]]:
    """Files on the host with the checked-out content of those entries that may differ from their blobs."""
    tree = repository.tree(commit)
    rules = attribute_rules(tree)
    convertible = {
        path: entry for path, entry in entries.items() if entry.mode in (REGULAR, EXECUTABLE) and rules.may_name(path)
    }
    if not convertible:
        yield {}
        return
    with scratch_repository(object_format(commit), objects_from=repository.git_dir) as scratch:
        staged = (f"{entry.mode:o} {entry.oid}\t{path}" for path, entry in (rules.files | convertible).items())
        scratch.git("update-index", "-z", "--index-info", input=nul_terminated(staged))
        listing = scratch.git("checkout-index", "--temp", "-z", "--stdin", input=nul_terminated(convertible))
        records = (record.partition("\t") for record in split_at_nul(listing))
        files = {path: scratch.work_tree / name for name, _, path in records}
        in_lfs = having(tree, files, "filter", "lfs")
        yield files | lfs_contents(repository, commit, {path: files[path] for path in in_lfs})


def checked_out(repository: Repository, commit: str, path: str) -> File | None:
    """The bytes and mode that the copy holds for a tracked file or link, or None when there is none at `path`."""
    entry = repository.tree(commit).entry(path)
    if entry is None or entry.mode not in (REGULAR, EXECUTABLE, LINK):
        return None
    with converted(repository, commit, {path: entry}) as files:
        return File(entry.mode, files[path].read_bytes() if files else repository.blob(entry.oid))


def checked_in(repository: Repository, commit: str, path: str, file: File) -> File:
    """What `git add` would store for a file of the copy."""
    check_path(path)
    tree = repository.tree(commit)
    if file.mode == LINK or not (b"\r" in file.data or attribute_rules(tree).may_name(path)):
        return file
    original = checked_out(repository, commit, path)
    previous = {path: tree.read(path)} if original else {}
    if original and original.data == file.data:
        return File(file.mode, previous[path])
    if having(tree, [path], "filter", "lfs"):
        raise Fault(f"{path} is kept in Git LFS, and new LFS content cannot be committed.", lasting=True)
    try:
        return File(file.mode, check_in(tree, {path: file.data}, previous)[path])
    except PatchError as error:
        raise Fault(f"{path}: {error}", lasting=True) from None


def check_path(path: str) -> None:
    """Refuse what git refuses to check out. Anyone who can push can put such a name in a tree."""
    if not is_storable(path):
        raise Fault(f"The commit holds {path!r}, which git does not allow in a checkout.", lasting=True)
