"""Reading one ref, exactly and as it is now.

A long-lived git cannot do that: it guesses, and takes a missing branch `fix-gdead` for the commit `dead…`.
"""

import errno
import os
from pathlib import Path

from patchkiln.git.process import Git, os_errors_as_faults

HEADS = "refs/heads/"
SYMBOLIC = "ref: "


def read_text(path: Path) -> str | None:
    """One of git's small files, or None if there is none."""
    with os_errors_as_faults():
        try:
            return os.fsdecode(path.read_bytes()).rstrip("\r\n")
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG):
                return None
            raise


class Refs:
    def __init__(self, common_dir: Path) -> None:
        self._common_dir = common_dir
        self.reftable = (common_dir / "reftable").is_dir()
        self._packed: tuple[object, bytes] = None, b""

    def read(self, name: str, git_dir: Path | None = None) -> str | None:
        """An object id, or "ref: " and another name. `git_dir` says whose HEAD is meant."""
        git_dir = git_dir or self._common_dir
        if self.reftable:
            git = Git(git_dir)
            if target := git.run("symbolic-ref", "--quiet", "--no-recurse", name).stdout:
                return SYMBOLIC + os.fsdecode(target[:-1])
            return git.run("show-ref", "--verify", "--hash", name).stdout.decode().strip() or None
        # In this order, since git packs a ref before it removes the file.
        return read_text(git_dir / name) or self._read_packed(name)

    def follow(self, name: str, git_dir: Path | None = None) -> tuple[str, str | None]:
        """The name that symbolic refs lead to, and its object id."""
        for _ in range(5):  # git's own limit
            value = self.read(name, git_dir)
            if not value or not value.startswith(SYMBOLIC):
                return name, value
            name, git_dir = value.removeprefix(SYMBOLIC), None
        return name, None

    def _read_packed(self, name: str) -> str | None:
        try:
            with (self._common_dir / "packed-refs").open("rb") as file:
                status = os.fstat(file.fileno())
                version = status.st_ino, status.st_ctime_ns, status.st_size
                known, lines = self._packed
                if version != known:
                    lines = file.read()
                    self._packed = version, lines
        except FileNotFoundError:
            return None
        end = lines.find(b" %s\n" % os.fsencode(name))
        return lines[lines.rfind(b"\n", 0, end) + 1 : end].decode() if end > 0 else None
