"""`patchkiln-python install` and `build`: the steps that have the source, but no network.

They read as little of the copy as they can, since `prepare` runs again when something that it read changes.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .environment import MYPY_TARGETS, PROJECTS, Environment
from .files import ProjectError, read_text
from .layout import code_in, code_paths
from .manifest import Manifest

# How to tell each tool that takes a version from git tags which one to use.
_VERSION_VARIABLES = {
    r"setuptools[-_]scm|hatch-vcs|flit[-_]scm": "SETUPTOOLS_SCM_PRETEND_VERSION",
    r"source *= *.scm": "PDM_BUILD_SCM_VERSION",
    r"poetry-dynamic-versioning": "POETRY_DYNAMIC_VERSIONING_BYPASS",
    r"uv-dynamic-versioning": "UV_DYNAMIC_VERSIONING_BYPASS",
}
_OWN_TAGS = r"tag[-_](regex|pattern|filter)|describe_command|\bpattern(-prefix)? *="
_COMPILING_BACKENDS = ("mesonpy", "scikit_build_core", "maturin")
_COMPILED_SOURCES = (".c", ".cc", ".cpp", ".pyx")


def install(environment: Environment, version: str | None, *, build: bool) -> None:
    """Install the projects in editable form. One that is no package only goes on Python's path."""
    projects = _projects(environment)
    on_path = []
    for project in projects:
        if project.is_package and (build or project is not projects[0]):
            _install_editable(environment, project, version)
        else:
            on_path.append(project.folder / code_in(project.folder)[0])
    if on_path:
        (environment.site_packages / "patchkiln_projects.pth").write_text("".join(f"{path}\n" for path in on_path))

    here = Path.cwd()
    (environment.folder / MYPY_TARGETS).write_text("".join(f"{path}\n" for path in code_paths(here) or ["."]))
    if modules := code_in(here)[1]:
        environment.run(environment.python, "-c", read_text(Path(__file__).with_name("probe.py")), here, *modules)


def rebuild(environment: Environment) -> None:
    """Compile the projects' extension modules again."""
    for project in filter(is_compiled, _projects(environment)):
        # An optional extension that fails to compile would leave the old library in use, so that goes first.
        for library in _libraries(project):
            library.unlink()
        if "ext_modules" not in read_text(project.folder / "setup.py"):
            _install_editable(environment, project, None)
            continue
        with _building(project, None) as variables:
            command = ["-W", "ignore", "setup.py", "-q", "build_ext", "--inplace", "--force"]
            environment.run(environment.python, *command, cwd=project.folder, variables=variables)
        if all(library.is_relative_to(project.folder / "build") for library in _libraries(project)):
            raise ProjectError("setup.py built no extension module")


def is_compiled(project: Manifest) -> bool:
    if "ext_modules" in read_text(project.folder / "setup.py"):
        return any(path.suffix in _COMPILED_SOURCES for path in _walk(project.folder))
    return project.backend in _COMPILING_BACKENDS or "ext-modules" in project.tool("setuptools")


def takes_a_version(project: Manifest) -> bool:
    """Whether its version comes from git tags of the usual form, so that it can be told one instead."""
    return bool(_version_variable(project)) and not re.search(_OWN_TAGS, _packaging(project))


def _projects(environment: Environment) -> list[Manifest]:
    return [Manifest(Path(folder)) for folder in read_text(environment.folder / PROJECTS).splitlines() or ["."]]


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "." and name not in ("node_modules", "site-packages")]
        yield from (Path(parent, name) for name in files)


def _libraries(project: Manifest) -> list[Path]:
    return [path for path in _walk(project.folder) if re.search(r"\.(cpython-.*|abi3)\.so$", path.name)]


def _install_editable(environment: Environment, project: Manifest, version: str | None) -> None:
    options = ["--no-config", "--no-sources", "--no-deps", "--no-build-isolation", "--reinstall"]
    with _building(project, version) as variables:
        command: list[str | Path] = ["uv", "pip", "install", "--python", environment.python, *options, "-e", "."]
        environment.run(*command, cwd=project.folder, variables=variables)


@contextmanager
def _building(project: Manifest, version: str | None) -> Iterator[dict[str, str]]:
    """Gives the variables for a build, and then puts back the committed files that a build writes."""
    released = re.search(r"^Version: (\S+)", read_text(project.folder / "PKG-INFO"), re.M)
    version = released[1] if released else version if takes_a_version(project) else None
    variable = _version_variable(project)
    variables = {variable: version} if variable and version else {}
    committed = {path: path.read_bytes() for path in _generated(project) if path.is_file()}
    with tempfile.TemporaryDirectory() as folder:
        # An installer that asks git, which differs for every batch, has to run for every batch. Poetry asks it only
        # which files are ignored.
        if variables or (not variable and project.backend == "poetry"):
            Path(folder, "git").symlink_to(shutil.which("false") or "/bin/false")
            variables["PATH"] = f"{folder}:{os.environ['PATH']}"
        yield variables
    for path, content in committed.items():
        path.write_bytes(content)


def _generated(project: Manifest) -> list[Path]:
    """What a build writes and a repository may hold all the same, as one made from an sdist does."""
    scm = project.tool("setuptools_scm")
    named = [
        scm.get("version_file"),
        scm.get("write_to"),
        project.tool("hatch", "build", "hooks", "vcs").get("version-file"),
    ]
    metadata = [file for top in ("", "src/", "lib/") for file in project.folder.glob(f"{top}*.egg-info/*")]
    return [project.folder / name for name in named if isinstance(name, str)] + metadata


def _packaging(project: Manifest) -> str:
    return "".join(map(read_text, project.files))


def _version_variable(project: Manifest) -> str | None:
    return next((name for tool, name in _VERSION_VARIABLES.items() if re.search(tool, _packaging(project))), None)
