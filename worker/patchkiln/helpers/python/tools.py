"""The versions of linters and formatters that a project pins."""

import re
from pathlib import Path
from typing import NamedTuple

from .files import as_list, parse_yaml, read_text, read_toml, strings, table, upwards
from .locks import read_pins
from .manifest import Manifest, name_of

PRE_COMMIT = ".pre-commit-config.yaml"

_HOOKS = {"ruff-check": "ruff", "ruff-format": "ruff", "black-jupyter": "black"}  # other hooks have their tool's name


class Hook(NamedTuple):
    id: str
    version: str  # empty if the hook runs whatever is installed
    arguments: list[str]
    dependencies: list[str]
    files: list[str]  # regular expressions, which a path must all match
    excluded: list[str]

    @property
    def tool(self) -> str:
        return _HOOKS.get(self.id, self.id)


class Tool(NamedTuple):
    requirement: str
    plugins: list[str]
    file: Path | None = None  # that pins it, unless that is a list of dependencies

    @property
    def version(self) -> tuple[int, ...]:
        """The exact one, or nothing."""
        found = re.search(r"==\s*(\d+(?:\.\d+)*)", self.requirement.partition(";")[0])
        return tuple(map(int, found[1].split("."))) if found else ()


def pre_commit_file(folder: Path) -> Path | None:
    return next(filter(Path.is_file, (above / PRE_COMMIT for above in upwards(folder))), None)


def read_hooks(folder: Path) -> list[Hook]:
    path = pre_commit_file(folder)
    text = read_text(path) if path else ""
    # `pre-commit autoupdate --freeze` writes a commit's id, and its tag in a comment.
    given = table(
        parse_yaml(re.sub(r"""rev: *["']?\w{40}["']? +# *(?:frozen: *)?(\S+)""", r"rev: \1", text), PRE_COMMIT)
    )
    hooks = []
    for repository in map(table, as_list(given.get("repos"))):
        version = re.fullmatch(r"v?(\d+\.\d[\w.]*)", str(repository.get("rev")))
        for hook in map(table, as_list(repository.get("hooks"))):
            files, excluded = ([str(one[key]) for one in (given, hook) if key in one] for key in ("files", "exclude"))
            arguments, dependencies = strings(hook.get("args")), strings(hook.get("additional_dependencies"))
            hooks.append(
                Hook(str(hook.get("id")), version[1] if version else "", arguments, dependencies, files, excluded)
            )
    return hooks


def find_tool(name: str, manifest: Manifest, installed: list[str]) -> Tool:
    """The tool as the lock file, a list of dependencies, its own settings or pre-commit pins it, in that order.

    `installed` are the requirements that `setup` installs, which come before those of the manifest's other lists.
    """
    lists = [installed, manifest.main, *manifest.groups.values(), *manifest.extras.values()]
    lines = [re.sub(r"\s+--hash.*", "", line) for one in lists for line in one]
    hook = next((hook for hook in read_hooks(manifest.folder) if hook.tool == name and hook.version), None)
    plugins = list({name_of(one): one for one in reversed(lines) if name_of(one).startswith(f"{name}-")}.values())
    plugins = plugins if name == "flake8" else []
    declared = [Tool(line, plugins) for line in lines if name_of(line) == name]

    found = [Tool(f"{name}=={pin.version}", plugins) for pin in reversed(read_pins(manifest.lock)) if pin.name == name]
    found += [tool for tool in declared if tool.version]
    for file in ("ruff.toml", ".ruff.toml", "pyproject.toml") if name == "ruff" else ():
        settings = manifest.tool("ruff") if file == "pyproject.toml" else read_toml(manifest.folder / file)
        if required := str(settings.get("required-version", "")):
            found.append(Tool(f"ruff{'==' * required[0].isdigit()}{required}", [], manifest.folder / file))
    if hook:
        found.append(Tool(f"{name}=={hook.version}", hook.dependencies, pre_commit_file(manifest.folder)))
    return next(iter(found + declared), Tool(name, []))
