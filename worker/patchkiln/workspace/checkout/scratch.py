"""A throwaway git dir on the host that borrows a repository's objects, and none of its refs or attributes."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from patchkiln.git.process import Git
from patchkiln.git.repository import Repository
from patchkiln.tree import Entry
from patchkiln.workspace.checkout.dotgit import config, lines


@dataclass(frozen=True)
class Scratch:
    work_tree: Path

    @property
    def git_dir(self) -> Path:
        return self.work_tree / ".git"

    def git(self, *args: str, input: bytes | None = None) -> bytes:
        return Git(self.git_dir, cwd=self.work_tree)(*args, input=input)

    def stage(self, entries: Mapping[str, Entry]) -> None:
        records = (f"{entry.mode:o} {entry.oid}\t{path}\0" for path, entry in entries.items())
        self.git("update-index", "-z", "--index-info", input=os.fsencode("".join(records)))


@contextmanager
def open_scratch(repository: Repository, commit: str) -> Iterator[Scratch]:
    with TemporaryDirectory(prefix="patchkiln-checkout-") as folder:
        scratch = Scratch(Path(folder))
        for part in ("objects/info", "objects/pack", "refs"):
            (scratch.git_dir / part).mkdir(parents=True)
        (scratch.git_dir / "HEAD").write_text("ref: refs/heads/unborn\n")
        (scratch.git_dir / "config").write_bytes(config(commit))
        (scratch.git_dir / "objects/info/alternates").write_bytes(lines([str(repository.git_dir / "objects")]))
        yield scratch
