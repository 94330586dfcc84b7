"""Content that a repository only points to: submodules and Git LFS files.

The host fetches it with the repository's credentials, so a patch must not choose the address. Addresses are read from
commits that are already on a branch, and must be on the repository's own host.
"""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from patchkiln.errors import BadRequest, Fault
from patchkiln.git.formats import object_format
from patchkiln.git.process import GitFailed, as_lines, scratch_repository
from patchkiln.git.remote import FETCH_TIMEOUT
from patchkiln.git.repository import Repository
from patchkiln.git.transport import GitTransport, Source
from patchkiln.tree import EXECUTABLE, REGULAR
from patchkiln.workspace.checkout.history import real_git_dir

GITMODULES = ".gitmodules"
MAX_POINTER_BYTES = 1024
_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\s+oid sha256:([0-9a-f]{64})\s+size \d+\s*")
_SCP_LIKE = re.compile(r"(?:\w[\w.-]*@)?(\w[\w.-]*):(?![:-]|//)")


@contextmanager
def open_submodule(repository: Repository, commit: str, path: str, oid: str) -> Iterator[Repository | None]:
    """A repository that has commit `oid`, or None where a recursive clone would leave the folder empty."""
    modules = _published_settings(repository, commit, GITMODULES)
    name = _submodule_name(path, modules)
    if name is None and _submodule_name(path, _settings(repository, commit, GITMODULES)):
        raise Fault(f"Submodule {path} cannot be fetched until a commit on a branch names it in {GITMODULES}.", True)
    if name is None or modules.get(f"submodule.{name}.update") == "none":
        yield None
        return

    cause = "its URL is neither relative nor on the repository's own host, and no local copy of it is at hand"
    for source in _submodule_sources(repository, name, modules.get(f"submodule.{name}.url", "")):
        try:
            module = Repository(source, repository.git_dir / "submodules")
        except BadRequest as error:
            cause = str(error)
            continue
        with closing(module):
            if not module.has(oid):
                module.refresh()
            if module.has(oid):
                yield module
                return
        cause = f"{source.public_url} does not have commit {oid} on a branch or tag"
    raise Fault(f"Submodule {path} cannot be checked out: {cause}", lasting=True)


def _submodule_name(path: str, modules: Mapping[str, str]) -> str | None:
    keys = (key for key, value in modules.items() if key.endswith(".path") and value.rstrip("/") == path)
    return next((key.removeprefix("submodule.").removesuffix(".path") for key in keys), None)


def _submodule_sources(repository: Repository, name: str, url: str) -> Iterator[Source]:
    cloned = real_git_dir(repository) / f"modules/{name}"
    if ".." not in name.split("/") and cloned.is_dir():
        yield Source(str(cloned))
    if address := allowed_url(repository.source, url):
        yield replace(repository.source, url=address)


def lfs_contents(repository: Repository, commit: str, files: Mapping[str, Path]) -> dict[str, Path]:
    """The stored content for those of the checked-out `files` that are pointers, fetched if need be."""
    store = real_git_dir(repository) / "lfs"
    oids = {path: _lfs_object_id(file) for path, file in files.items()}
    found = {path: store / "objects" / oid[:2] / oid[2:4] / oid for path, oid in oids.items() if oid}
    missing = [path for path, content in found.items() if not content.is_file()]
    if missing and repository.source.path:
        raise Fault(f"The Git LFS content of {missing[0]} is not in the repository. Run `git lfs fetch` there.", True)
    if missing:
        _fetch_lfs(repository, commit, missing, store)
    return found


def _lfs_object_id(file: Path) -> str | None:
    pointer = file.stat().st_size < MAX_POINTER_BYTES and _POINTER.fullmatch(file.read_bytes())
    return pointer[1].decode() if pointer else None


