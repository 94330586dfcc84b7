"""Reading a sandbox's files through a supervisor."""

import os
import posixpath
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import IO, cast

from patchkiln_sandbox.api import ROOT, Files, SandboxError
from patchkiln_sandbox.supervised.shell import BULK_TIMEOUT, Shell, quote

ARGUMENT_BYTES = 100_000


class ShellReader:
    """Implements `api.Reader`. `shell` gives a supervisor that is idle."""

    def __init__(self, shell: Callable[[], Shell]) -> None:
        self._shell = shell

    def read(self, paths: Iterable[str], limit: int) -> Files:
        wanted = {path: "." + posixpath.normpath(posixpath.join(ROOT, path)) for path in paths}
        folders = {folder for path in wanted.values() for folder in _folders(path)}
        found: Files = {}
        for batch in batches({*wanted.values(), *folders}):
            reply = self._shell().ask(f"pack --no-recursion -C / {batch}", BULK_TIMEOUT)
            with suppress(tarfile.ReadError), tarfile.open(fileobj=cast(IO[bytes], reply), mode="r|") as tar:
                for member in tar:
                    if member.issym():
                        found[member.name] = stat.S_IFLNK | member.mode, os.fsencode(member.linkname)[: limit + 1]
                    elif member.islnk() and member.linkname in found:
                        found[member.name] = found[member.linkname]
                    elif member.isfile() and (content := tar.extractfile(member)):
                        found[member.name] = stat.S_IFREG | member.mode, content.read(limit + 1)
            if reply.status() > 128:
                raise SandboxError("Reading from the sandbox was cut short.")
        return {
            name: found[path]
            for name, path in wanted.items()
            if path in found and found.keys().isdisjoint(_folders(path))  # not if a parent folder is a link
        }


def _folders(path: str) -> Iterator[str]:
    return accumulate(path.split("/")[:-1], "{}/{}".format)


def batches(paths: Iterable[str]) -> Iterator[str]:
    """Quoted paths, as many at a time as fit on a command line."""
    batch: list[str] = []
    size = 0
    for path in paths:
        batch.append(path)
        size += len(path) + 9  # with its NUL and its pointer in argv
        if size > ARGUMENT_BYTES:
            yield quote(batch)
            batch, size = [], 0
    if batch:
        yield quote(batch)
