"""What the project in a folder declares, whichever tool it is written for. Requirements are lines as pip reads them."""

import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from . import poetry
from .files import as_list, parse_ini, read_text, read_toml, strings, table, upwards
from .setup_py import COMPUTED, read_setup_py
from .tox import Tox

MANIFESTS = ("pyproject.toml", "setup.py", "setup.cfg", "Pipfile")
LOCKS = ("uv.lock", "poetry.lock", "pdm.lock", "Pipfile.lock")

# What a backend asks for only once it is running, when there is no network.
_LATE_REQUIREMENTS = {
    "hatchling": ["editables"],
    "pdm": ["editables"],
    "setuptools": ["wheel"],
    "mesonpy": ["ninja"],
    "scikit_build_core": ["cmake", "ninja"],
}


def normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def name_of(requirement: str) -> str:
    """Empty for an option, a path or a bare URL."""
    found = re.match(r"([A-Za-z0-9][\w.-]*)\s*(?:$|[\[(<>=!~;@\s])", requirement)
    return normal(found[1]) if found else ""


def is_project(folder: Path) -> bool:
    return any((folder / name).is_file() for name in MANIFESTS)


class Manifest:
    def __init__(self, folder: Path) -> None:
        self.folder = Path(os.path.abspath(folder))  # noqa: PTH100, since `resolve` would follow links
        self.pyproject = read_toml(self.folder / "pyproject.toml")
        self.name = self.requires_python = ""
        self.main: list[str] = []
        self.extras: dict[str, list[str]] = {}
        self.groups: dict[str, list[str]] = {}
        self.indexes: list[str] = []  # pip's options
        self.is_computed = False  # some of its main dependencies could not be read
        self._setup_requires: list[str] = []
        self._read_setup_cfg()
        self._read_setuptools(read_setup_py(self.folder))
        self._read_pipfile()
        self._read_poetry()
        self._read_standard()
        self._read_groups()

    def tool(self, *keys: str) -> dict[str, Any]:
        return table(self.pyproject, "tool", *keys)

    @property
    def files(self) -> list[Path]:
        return [self.folder / name for name in MANIFESTS if (self.folder / name).is_file()]

    @property
    def backend(self) -> str:
        return str(table(self.pyproject, "build-system").get("build-backend", "setuptools")).partition(".")[0]

    @property
    def is_package(self) -> bool:
        """Whether it is meant to be installed."""
        said = [
            self.tool("uv").get("package"),
            self.tool("poetry").get("package-mode"),
            self.tool("pdm").get("distribution"),
        ]
        has_build: object = "build-system" in self.pyproject or self.tool("setuptools") or True in said
        # pip builds with setuptools if no backend is named, and uv does not build at all.
        has_build = has_build or (
            not self.lock and {"scripts", "entry-points", "dynamic"} & table(self.pyproject, "project").keys()
        )
        return False not in said and bool((self.name and has_build) or "setup" in read_text(self.folder / "setup.py"))

    @property
    def build_requirements(self) -> list[str]:
        lines = strings(table(self.pyproject, "build-system").get("requires")) or ["setuptools"]
        for build in self.tool("hatch", "build"), self.tool("hatch", "build", "targets", "wheel"):
            for part in build, *table(build, "hooks").values():
                lines += strings(table(part).get("dependencies"))
        return lines + self._setup_requires + _LATE_REQUIREMENTS.get(self.backend, [])

    @cached_property
    def tox(self) -> Tox:
        return Tox(self.folder, self.pyproject)

    @cached_property
    def hatch_environments(self) -> dict[str, Any]:
        return self.tool("hatch", "envs") | table(read_toml(self.folder / "hatch.toml"), "envs")

    @cached_property
    def members(self) -> list[Path]:
        """The other packages of the uv workspace that has its root here."""
        workspace = self.tool("uv", "workspace")
        patterns = [pattern.rstrip("/") for pattern in strings(workspace.get("members"))]
        found = {file.parent for pattern in patterns for file in self.folder.glob(f"{pattern}/pyproject.toml")}
        left_out = {path for pattern in strings(workspace.get("exclude")) for path in self.folder.glob(pattern)}
        return sorted(found - left_out - {self.folder})

    @cached_property
    def workspace(self) -> Self:
        """The root of the uv workspace that it is a member of, or else itself."""
        for folder in upwards(self.folder)[1:]:
            if (
                "workspace" in read_text(folder / "pyproject.toml")
                and self.folder in (root := type(self)(folder)).members
            ):
                return root
        return self

    @property
    def lock(self) -> Path | None:
        return next((path for name in LOCKS if (path := self.workspace.folder / name).is_file()), None)

    @property
    def uses_uv(self) -> bool:
        """Whether only `uv sync` would install what it means."""
        root = self.workspace
        is_locked = self.lock is not None and self.lock.name == "uv.lock"
        return bool(root.members or ("project" in root.pyproject and (is_locked or root.tool("uv", "sources"))))

    def _read_setup_cfg(self) -> None:
        def lines(value: str) -> list[str]:
            if value.strip().startswith("file:"):
                return [f"-r {name}" for name in re.findall(r"[^\s,]+", value.strip().removeprefix("file:"))]
            return [line for line in strings(re.sub(r"(?m)(^|\s)#.*", "", value)) if "%(" not in line]

        given = parse_ini(read_text(self.folder / "setup.cfg"), "setup.cfg")
        options = table(given, "options")
        self._read_setuptools(
            {key: lines(value) for key, value in options.items()}
            | {
                "name": table(given, "metadata").get("name"),
                "python_requires": options.get("python_requires"),
                "extras_require": {key: lines(value) for key, value in table(given, "options.extras_require").items()},
            }
        )

    def _read_setuptools(self, given: dict[str, Any]) -> None:
        self._note(given.get("name"), given.get("python_requires"))
        main = given.get("install_requires")
        self.is_computed |= main is COMPUTED or COMPUTED in as_list(main)
        self.main += strings(main)
        self._setup_requires += strings(given.get("setup_requires"))
        if for_tests := strings(given.get("tests_require")):
            self._add(self.groups, "tests-require", for_tests)
        for key, lines in table(given, "extras_require").items():
            name, _, marker = str(key).partition(":")
            lines = [f"{line} ; {marker}" if marker else line for line in strings(lines)]
            if name:
                self._add(self.extras, name, lines)
            else:
                self.main += lines

    def _read_pipfile(self) -> None:
        pipfile = read_toml(self.folder / "Pipfile")
        self.main += poetry.requirements(table(pipfile, "packages"))
        if "dev-packages" in pipfile:
            self._add(self.groups, "dev", poetry.requirements(table(pipfile, "dev-packages")))
        self._add_indexes(pipfile.get("source"))

    def _read_poetry(self) -> None:
        given = self.tool("poetry")
        dependencies = table(given, "dependencies")
        self._note(given.get("name"), poetry.specifier(str(dependencies.get("python", ""))))
        optional = {name for name, one in dependencies.items() if any(table(o).get("optional") for o in as_list(one))}
        self.main += poetry.requirements({name: one for name, one in dependencies.items() if name not in optional})
        for extra, names in table(given, "extras").items():
            wanted = set(map(name_of, strings(names)))
            self._add(
                self.extras,
                extra,
                poetry.requirements({n: dependencies[n] for n in sorted(optional) if normal(n) in wanted}),
            )
        if "dev-dependencies" in given:
            self._add(self.groups, "dev", poetry.requirements(table(given, "dev-dependencies")))
        for name, group in table(given, "group").items():
            self._add(self.groups, name, poetry.requirements(table(group, "dependencies")))
        self._add_indexes(given.get("source"))

    def _read_standard(self) -> None:
        project = table(self.pyproject, "project")
        self._note(project.get("name"), project.get("requires-python"))
        self.main += strings(project.get("dependencies"))
        for name, lines in table(project, "optional-dependencies").items():
            self._add(self.extras, name, strings(lines))

        dynamic, hook = self.tool("setuptools", "dynamic"), self.tool("hatch", "metadata", "hooks", "requirements_txt")
        files = strings(table(dynamic, "dependencies").get("file") or hook.get("files") or hook.get("filename"))
        self.main += [f"-r {path}" for path in files]
        for name, given in (table(dynamic, "optional-dependencies") | table(hook, "optional-dependencies")).items():
            self._add(self.extras, name, [f"-r {path}" for path in strings(table(given).get("file", given))])
        self.is_computed |= "dependencies" in strings(project.get("dynamic")) and not self.main

        flit = self.tool("flit", "metadata")
        self._note(flit.get("dist-name") or flit.get("module"), flit.get("requires-python"))
        self._read_setuptools({"install_requires": flit.get("requires"), "extras_require": flit.get("requires-extra")})

    def _read_groups(self) -> None:
        groups = {normal(name): as_list(items) for name, items in table(self.pyproject, "dependency-groups").items()}
        for name in groups:
            included = [name]
            for one in included:
                others = (
                    normal(item.get("include-group", "")) for item in groups.get(one, ()) if isinstance(item, dict)
                )
                included += [other for other in others if other not in included]
            self._add(self.groups, name, [line for one in included for line in strings(groups.get(one))])
        for name, lines in self.tool("pdm", "dev-dependencies").items():
            self._add(self.groups, name, strings(lines))
        for tool in "uv", "rye":
            if lines := strings(self.tool(tool).get("dev-dependencies")):
                self._add(self.groups, "dev", lines)
        self._add_indexes(self.tool("pdm").get("source"))

    def _note(self, name: object, requires_python: object) -> None:
        if name and isinstance(name, str):
            self.name = normal(name)
        if requires_python and isinstance(requires_python, str):
            self.requires_python = requires_python

    def _add_indexes(self, sources: Any) -> None:
        for source in map(table, as_list(sources)):
            if (url := source.get("url")) and normal(source.get("name", "")) != "pypi":
                self.indexes.append(
                    f"--{'find-links' if source.get('type') == 'find_links' else 'extra-index-url'} {url}"
                )

    @staticmethod
    def _add(lists: dict[str, list[str]], name: str, lines: list[str]) -> None:
        lists.setdefault(normal(name), []).extend(lines)