def _fetch_lfs(repository: Repository, commit: str, paths: list[str], store: Path) -> None:
    if not shutil.which("git-lfs"):
        raise Fault(f"{paths[0]} is kept in Git LFS. Install git-lfs where Patchkiln runs.", lasting=True)
    options = ["-c", f"lfs.storage={store}", "-c", f"remote.origin.url={repository.source.public_url}"]
    options += ["-c", "lfs.transfer.maxRetries=1"]  # the default of 8 takes most of a minute, and we retry the job
    named = _published_settings(repository, commit, ".lfsconfig").get("lfs.url")
    if named:
        url = allowed_url(repository.source, named)
        if url is None:
            raise Fault(f"{paths[0]} cannot be fetched: .lfsconfig names another host than the repository's.", True)
        options += ["-c", f"lfs.url={Source(url).public_url}"]

    # git-lfs gets a tree that holds only the pointers, so it cannot read a .lfsconfig that a patch wrote.
    tree = repository.tree(commit)
    pointers = {entry.oid for entry in map(tree.entry, paths) if entry}
    with scratch_repository(object_format(commit), objects_from=repository.git_dir) as scratch:
        wanted = scratch.git("mktree", input=as_lines(f"100644 blob {oid}\t{oid}" for oid in pointers)).decode().strip()
        command = ("-C", str(scratch.work_tree), *options, "lfs", "fetch", "origin", wanted)
        done = GitTransport(repository.source, scratch.git_dir).run(*command, timeout=FETCH_TIMEOUT)
    if done.returncode:
        raise GitFailed(f"lfs fetch of {paths[0]}", done.stderr)


def _published_settings(repository: Repository, commit: str, path: str) -> dict[str, str]:
    """A file in git's config format, as the nearest ancestor of `commit` that is on a real branch has it."""
    ancestor: str | None = commit
    while ancestor and not repository.is_published(ancestor):
        ancestor = repository.parent(ancestor)
    return _settings(repository, ancestor, path) if ancestor else {}


def _settings(repository: Repository, commit: str, path: str) -> dict[str, str]:
    entry = repository.tree(commit).entry(path)
    if entry is None or entry.mode not in (REGULAR, EXECUTABLE):
        return {}
    listing = os.fsdecode(repository.git("config", "--no-includes", "--blob", entry.oid, "--list", "-z"))
    return {key: value for key, _, value in (record.partition("\n") for record in listing.split("\0")[:-1])}


def allowed_url(source: Source, url: str) -> str | None:
    """`url` in full, if it is relative to the repository's own or on the same host. No other gets the credentials."""
    if re.search(r"[\x00-\x20]", url):
        return None
    if url.startswith(("./", "../")):
        return _joined(source.url, url)
    ours, theirs = _server(source.url), _server(url)
    if ours is None or theirs is None or ours[1] != theirs[1]:
        return None
    if ours[0] != theirs[0]:
        # One host often serves both protocols, but only on their own ports, and a password never goes in the clear.
        return url if theirs[0] in ("https", "ssh") and theirs[2] is None else None
    if ours[2] != theirs[2]:
        return None
    if ours[0] == "ssh":
        return url
    return urlsplit(url)._replace(netloc=urlsplit(source.url).netloc).geturl()


def _server(url: str) -> tuple[str, str | None, int | None] | None:
    """The protocol, host and port. None for a local path or a helper transport."""
    if scp_like := _SCP_LIKE.match(url):
        return "ssh", scp_like[1].lower(), None
    try:
        parts = urlsplit(url)
        return (parts.scheme, parts.hostname, parts.port) if parts.scheme in ("http", "https", "ssh") else None
    except ValueError:
        return None


def _joined(base: str, relative: str) -> str | None:
    """Resolve a relative URL as git does, except that `..` may not climb past the host and so replace it."""
    server = re.match(r"\w+://[^/]*/|[^/]+:/?|/?", base)
    assert server
    segments = base[server.end() :].rstrip("/").split("/")
    for segment in relative.split("/"):
        if segment == ".." and not segments:
            return None
        if segment == "..":
            segments.pop()
        elif segment not in ("", "."):
            segments.append(segment)
    return server[0] + "/".join(segments)
