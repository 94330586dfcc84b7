"""From lists of dependencies to what must be fetched, and which of the repository's own projects must be installed.

`setup` has no source, so a line such as `-e .[test]` is replaced by the dependencies of the project that it names.
"""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from .files import ProjectError, as_list, read_text, strings, table
from .manifest import Manifest, is_project, name_of, normal

_INCLUDE = re.compile(r"""(-r|-c|--requirement|--constraint)[ =]*["']?(.+?)["']?""")
_EDITABLE = re.compile(r"^(-e|--editable)[ =]*")
_OWN_FOLDER = re.compile(r"(file://+)?(\$\{PROJECT_ROOT\}|\{root:uri\})|file:(?!//)")
_LOCAL = re.compile(
    r"""(?:[\w.-]+\s*(?P<before>\[[^\]]*\])?\s*@\s*)?["']?(?P<path>[^\s\[#;:"'=<>]+)(?:\#egg=[\w.-]+)?"""
    r"""\s*(?P<after>\[[^\]]*\])?["']?\s*(?:;(?P<marker>.*))?"""
)
_NAMED = re.compile(r"[\w.-]+\s*(\[[^\]]*\])?[^;]*(?:;(.*))?")


class Source(NamedTuple):
    """One list of dependencies, as `patchkiln-python setup` is told of it."""

    kind: str  # extra, all-extras, group, requirement (a file), tox, hatch or package
    name: str = ""

    @property
    def option(self) -> str:
        flag = "-r" if self.kind == "requirement" else f"--{self.kind}"
        return f"{flag} {shlex.quote(self.name)}" if self.name else flag


