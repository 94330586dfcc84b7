"""A policy for a Python project. Its commands are those of `patchkiln-python`, which reads the manifests anew."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from patchkiln.errors import ConfigError
from patchkiln.helpers.python import interpreter
from patchkiln.helpers.python.environment import FROM_PINS
from patchkiln.helpers.python.files import ProjectError, strings
from patchkiln.helpers.python.install import is_compiled, takes_a_version
from patchkiln.helpers.python.layout import code_in
from patchkiln.helpers.python.locks import lock_command, locked_together, read_pins
from patchkiln.helpers.python.manifest import Manifest, name_of, normal
from patchkiln.helpers.python.needs import Needs, Source
from patchkiln.helpers.python.tools import Tool
from patchkiln.init.project import Project
from patchkiln.init.proposal import Proposal
from patchkiln.init.python.habits import Habits
from patchkiln.init.python.linters import Linters
from patchkiln.init.python.requirements import Offers, choose, offers, usual_lists
from patchkiln.init.python.runners import DJANGO, Suite, find_suite
from patchkiln.init.python.services import add_libraries, add_services, add_static_files
from patchkiln.text import some
from patchkiln.workspace.version import VARIABLE as VERSION

MARKERS = ("/pyproject.toml", "/setup.py", "/setup.cfg", "/Pipfile", "/*requirements*.txt", "/requirements/*.txt")

IMAGE_MINOR = 13  # of the Python in patchkiln/python

_HELPER = "patchkiln-python"


def propose(project: Project) -> Proposal:
    with _explained(project):
        return _Proposer(project).propose()


def members(project: Project) -> list[str]:
    """The folders of the other packages of a uv workspace."""
    with _explained(project):
        return [_relative(project, folder) for folder in Manifest(project.folder).members]


def local_dependencies(project: Project) -> list[str]:
    """The folders of the repository's other projects that this one installs, directly or not."""
    with _explained(project):
        manifest = Manifest(project.folder)
        folders = Needs(manifest, offers(project, manifest, IMAGE_MINOR)).projects
    return [_relative(project, folder) for folder in folders if folder != manifest.folder]


