"""The small files of the copy's .git. It has a detached HEAD, tags, and no remote, branch or hook."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from patchkiln.tree import EXECUTABLE
from patchkiln.workspace.checkout.formats import object_format
from patchkiln_sandbox.api import REPO, ROOT
from patchkiln_sandbox.archive import Archive

GIT_SHIM_DIR = f"{ROOT}/{REPO}/.git/patchkiln/bin"

# An index made on the host knows each file's size and mtime, but not its inode or ctime.
# Old commits have no trees here, so gc would fail.
CONFIG = """\
[core]
repositoryFormatVersion = {version}
checkStat = minimal
trustCtime = false
[gc]
auto = 0
[maintenance]
auto = false
[submodule]
active = .
"""
SHA256_CONFIG = "[extensions]\nobjectFormat = sha256\n"
LFS_CONFIG = '[filter "lfs"]\nclean = sh .git/patchkiln/lfs-clean\n'


def config(oid: str) -> bytes:
    if object_format(oid) == "sha1":
        return CONFIG.format(version=0).encode()
    return (CONFIG.format(version=1) + SHA256_CONFIG).encode()


def write_skeleton(dotgit: Archive, commit: str) -> None:
    for folder in ("", "objects", "objects/pack", "refs", "patchkiln", "patchkiln/bin"):
        dotgit.folder(folder)
    dotgit.file("config", config(commit) + LFS_CONFIG.encode())
    dotgit.file("patchkiln/bin/git", Path(__file__).with_name("git.sh").read_bytes(), EXECUTABLE)
    dotgit.file("patchkiln/lfs-clean", Path(__file__).with_name("lfs-clean.sh").read_bytes())


def write_refs(dotgit: Archive, head: str, tags: Mapping[str, str]) -> None:
    dotgit.file("HEAD", lines([head]))
    dotgit.file("packed-refs", lines(f"{oid} refs/tags/{name}" for name, oid in tags.items()))


def stage_on_first_use(dotgit: Archive, tree: str) -> None:
    dotgit.file("patchkiln/to-stage", lines([tree]))


def lines(items: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{item}\n" for item in items))
