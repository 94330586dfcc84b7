"""What each of Patchkiln's own images is built from: a Dockerfile in images/NAME, and the files that it copies."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from patchkiln_sandbox.storage import digest

PREFIX = "patchkiln/"
DEBIAN = "debian:trixie"  # the one image that has no recipe
HOST = "host"  # the folder of a build's context that the builder fills

_PACKAGE = Path(__file__).parents[1]
_SHIPPED = _PACKAGE / "project"  # in a wheel: images/, and the files that the worker's image installs from
PROJECT = _SHIPPED if _SHIPPED.is_dir() else _PACKAGE.parents[1]

FROM = re.compile(rf"(?<=^FROM ){PREFIX}(\S+)".encode(), re.MULTILINE)
_COPY = re.compile(r"^COPY (?!--from)(.+) \S+$", re.MULTILINE)


@dataclass(frozen=True)
class Recipe:
    name: str  # without the prefix
    files: dict[str, bytes]  # by their path in the build's context
    parents: list[str]
    digest: str  # of the files, and of the parents' files


class Recipes:
    """Each recipe is read once, so a running process does not see half of an upgrade."""

    def __init__(self, project: Path = PROJECT) -> None:
        self._project = project
        self._read: dict[str, Recipe] = {}
        self.names = sorted(path.parent.name for path in project.glob("images/*/Dockerfile"))

    def named(self, image: str) -> str | None:
        """The name of the recipe for an image such as patchkiln/python, or None if it is not one of ours."""
        name = image.removeprefix(PREFIX).removesuffix(":latest")
        return name if image.startswith(PREFIX) and name in self.names else None

    def __getitem__(self, name: str) -> Recipe:
        if name not in self._read:
            files = self._files(self._project / "images" / name)
            parents = sorted({parent.decode() for parent in FROM.findall(files["Dockerfile"])})
            hashes = [(path, hashlib.sha256(content).hexdigest()) for path, content in sorted(files.items())]
            inherited = [self[parent].digest for parent in parents if parent != DEBIAN]
            self._read[name] = Recipe(name, files, parents, digest(hashes, inherited))
        return self._read[name]

    def _files(self, folder: Path) -> dict[str, bytes]:
        files = {"Dockerfile": (folder / "Dockerfile").read_bytes()}
        instructions = files["Dockerfile"].decode().replace("\\\n", " ")
        for source in {word for line in _COPY.findall(instructions) for word in line.split()} - {HOST}:
            if not source.startswith("--"):
                top = self._find(source, folder)
                for path in (top, *top.rglob("*")):
                    inside = path.relative_to(top)
                    is_shipped_copy = top == _PACKAGE and path.is_relative_to(_SHIPPED)
                    if path.is_file() and "__pycache__" not in inside.parts and not is_shipped_copy:
                        files[str(source / inside)] = path.read_bytes()
        return files

    def _find(self, source: str, folder: Path) -> Path:
        """A source is in the image's folder, or else in the project. A wheel has the Python packages side by side."""
        if self._project == _SHIPPED and source.startswith(("worker/", "sandbox/")):
            return _PACKAGE.parent / source.partition("/")[2]
        return folder / source if (folder / source).exists() else self._project / source


RECIPES = Recipes()
