"""`patchkiln-python setup` and `lock`: the steps that have a network, but not the source."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from packaging.requirements import Requirement

from . import interpreter
from .environment import FROM_PINS, PROJECTS, Environment
from .files import ProjectError
from .locks import lock_command, read_pins, without_source
from .manifest import Manifest, name_of
from .needs import Needs, Source, applies
from .tools import Tool, find_tool


def set_up(environment: Environment, sources: list[Source], python: str | None, *, build: bool) -> Needs:
    manifest = Manifest(Path.cwd())
    needs = Needs(manifest, sources)
    is_new = _make_environment(environment, needs, _preferred_minor(needs, python))
    if manifest.uses_uv:
        _sync(environment, needs)
        others = [source for source in sources if source.kind not in ("extra", "all-extras", "group")]
        synced = Needs(manifest, needs.selected).lines
        _install(environment, manifest, [line for line in Needs(manifest, others).lines if line not in synced])
    else:
        _install(environment, manifest, needs.lines)

    projects = list(needs.projects.values())
    packages = [project for project in projects if project.is_package and (build or project is not manifest)]
    # The image lends its pytest only to its own Python.
    later = [line for project in packages for line in project.build_requirements] + ["pytest"] * is_new
    later = Needs(manifest, [Source("package", line) for line in later], main=False).lines
    _install(environment, manifest, later, apart=True)
    folders = (os.path.relpath(project.folder) for project in projects)
    (environment.folder / PROJECTS).write_text("".join(f"{folder}\n" for folder in folders))
    return needs


def install_tools(environment: Environment, needs: Needs, names: list[str], pinning: list[str]) -> None:
    """`pinning` are requirements files of which only the lines for these tools count."""
    pins = Needs(needs.manifest, [Source("requirement", path) for path in pinning], main=False).lines
    for name in names:
        _install_tool(environment, find_tool(name, needs.manifest, needs.lines + pins), needs)


def lock(environment: Environment) -> None:
    manifest = Manifest(Path.cwd())
    command = lock_command(manifest)
    if not command or not manifest.lock:
        raise ProjectError("found no uv.lock, poetry.lock or pdm.lock among the setup files")
    with without_source(manifest) as copy:
        is_uv = command[1] == "lock"
        environment.run(
            *command, cwd=copy, variables={"UV_PYTHON": str(environment.python) if is_uv else sys.executable}
        )
        shutil.copyfile(copy / os.path.relpath(manifest.lock), manifest.lock)


def _preferred_minor(needs: Needs, given: str | None) -> int:
    if given and given != FROM_PINS:
        return int(given.removeprefix("3."))
    if named := interpreter.named_version(needs.manifest.folder):
        return named[0]
    return _minor_for_pins(needs) if given else sys.version_info.minor


def _minor_for_pins(needs: Needs) -> int:
    """The image's, unless the pinned releases are older than it. The index knows what they were built for, and when."""
    own = sys.version_info.minor
    locked = [pin.line for pin in read_pins(needs.manifest.lock)]
    exact = (re.match(r"[^=<>;]+==[\w.]+(?=$|[\s;])", line) for line in needs.lines + locked if applies(line, own))
    pins = {name_of(found[0]): found[0] for found in exact if found}
    # These can still rule out an old Python.
    others = [
        line for line in needs.lines if line.startswith("-") or (name_of(line) not in {"", *pins} and "@" not in line)
    ]
    with tempfile.TemporaryDirectory() as folder:
        wanted, output = f"{folder}/wanted.txt", Path(folder, "pylock.toml")
        Path(wanted).write_text("\n".join([*others, *pins.values()]))
        command = ["uv", "pip", "compile", "--no-deps", "--universal", *_uv_options(needs.manifest)]
        command += ["--python", sys.executable, "--output-file", str(output), wanted]
        for lowest in range(interpreter.OLDEST_GUESS, own):
            if subprocess.run([*command, f"--python-version=3.{lowest}"], capture_output=True).returncode == 0:
                found = [pin for pin in read_pins(output) if pin.name in pins]
                newest = interpreter.newest_for(found, by_date=len(pins) > 2 and needs.names <= pins.keys())
                return max(lowest, min(own, newest))
    return own


