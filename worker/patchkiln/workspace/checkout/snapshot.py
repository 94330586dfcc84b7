"""A whole checkout of one commit."""

import os
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from patchkiln.errors import Fault
from patchkiln.git.process import os_errors_as_faults
from patchkiln.git.repository import Repository
from patchkiln.tree import FOLDER, REGULAR, SUBMODULE, Entry
from patchkiln.workspace.checkout import dotgit, history, tags
from patchkiln.workspace.checkout.archive import check_path, chunks
from patchkiln.workspace.checkout.conversion import converted
from patchkiln.workspace.checkout.formats import index_file, object_format
from patchkiln.workspace.checkout.scratch import open_scratch
from patchkiln.workspace.checkout.submodules import open_submodule
from patchkiln_sandbox.api import REPO
from patchkiln_sandbox.archive import Archive

AGE = 10  # seconds, so that whatever is built from a snapshot is newer than its files


@os_errors_as_faults()
def write_snapshot(repository: Repository, commit: str, out: IO[bytes]) -> None:
    """Stream a tar of what a checkout of `commit` would be, with a .git whose HEAD is `commit`."""
    archive = Archive(out, int(time.time()) - AGE, REPO)
    archive.folder()
    _write_checkout(archive, repository, commit)
    archive.finish()


def write_submodule(archive: Archive, repository: Repository, commit: str, path: str, oid: str) -> None:
    archive.folder(path)
    with open_submodule(repository, commit, path, oid) as module:
        if module:
            _write_checkout(archive.inside(path), module, oid)


def write_host_file(archive: Archive, path: str, source: Path, mode: int = REGULAR) -> int:
    size = source.stat().st_size
    with source.open("rb") as stream:
        archive.stream(path, mode, size, chunks(stream, size))
    return size


def list_tree(repository: Repository, commit: str) -> dict[str, Entry]:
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


def _write_checkout(archive: Archive, repository: Repository, commit: str) -> None:
    entries = list_tree(repository, commit)
    tracked = list(_write_files(archive, repository, commit, entries))

    git_dir = archive.inside(".git")
    dotgit.write_skeleton(git_dir, commit)
    # Git rereads files that are not older than the index.
    index = index_file(tracked, archive.mtime, object_format(commit))
    replace(git_dir, mtime=min(git_dir.mtime + 1, int(time.time()))).file("index", index)
    on_history = tags.tags_on(repository, commit)
    dotgit.write_refs(git_dir, commit, {tag.name: tag.oid for tag in on_history})
    if boundary := history.shallow_boundary(repository):
        git_dir.file("shallow", dotgit.lines(boundary))
    tag_objects = tags.tag_objects(on_history)
    tags.note_held(repository, commit, tag_objects)
    contents = (entry.oid for entry in entries.values() if entry.mode != SUBMODULE)
    _write_pack(git_dir, repository, commit, [*tag_objects, repository.tree_id(commit), *contents])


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
                    write_submodule(archive, repository, commit, path, entry.oid)
                    yield path, entry, 0
                elif path in on_host:
                    yield path, entry, write_host_file(archive, path, on_host[path], entry.mode)
                else:
                    size = blobs.readline().strip()
                    if not size.isdigit():
                        raise Fault(f"The content of {path} in commit {commit} cannot be read.")
                    archive.stream(path, entry.mode, int(size), chunks(blobs, int(size)))
                    blobs.readline()
                    yield path, entry, int(size)


@contextmanager
def _blob_stream(repository: Repository, oids: Iterable[str]) -> Iterator[IO[bytes]]:
    with TemporaryFile() as wanted:
        wanted.write(dotgit.lines(oids))
        wanted.seek(0)
        command = ("cat-file", "--batch=%(objectsize)", "--buffer")
        with repository.git_process(*command, stdin=wanted, stdout=subprocess.PIPE) as process:
            assert process.stdout
            yield process.stdout


def _write_pack(git_dir: Archive, repository: Repository, commit: str, oids: Iterable[str]) -> None:
    """One pack of `oids` and every commit, which `git describe` and `git log` need. Old trees and blobs stay out."""
    wanted = repository.git("rev-list", commit) + dotgit.lines(oids)
    with open_scratch(repository, commit) as scratch:
        packs = scratch.git_dir / "objects/pack"
        scratch.git("pack-objects", "--quiet", "--window=0", "--compression=1", str(packs / "pack"), input=wanted)
        for file in packs.iterdir():
            write_host_file(git_dir, f"objects/pack/{file.name}", file)
