"""What a project's manifests call it, and which packages they say that it depends on."""

import functools
import json
import posixpath
import re
import tomllib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from patchkiln.tree import EXECUTABLE, REGULAR, Tree


class Manifest(NamedTuple):
    name: str | None = None
    needs: frozenset[str] = frozenset()
    aliases: tuple[tuple[str, str], ...] = ()  # a Cargo workspace's own names for packages, with their real ones
    folders: frozenset[str] = frozenset()  # of the packages that it takes by path, which may go by another name there


def manifests_in(tree: Tree, folder: str) -> dict[str, Manifest]:
    """By the name of the file."""
    paths = {kind: posixpath.normpath(f"{folder}/{kind}") for kind in MANIFESTS}
    return {
        kind: parse(kind, tree.read(path))
        for kind, path in paths.items()
        if (entry := tree.entry(path)) and entry.mode in (REGULAR, EXECUTABLE)
    }


@functools.lru_cache(maxsize=2048)
def parse(kind: str, data: bytes) -> Manifest:
    try:
        return MANIFESTS[kind](data.decode("utf-8-sig"))
    except (ValueError, TypeError, AttributeError, RecursionError):  # the project's own tools will say what is wrong
        return Manifest()


def _python(text: str) -> Manifest:
    keys = tomllib.loads(text)
    project, tools = keys.get("project", {}), keys.get("tool", {})
    poetry, uv = tools.get("poetry", {}), tools.get("uv", {})
    lists = [project.get("dependencies", ()), uv.get("dev-dependencies", ())]
    lists += [*project.get("optional-dependencies", {}).values(), *keys.get("dependency-groups", {}).values()]
    lists += [poetry.get("dependencies", ()), poetry.get("dev-dependencies", ())]
    lists += [group.get("dependencies", ()) for group in poetry.get("group", {}).values()]
    lists += [keys.get("build-system", {}).get("requires", ())]
    name = project.get("name") or poetry.get("name")
    needs = frozenset(_python_name(line) for lines in lists for line in lines if isinstance(line, str))
    # uv and Poetry give each package a table, or a list of them.
    sources = [source for table in (uv.get("sources"), *lists) if isinstance(table, dict) for source in table.values()]
    tables = [table for source in sources for table in (source if isinstance(source, list) else [source])]
    folders = frozenset(str(table["path"]) for table in tables if isinstance(table, dict) and "path" in table)
    return Manifest(_python_name(name) if name else None, needs, folders=folders)


def _python_name(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement.strip())[0]).lower()


def _node(text: str) -> Manifest:
    keys, needs, folders = json.loads(text), set[str](), set[str]()
    for kind in ("dependencies", "devDependencies", "peerDependencies", "optionalDependencies"):
        for name, version in (keys.get(kind) or {}).items():
            alias = re.match(r"(?:workspace|npm):(@?[^@]+)@", version)
            needs.add(alias[1] if alias else name)
            if folder := re.fullmatch(r"(?:file:|link:|portal:|(?:workspace:)?(?=\.))(.+)", version):
                folders.add(folder[1])
    return Manifest(str(keys.get("name") or "") or None, frozenset(needs), folders=frozenset(folders))


def _rust(text: str) -> Manifest:
    keys = tomllib.loads(text)
    tables = [
        table
        for scope in (keys, *keys.get("target", {}).values())
        for kind, table in scope.items()
        if kind.endswith("dependencies")
    ]
    return Manifest(
        str(keys.get("package", {}).get("name", "")) or None,
        frozenset(name for table in tables for _, name in _crates(table)),
        tuple(_crates(keys.get("workspace", {}).get("dependencies", {}))),
    )


def _crates(table: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        yield key, str(value.get("package", key)) if isinstance(value, dict) else key


def _go(text: str) -> Manifest:
    name = re.search(r'^module[ \t]+"?([^\s"]+)', text, re.M)
    needs = re.findall(r'^[ \t]*+(?:require[ \t]++)?"?([^\s"]++)"?[ \t]++v\d', text, re.M)
    return Manifest(name[1] if name else None, frozenset(needs))


MANIFESTS: dict[str, Callable[[str], Manifest]] = {
    "pyproject.toml": _python,
    "package.json": _node,
    "Cargo.toml": _rust,
    "go.mod": _go,
}
