"""Layers as folders on the host. One exists once its record does, and is in use while its folder is locked."""

import fcntl
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from patchkiln_sandbox.api import SandboxError
from patchkiln_sandbox.owner import locked
from patchkiln_sandbox.storage import write_atomically


class Layer(NamedTuple):
    folder: Path  # its files are in `upper`
    size: int
    below: dict[str, str]  # the layers that it was built on, with their folders' names


class Layers:
    def __init__(self, folder: Path) -> None:
        self._records, self._trees, self._locks = folder / "records", folder / "trees", folder / "locks"

    def find(self, name: str) -> Layer | None:
        """Also notes the use. A layer is void once one that it was built on has been dropped or built anew."""
        layer = self._read(name)
        if layer is None or not layer.folder.is_dir():
            return None
        for lower_name, tree in layer.below.items():
            if not (lower := self._read(lower_name)) or lower.folder.name != tree:
                return None
        with suppress(FileNotFoundError):
            os.utime(self._records / name)
        return layer

    def hold(self, names: Sequence[str], stack: ExitStack) -> list[Layer]:
        """Keep the layers' files until `stack` closes."""
        with locked(self._locks / "trees"):
            # From the top down, so that a layer never looks less recently used than one that needs it.
            layers = [layer for name in reversed(names) if (layer := self.find(name))][::-1]
            if len(layers) < len(names):
                raise SandboxError("A layer that the sandbox needs has been removed, or was never built.")
            for layer in layers:
                stack.enter_context(_holding(layer.folder, fcntl.LOCK_SH))
        return layers

    def ensure(self, name: str, below: Sequence[str], fill: Callable[[Path], int]) -> None:
        """Unless it exists, have `fill` write the layer and give its size. Callers share one build."""
        with locked(self._locks / name), ExitStack() as stack:
            if self.find(name):
                return
            stack.callback(self.remove_unrecorded)
            lower = {name: layer.folder.name for name, layer in zip(below, self.hold(below, stack), strict=True)}
            folder = self._trees / secrets.token_hex(12)
            with locked(self._locks / "trees"):
                self._trees.mkdir(mode=0o700, exist_ok=True)  # no other user may reach what a build left
                (folder / "upper").mkdir(parents=True)
                folder.chmod(0o755)
                stack.enter_context(_holding(folder, fcntl.LOCK_SH))
            write_atomically(self._records / name, json.dumps([folder.name, fill(folder), lower]))

    def drop(self, name: str) -> None:
        (self._records / name).unlink(missing_ok=True)
        self.remove_unrecorded()

    def trim(self, limit: int) -> None:
        """Remove the least recently used layers that are not in use, until the rest fit."""
        with locked(self._locks / "trees"):
            recorded = self._recorded()
            total = sum(layer.size for layer in recorded.values())
            for record, layer in recorded.items():
                with suppress(BlockingIOError, FileNotFoundError), _holding(layer.folder, fcntl.LOCK_EX):
                    if total > limit:
                        record.unlink()
                        total -= layer.size
        self.remove_unrecorded()

    def remove_unrecorded(self) -> None:
        with ExitStack() as stack:
            idle = set()
            with locked(self._locks / "trees"):
                for folder in set(self._trees.glob("*")) - self._folders():
                    with suppress(BlockingIOError, FileNotFoundError):
                        stack.enter_context(_holding(folder, fcntl.LOCK_EX))
                        idle.add(folder)
            for folder in idle - self._folders():  # a build may have ended in between
                _remove_tree(folder)

    def _folders(self) -> set[Path]:
        return {layer.folder for layer in self._recorded().values()}

    def _recorded(self) -> dict[Path, Layer]:
        """Least recently used first."""
        found = []
        for record in self._records.glob("[!.]*"):
            with suppress(FileNotFoundError):
                if layer := self._read(record.name):
                    found.append((record.stat().st_mtime_ns, record, layer))
        return {record: layer for _, record, layer in sorted(found)}

    def _read(self, name: str) -> Layer | None:
        try:
            tree, size, below = json.loads((self._records / name).read_bytes())
        except (FileNotFoundError, ValueError):  # a crash may leave it empty
            return None
        return Layer(self._trees / tree, size, below)


@contextmanager
def _holding(folder: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove_tree(folder: Path) -> None:
    """Builds leave read-only folders, such as Go's module cache."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            if not path.is_symlink():
                path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