class Needs:
    """The main dependencies of a project, or of a whole workspace, and those of the further lists."""

    def __init__(self, manifest: Manifest, sources: Iterable[Source] = (), *, main: bool = True) -> None:
        self.manifest = manifest
        self.projects = {manifest.folder: manifest} | {folder: Manifest(folder) for folder in manifest.members}
        self.files: list[Path] = []  # that were read or named, besides the manifests
        self.selected: list[Source] = []  # the extras and groups
        self._roots = list(self.projects.values())
        self._lines: list[str] = []
        self._seen: set[tuple[object, ...]] = set() if main else {(folder, "", False) for folder in self.projects}
        for project in self._roots:
            self._add_project(project, "", "")
        for source in sources:
            self._add_source(source)
        self._follow_names()

    @property
    def lines(self) -> list[str]:
        """A requirements file that names no project of the repository."""
        own = {project.name for project in self.projects.values()} - {""}
        return [line for line in dict.fromkeys(self._lines) if name_of(line) not in own]

    @property
    def names(self) -> set[str]:
        return set(map(name_of, self.lines)) - {""}

    def _add_source(self, source: Source) -> None:
        kind, name = source
        manifest = self.manifest
        if kind == "all-extras":
            for extra in dict.fromkeys(extra for project in self._roots for extra in project.extras):
                self._add_source(Source("extra", extra))
        elif kind in ("extra", "group"):
            lists = [(one, (one.extras if kind == "extra" else one.groups).get(normal(name))) for one in self._roots]
            if all(lines is None for _, lines in lists):
                raise ProjectError(f"the project has no {kind} named {name}")
            self.selected.append(source)
            for project, lines in lists:
                self._add_lines(lines or [], project)
        elif kind == "tox":
            self.files += [manifest.folder / file for file in manifest.tox.files]
            self._add_environment(*(manifest.tox.setting(name, key) for key in ("deps", "extras", "dependency_groups")))
        elif kind == "hatch":
            environments = manifest.hatch_environments
            if name not in environments:
                raise ProjectError(f"the project has no hatch environment named {name}")
            self.files += filter(Path.is_file, [manifest.folder / "hatch.toml"])
            given = table(environments, name)
            if not given.get("detached") and not name.startswith("hatch-"):
                given = table(environments, given.get("template", "default")) | given
            lines = strings(given.get("dependencies")) + strings(given.get("extra-dependencies"))
            self._add_environment(lines, strings(given.get("features")), strings(given.get("dependency-groups")))
        else:
            self._add_lines([f"-r {name}" if kind == "requirement" else name], manifest)

    def _add_environment(self, lines: list[str], extras: list[str], groups: list[str]) -> None:
        self._add_lines(lines, self.manifest)
        for kind, names, known in ("extra", extras, self.manifest.extras), ("group", groups, self.manifest.groups):
            for name in re.findall(r"[\w.-]+", " ".join(names)):
                if normal(name) in known:
                    self._add_source(Source(kind, name))

    def _add_project(self, project: Manifest, extras: str, marker: str) -> None:
        self.projects.setdefault(project.folder, project)
        for extra in "", *map(normal, re.findall(r"[\w.-]+", extras)):
            if self._is_new(project.folder, extra, bool(extra and marker)):
                lines = project.extras.get(extra, []) if extra else project.indexes + project.main
                self._add_lines([_with_marker(line, marker if extra else "") for line in lines], project)

    def _add_lines(self, lines: Iterable[str], project: Manifest, folder: Path | None = None) -> None:
        """`folder` is that of the requirements file in which they stand."""
        folder = folder or project.folder
        for line in lines:
            line = _EDITABLE.sub("", line)
            if include := _INCLUDE.fullmatch(line):
                self._include(_join(folder, include[2]), line, project)
            elif not self._add_local(_OWN_FOLDER.sub("./", line), project, folder):
                self._lines.append(line)
                self._add_uv_source(line, project)

    def _include(self, path: Path, line: str, project: Manifest) -> None:
        if "://" in line:
            self._lines.append(line)
        elif not path.is_file():
            raise ProjectError(f"{os.path.relpath(path, self.manifest.folder)} is missing, or is not in setup_files")
        elif line.startswith(("-c", "--constraint")):
            self.files.append(path)
            self._lines.append(f"-c {path}")
        elif self._is_new(path):
            self.files.append(path)
            text = re.sub(r"(?m)(^|[ \t])#.*", "", read_text(path)).replace("\\\n", " ")
            self._add_lines(strings(text), project, path.parent)

    def _add_local(self, line: str, project: Manifest, folder: Path) -> bool:
        found = _LOCAL.fullmatch(line)
        if not found or not (found["path"].startswith(".") or "/" in found["path"]):
            return False
        # pip takes a path from the folder where it runs, which may be either of these.
        for path in _join(project.folder, found["path"]), _join(folder, found["path"]):
            extras, marker = found["before"] or found["after"] or "", found["marker"] or ""
            if path.is_file():
                self.files.append(path)
                self._lines.append(_with_marker(f"{path}{extras}", marker))
                return True
            if is_project(path) or path == project.folder:
                self._add_project(self.projects.get(path) or Manifest(path), extras, marker)
                return True
        raise ProjectError(f"{found['path']} is not a Python project, or its manifest is not in setup_files")

    def _add_uv_source(self, line: str, project: Manifest) -> None:
        """Note the project that `[tool.uv.sources]` gives for a name."""
        for owner in project, project.workspace:
            sources = {normal(name): given for name, given in owner.tool("uv", "sources").items()}
            for source in map(table, as_list(sources.get(name_of(line)))):
                folders = project.workspace.members if source.get("workspace") else []
                named = [one for one in map(Manifest, folders) if one.name == name_of(line)]
                if "path" in source and is_project(folder := _join(owner.folder, source["path"])):
                    named = [Manifest(folder)]
                for one in named:
                    self.projects.setdefault(one.folder, one)

    def _follow_names(self) -> None:
        """A line may name one of these projects, with extras, before or after the one that says where it is."""
        before = None
        while before != (before := (len(self._seen), len(self.projects))):
            for line in self._lines:
                for project in [one for one in self.projects.values() if one.name and one.name == name_of(line)]:
                    if found := _NAMED.fullmatch(line):
                        self._add_project(project, found[1] or "", found[2] or "")

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


def applies(requirement: str, minor: int) -> bool:
    """Whether its marker holds in a sandbox with that Python."""
    from packaging.markers import Marker  # slow to import, and `install` does without

    sandbox = {"python_version": f"3.{minor}", "python_full_version": f"3.{minor}.99"}
    sandbox |= {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
    try:
        return Marker(requirement.partition(";")[2].partition(" --")[0]).evaluate(sandbox)
    except ValueError:  # it has no marker, or one that the installer will complain of
        return True


def _join(folder: Path, path: str) -> Path:
    return Path(os.path.normpath(folder / path))


def _with_marker(line: str, marker: str) -> str:
    if not marker.strip() or line.startswith("-"):
        return line
    requirement, _, own = line.partition(";")
    parts = dict.fromkeys(part.strip() for part in (own, marker) if part.strip())
    return f"{requirement.strip()} ; {' and '.join(f'({part})' for part in parts)}"