class _Proposer:
    def __init__(self, project: Project) -> None:
        self._project, self._manifest, self._habits = project, Manifest(project.folder), Habits(project)
        self._policy = Proposal("patchkiln/python")
        self._files: list[Path] = []  # that `setup` must see
        self._options: list[str] = []  # for `setup`
        self._is_python_known = True

    def propose(self) -> Proposal:
        project, manifest, policy = self._project, self._manifest, self._policy
        offered = offers(project, manifest, self._choose_python())
        declared = Needs(manifest).names.union(*offered.values())
        if manifest.workspace is not manifest:
            declared |= {name_of(line) for lines in manifest.workspace.groups.values() for line in lines}

        # The members of a workspace get checks of their own, but their environment is this one.
        parts = [
            (project, manifest),
            *((project.at(_relative(project, one)), Manifest(one)) for one in manifest.members),
        ]
        suites = [find_suite(part, own, self._habits, declared) for part, own in parts]
        sources = self._choose_lists(offered, [suite for suite in suites if suite])
        pins = Needs(manifest, [*sources, *offered]).lines
        tools: dict[str, Tool] = {}
        for part, own in parts:
            linters = Linters(part, own, self._habits, declared, pins)
            linters.add_to(policy if part is project else Proposal(policy.image))
            tools = linters.tools | tools
        if "mypy" in tools:  # its list brings stubs and plugins
            sources = choose(manifest, self._habits, offered, [{"mypy"}], sources)
        needs = Needs(manifest, sources)
        if not self._is_python_known and (manifest.lock or any(re.match(r"[^;]+==", line) for line in needs.lines)):
            self._options.append(f"--python {FROM_PINS}")
        self._options += [source.option for source in sources]
        self._add_tools(tools, needs, offered)
        self._add_steps(needs)

        add_libraries(policy, needs.lines, needs.names | ({pin.name for pin in read_pins(manifest.lock)} - declared))
        if suites[0]:
            policy.checks["tests"] = suites[0].check
            if suites[0].settings:
                add_static_files(policy, project, suites[0].settings)
        if tested := [(part, suite) for (part, _), suite in zip(parts, suites, strict=True) if suite]:
            part, suite = max(tested, key=lambda one: bool(one[1].settings))
            add_services(policy, part, self._habits, suite.settings, needs.names)
        self._point_out_gaps(needs, suites[0])
        return policy

    def _choose_python(self) -> int:
        """The version that a file names, or else the nearest to the image's that CI, Docker or tox runs."""
        allowed = [self._manifest.requires_python]
        if named := interpreter.named_version(self._manifest.folder):
            if self._is_committed(named[1]):
                self._files.append(named[1])
            else:
                self._options.append(f"--python 3.{named[0]}")
            return interpreter.choose(named[0], allowed)[0]
        used = {minor for job in self._habits.test_jobs for minor in job.pythons}
        used = used or set(map(int, re.findall(r"(?mi)^FROM\s+\S*python:3\.(\d+)", self._project.text("Dockerfile"))))
        with suppress(ProjectError):  # the dependencies of a name such as py39-django32 may need that very Python
            used = used or set(map(int, re.findall(r"\bpy3\.?(\d+)-", " ".join(self._manifest.tox.environments()))))
        nearest = min(used, key=lambda minor: (abs(minor - IMAGE_MINOR), minor), default=IMAGE_MINOR)
        minor = interpreter.choose(max(nearest, interpreter.OLDEST_GUESS), allowed)[0]
        if minor != interpreter.choose(IMAGE_MINOR, allowed)[0]:
            self._options.append(f"--python 3.{minor}")
        self._is_python_known = bool(used)
        return minor

    def _choose_lists(self, offered: Offers, suites: list[Suite]) -> list[Source]:
        manifest, habits = self._manifest, self._habits
        is_application = not manifest.is_package and any(suite.settings for suite in suites)
        usual = usual_lists(manifest, habits, offered, is_application=is_application)
        sources = choose(manifest, habits, offered, [names for suite in suites for names in suite.wanted], usual)
        have = Needs(manifest, sources).names
        lacking = dict.fromkeys(name for suite in suites for name in suite.plugins if name not in have)
        return sources + [Source("package", name) for name in lacking]

    def _add_tools(self, tools: dict[str, Tool], needs: Needs, offered: Offers) -> None:
        for name, tool in tools.items():
            is_pinned = bool(re.search(r"[=<>]", tool.requirement.partition(";")[0]))
            is_installed = (
                name in needs.names and not tool.file and (self._manifest.lock or tool.requirement in needs.lines)
            )
            if is_installed or (name == "ruff" and not is_pinned):  # the image has ruff
                continue
            self._options.append(f"--tool {name}")
            if tool.file:
                self._files.append(tool.file)
            elif not self._manifest.lock:
                for source in offered:
                    its = Needs(self._manifest, [source], main=False)
                    if source.kind == "requirement" and any(line.startswith(tool.requirement) for line in its.lines):
                        self._options.append(f"--versions {shlex.quote(source.name)}")
                        self._files += its.files
                        break

    def _add_steps(self, needs: Needs) -> None:
        project, manifest, policy = self._project, self._manifest, self._policy
        no_build = ["--no-build"] * (manifest.is_package and not _can_be_built(project, manifest))
        policy.setup = [" ".join([_HELPER, "setup", *dict.fromkeys(self._options), *no_build])]
        packages = [one for one in needs.projects.values() if one.is_package]
        if any(map(is_compiled, packages)):
            policy.build = [f"{_HELPER} build"]
        version = [f"--version ${VERSION}"] * (any(map(takes_a_version, packages)) and not policy.build)
        policy.prepare = [" ".join([_HELPER, "install", *version, *no_build])]

        projects, files = list(needs.projects.values()), self._files + needs.files
        if manifest.uses_uv or lock_command(manifest):
            together, named = locked_together(manifest)
            projects, files = projects + together, files + named
        if manifest.lock and self._is_committed(manifest.lock):
            files.append(manifest.lock)
            if lock_command(manifest):
                policy.lock, policy.lock_paths = [f"{_HELPER} lock"], self._patterns([manifest.lock])
        # By its pattern, a member that a batch adds is seen too.
        root = manifest.workspace
        in_members = {folder / "pyproject.toml" for folder in root.members}
        globs = strings(root.tool("uv", "workspace").get("members"))
        own = [file for one in projects for file in one.files if file not in in_members]
        policy.setup_files = self._patterns(filter(self._is_committed, own + files))
        for file in dict.fromkeys(own + files):
            if not self._is_committed(file):
                policy.todo.append(f"`setup` needs {_relative(project, file)}, which is not in the repository.")
        policy.setup_files += [f"/{_relative(project, root.folder / glob / 'pyproject.toml')}" for glob in globs]

    def _is_committed(self, file: Path) -> bool:
        return self._project.from_root(_relative(self._project, file)) in self._project.root.files

    def _patterns(self, files: Iterable[Path]) -> list[str]:
        return ["/" + re.sub(r"[*?\[]", r"[\g<0>]", _relative(self._project, file)) for file in dict.fromkeys(files)]

    def _point_out_gaps(self, needs: Needs, suite: Suite | None) -> None:
        project, todo = self._project, self._policy.todo
        if self._manifest.is_computed and not any(path.suffix == ".txt" for path in needs.files):
            todo.append("this project computes its dependencies. Name them in `setup`, with `--package` or `-r`.")
        if any(
            one.backend == "maturin" or "setuptools-rust" in map(name_of, one.build_requirements)
            for one in needs.projects.values()
        ):
            todo.append('this project compiles Rust. Use image = "patchkiln/rust", and run `cargo fetch` in `setup`.')
        # Where anything is installed, it may bring any other package along.
        if not needs.names and len(needs.projects) == 1:
            own = {name.partition(".")[0] for path in project.files for name in path.split("/")} | {"pytest", "_pytest"}
            if conda := project.find("/environment.y*ml"):
                todo.append(f"{conda[0]} is for conda. Name the dependencies in `setup`, with `--package`.")
            elif suite and (lacking := [name for name in suite.imports if name not in own]):
                todo.append(f"the tests import {some(lacking)}, which nothing declares. Add `--package` to `setup`.")
        if any(re.search(r"\bssh://|git@", line) for line in needs.lines):
            todo.append("a dependency comes from a git host over ssh, which `setup` cannot use.")
        script = next(iter(project.find("/run*tests.py", "/test*/run*tests.py")), None)
        if script and not (suite and DJANGO in suite.check.run) and "pytest" not in project.text(script):
            todo.append(f"{script} looks like the project's own test runner. If it is, run it in [checks.tests].")


