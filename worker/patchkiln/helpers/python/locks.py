"""Lock files: reading their pins, and running the tools that own them without the project's source."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from .files import ProjectError, as_list, read_text, read_toml, strings, table
from .manifest import Manifest, is_project, normal
from .needs import Needs, Source


class Pin(NamedTuple):
    name: str
    version: str
    marker: str = ""
    wheels: tuple[str, ...] = ()  # their addresses, if the file gives them
    released: str = ""  # likewise; a time in ISO's form

    @property
    def line(self) -> str:
        return f"{self.name}=={self.version}" + (self.marker and f" ; {self.marker}")


def read_pins(lock: Path | None) -> list[Pin]:
    if lock is None:
        return []
    if lock.name == "Pipfile.lock":
        try:
            sections = json.loads(read_text(lock))
        except ValueError as error:
            raise ProjectError(f"Pipfile.lock is not valid JSON: {error}") from None
        packages = [
            {"name": n, **table(one)} for n, one in (table(sections, "develop") | table(sections, "default")).items()
        ]
    else:
        given = read_toml(lock)
        packages = as_list(given.get("package") or given.get("packages"))
    return [_pin(package) for package in map(table, packages) if _is_from_an_index(package)]


def _is_from_an_index(package: dict[str, Any]) -> bool:
    source = table(package, "source")
    is_elsewhere = {"git", "path"} & package.keys() or (
        source and "registry" not in source and source.get("type") != "legacy"
    )
    return "name" in package and "version" in package and not is_elsewhere


def _pin(package: dict[str, Any]) -> Pin:
    marker = package.get("markers") or package.get("marker")
    wheels = list(map(table, as_list(package.get("wheels"))))
    return Pin(
        normal(package["name"]),
        str(package["version"]).lstrip("="),
        # An `extra` in a marker is the project's own, which a resolver that is given this pin knows nothing of.
        marker if isinstance(marker, str) and "extra" not in marker else "",
        tuple(str(wheel.get("url")) for wheel in wheels),
        min(
            (str(one["upload-time"]) for one in [table(package, "sdist"), *wheels] if "upload-time" in one), default=""
        ),
    )


def locked_together(manifest: Manifest) -> tuple[list[Manifest], list[Path]]:
    """The projects whose manifests the lock file's tool reads, and the further files that they name."""
    projects, files = {manifest.workspace.folder: manifest.workspace}, []
    waiting = list(projects.values())
    for project in waiting:
        sources = [Source("extra", name) for name in project.extras] + [
            Source("group", name) for name in project.groups
        ]
        needs = Needs(project, sources)
        given = [table(one) for source in project.tool("uv", "sources").values() for one in as_list(source)]
        paths = [Path(os.path.normpath(project.folder / one["path"])) for one in given if "path" in one]
        files += [*needs.files, *filter(Path.is_file, [*paths, project.folder / "uv.toml"])]
        for folder in (*needs.projects, *filter(is_project, paths)):
            if folder not in projects:
                projects[folder] = Manifest(folder)
                waiting.append(projects[folder])
    return waiting, files


@contextmanager
def without_source(manifest: Manifest) -> Iterator[Path]:
    """A copy of the manifests and the lock file, in which a tool needs no source. Gives the project's folder there."""
    projects, files = locked_together(manifest)
    files += [file for project in projects for file in project.files] + as_list(manifest.lock)
    with tempfile.TemporaryDirectory() as top:

        def copy_of(path: Path) -> Path:
            return top / path.relative_to("/")

        for file in files:
            copy_of(file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy_of(file))
        for project in projects:
            if pyproject := _stand_in(project, manifest.uses_uv):
                copy_of(project.folder / "setup.py").unlink(missing_ok=True)
                copy_of(project.folder / "setup.cfg").unlink(missing_ok=True)
                text = "".join(f"{json.dumps(key)} = {_toml(value)}\n" for key, value in pyproject.items())
                copy_of(project.folder / "pyproject.toml").write_text(text, encoding="utf-8")
        yield copy_of(manifest.folder)


def _stand_in(manifest: Manifest, for_uv: bool) -> dict[str, Any] | None:
    """A pyproject.toml with the same dependencies, if the real one would have uv run a build or refuse to start."""
    project = table(manifest.pyproject, "project")
    uv = {key: value for key, value in manifest.tool("uv").items() if key != "required-version"}
    if not for_uv:
        return None
    if not manifest.name or (project and not project.get("dynamic")):
        return manifest.pyproject | {"tool": {"uv": uv}} if uv != manifest.tool("uv") else None

    def plain(lines: list[str]) -> list[str]:
        included = [Source("package", line) for line in lines if line.startswith("-r")]
        return [line for line in lines if not line.startswith("-r")] + Needs(manifest, included, main=False).lines

    kept = {key: project[key] for key in ("version", "requires-python") if key in project}
    return {
        "project": {
            "name": manifest.name,
            "dynamic": [] if "version" in kept else ["version"],
            "dependencies": plain(manifest.main),
            "optional-dependencies": {name: plain(lines) for name, lines in manifest.extras.items()},
            **kept,
        },
        "dependency-groups": table(manifest.pyproject, "dependency-groups"),
        "build-system": {"requires": ["setuptools"], "build-backend": "setuptools.build_meta"},
        "tool": {"uv": {"package": manifest.is_package} | uv, "setuptools": {"packages": []}},
    }


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)


def lock_command(manifest: Manifest) -> list[str] | None:
    """What brings the lock file into step with the manifest, and keeps the pins that still fit."""
    lock = manifest.lock
    if lock is None:
        return None
    if lock.name == "poetry.lock":
        # Each major version writes a format of its own.
        written_by = re.search(r"@generated by Poetry (\d+\.\d+)", read_text(lock)[:200])
        if written_by and not written_by[1].startswith("1."):
            return ["uv", "tool", "run", "--from", f"poetry=={written_by[1]}.*", "poetry", "lock"]
        return ["uv", "tool", "run", "--from", "poetry==1.8.*", "poetry", "lock", "--no-update"]
    if lock.name == "pdm.lock":
        groups = strings(table(read_toml(lock), "metadata").get("groups"))
        pdm = ["uv", "tool", "run", "--with", "hishel<2", "pdm"]  # PDM allows 2.0, and cannot lock with it
        return [*pdm, "lock", "--update-reuse", *(f"--group={name}" for name in groups)]
    return ["uv", "lock"] if manifest.uses_uv else None
