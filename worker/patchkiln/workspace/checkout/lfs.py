"""The content behind Git LFS pointers."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from patchkiln.errors import Fault
from patchkiln.git.process import GitFailed
from patchkiln.git.remote import FETCH_TIMEOUT
from patchkiln.git.repository import Repository
from patchkiln.git.transport import Source, Transport
from patchkiln.workspace.checkout.addresses import beside, published_settings
from patchkiln.workspace.checkout.dotgit import lines
from patchkiln.workspace.checkout.history import real_git_dir
from patchkiln.workspace.checkout.scratch import open_scratch

MAX_POINTER_BYTES = 1024
_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\s+oid sha256:([0-9a-f]{64})\s+size \d+\s*")


def contents(repository: Repository, commit: str, files: Mapping[str, Path]) -> dict[str, Path]:
    """The stored content for those of the checked-out `files` that are pointers, fetched if need be."""
    store = real_git_dir(repository) / "lfs"
    found = {
        path: store / "objects" / oid[:2] / oid[2:4] / oid for path, file in files.items() if (oid := _points_to(file))
    }
    missing = [path for path, content in found.items() if not content.is_file()]
    if missing and repository.source.path:
        raise Fault(f"The Git LFS content of {missing[0]} is not in the repository. Run `git lfs fetch` there.", True)
    if missing:
        _fetch(repository, commit, missing, store)
    return found


def _points_to(file: Path) -> str | None:
    pointer = file.stat().st_size < MAX_POINTER_BYTES and _POINTER.fullmatch(file.read_bytes())
    return pointer[1].decode() if pointer else None


def _fetch(repository: Repository, commit: str, paths: list[str], store: Path) -> None:
    if not shutil.which("git-lfs"):
        raise Fault(f"{paths[0]} is kept in Git LFS. Install git-lfs where Patchkiln runs.", lasting=True)
    options = ["-c", f"lfs.storage={store}", "-c", f"remote.origin.url={repository.source.public_url}"]
    options += ["-c", "lfs.transfer.maxRetries=1"]  # its own eight take most of a minute, and the job is retried
    if named := published_settings(repository, commit, ".lfsconfig").get("lfs.url"):
        url = beside(repository.source, named)
        if url is None:
            raise Fault(f"{paths[0]} cannot be fetched: .lfsconfig names another host than the repository's.", True)
        options += ["-c", f"lfs.url={Source(url).public_url}"]

    # git-lfs is shown a tree of the pointers alone, so that it can find no .lfsconfig of its own accord.
    tree = repository.tree(commit)
    pointers = {entry.oid for path in paths if (entry := tree.entry(path))}
    with open_scratch(repository, commit) as scratch:
        wanted = scratch.git("mktree", input=lines(f"100644 blob {oid}\t{oid}" for oid in pointers)).decode().strip()
        command = ("-C", str(scratch.work_tree), *options, "lfs", "fetch", "origin", wanted)
        done = Transport(repository.source, scratch.git_dir).run(*command, timeout=FETCH_TIMEOUT)
    if done.returncode:
        raise GitFailed(f"lfs fetch of {paths[0]}", done.stderr)