def _can_be_built(project: Project, manifest: Manifest) -> bool:
    """Many applications name a build backend, and yet have no package that it would find."""
    if manifest.backend == "setuptools" and not (
        manifest.tool("setuptools") or project.find("/setup.py", "/setup.cfg")
    ):
        folder, modules = code_in(project.folder)
        return folder == "src" or len(modules) < 2  # it will not choose among several
    said = {
        "poetry": manifest.tool("poetry").get("packages"),
        "hatchling": manifest.tool("hatch", "build"),
        "flit_core": manifest.tool("flit", "module") or manifest.tool("flit", "metadata"),
        "uv_build": manifest.tool("uv", "build-backend"),
    }
    if said.get(manifest.backend, True):
        return True
    paths = [
        path.removesuffix("/__init__.py").removesuffix(".py") for path in project.find("*.py") if path.count("/") < 4
    ]
    names = {normal(name.removeprefix("src/").replace("/", "-")) for name in paths} | set(
        map(normal, code_in(project.folder)[1])
    )
    return manifest.name in names or any(
        name.startswith(f"{manifest.name}-") or name.endswith(f"-{manifest.name}") for name in names
    )


def _relative(project: Project, path: Path) -> str:
    return os.path.relpath(path, project.folder)


@contextmanager
def _explained(project: Project) -> Iterator[None]:
    try:
        yield
    except ProjectError as error:
        raise ConfigError(str(error) if project.path == "." else f"{project.path}: {error}") from None
