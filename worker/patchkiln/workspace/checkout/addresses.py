"""Where the host may go for content that a repository only points to. A patch never chooses."""

import os
import re
from urllib.parse import urlsplit

from patchkiln.git.repository import Repository
from patchkiln.git.transport import Source
from patchkiln.tree import EXECUTABLE, REGULAR

_SCP_LIKE = re.compile(r"(?:\w[\w.-]*@)?(\w[\w.-]*):(?![:-]|//)")


def published_settings(repository: Repository, commit: str, path: str) -> dict[str, str]:
    """A file in git's config format, as the nearest ancestor of `commit` that is on a real branch has it."""
    ancestor: str | None = commit
    while ancestor and not repository.is_published(ancestor):
        ancestor = repository.parent(ancestor)
    return settings(repository, ancestor, path) if ancestor else {}


def settings(repository: Repository, commit: str, path: str) -> dict[str, str]:
    entry = repository.tree(commit).entry(path)
    if entry is None or entry.mode not in (REGULAR, EXECUTABLE):
        return {}
    listing = os.fsdecode(repository.git("config", "--no-includes", "--blob", entry.oid, "--list", "-z"))
    return {key: value for key, _, value in (record.partition("\n") for record in listing.split("\0")[:-1])}


def beside(source: Source, url: str) -> str | None:
    """`url` in full, if it is relative to the repository's or on the same host. Only those get its credentials."""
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
    """As git resolves it, but `..` stops at the host, which git would let it replace."""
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