def _make_environment(environment: Environment, needs: Needs, preferred: int) -> bool:
    """Unless the one that the image has made will do. Says whether it made one."""
    minor, patches = interpreter.choose(preferred, [project.requires_python for project in needs.projects.values()])
    python: Path | str = sys.executable
    if minor != sys.version_info.minor or sys.version_info.micro not in patches:
        print(f"Installing Python 3.{minor} from conda-forge", flush=True)
        environment.run("patchkiln-conda", environment.folder / "python", interpreter.conda_spec(minor, patches))
        python = environment.folder / "python/bin/python"
    elif environment.python.exists():
        return False
    for link in environment.folder.glob("bin/python*"):
        link.unlink()
    for folder in environment.folder.glob("lib/python3*"):
        shutil.rmtree(folder)
    options = ["--quiet", "--no-config", "--no-project", "--allow-existing"]
    environment.run("uv", "venv", *options, "--python", python, environment.folder)
    _install(environment, needs.manifest, seed_packages(needs), apart=True)
    return True


def seed_packages(needs: Needs) -> list[str]:
    """What `python -m venv` would bring. Old packages import pkg_resources, of which later releases of setuptools warn.

    A project that is built with setuptools may need a recent one, and so gets the last that has pkg_resources at all.
    """
    builders = {name_of(line) for one in needs.projects.values() if one.is_package for line in one.build_requirements}
    return ["pip", f"setuptools<{80 if 'setuptools' in builders else 66} ; python_version < '3.12'"]


def _sync(environment: Environment, needs: Needs) -> None:
    # Neither --frozen nor --locked: a batch that bumps a dependency is tested against the new one.
    options = [f"--{kind}={name}" for kind, name in needs.selected] + ["--all-packages"] * bool(needs.manifest.members)
    with without_source(needs.manifest) as copy:
        sync = ["uv", "sync", "--inexact", "--no-install-local", "--no-default-groups"]
        environment.run(*sync, "--python", environment.python, *options, cwd=copy)


def _install(environment: Environment, manifest: Manifest, lines: list[str], *, apart: bool = False) -> None:
    """With the lock file's pins wherever they still fit, unless these are `apart` from what it covers."""
    if not any(not line.startswith("-") for line in lines):
        return
    with tempfile.TemporaryDirectory() as folder:
        wanted, pinned = Path(folder, "wanted.txt"), Path(folder, "pinned.txt")
        wanted.write_text("".join(f"{line}\n" for line in lines))
        options: list[str | Path] = ["--python", environment.python, *_uv_options(manifest)]
        if not apart and not manifest.uses_uv and (pins := read_pins(manifest.lock)):
            # uv prefers the versions that it finds in its output file.
            pinned.write_text("".join(f"{pin.line}\n" for pin in reversed(pins)))
            overrides = Path(folder, "overrides.txt")
            overrides.write_text("".join(f"{line}\n" for line in _pdm_overrides(manifest)))
            compile_ = ["uv", "pip", "compile", "--quiet", "--emit-index-url", "--emit-find-links"]
            environment.run(*compile_, *options, "--overrides", overrides, "--output-file", pinned, wanted)
            wanted, options = pinned, [*options, "--no-deps"]
        environment.run("uv", "pip", "install", *options, "--requirement", wanted)


def _pdm_overrides(manifest: Manifest) -> list[str]:
    given = manifest.tool("pdm", "resolution", "overrides")
    return [f"{name}{'==' * str(version)[:1].isdigit()}{version}" for name, version in given.items()]


def _uv_options(manifest: Manifest) -> list[str]:
    """uv refuses to start under settings that ask for another release of it."""
    return ["--no-config"] * ("required-version" in manifest.workspace.tool("uv"))


def _install_tool(environment: Environment, tool: Tool, needs: Needs) -> None:
    name, manifest = name_of(tool.requirement), needs.manifest
    installed = [path.stem.partition("-")[2] for path in environment.site_packages.glob(f"{name}-*.dist-info")]
    has_plugins = set(map(name_of, tool.plugins)) <= needs.names
    if has_plugins and any(version in Requirement(tool.requirement).specifier for version in installed):
        return
    if name == "mypy":  # which must see the project's dependencies
        _install(environment, manifest, [tool.requirement], apart=True)
        return
    # In an environment of its own, its dependencies cannot displace the project's.
    places = {"UV_TOOL_DIR": str(environment.folder / "tools"), "UV_TOOL_BIN_DIR": str(environment.folder / "bin")}
    options = ["--force", *_uv_options(manifest), *(f"--with={plugin}" for plugin in tool.plugins)]
    requirement = tool.requirement.partition(";")[0]
    environment.run("uv", "tool", "install", "--python", environment.python, *options, requirement, variables=places)
