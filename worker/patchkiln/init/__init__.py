"""`patchkiln init`: find the projects of a repository, and write a first `patchkiln.toml` for them."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from patchkiln.config.policy import POLICY_FILE
from patchkiln.errors import BadRequest
from patchkiln.init.discovery import Found, find_projects, may_be_a_project
from patchkiln.init.project import Project, git
from patchkiln.init.rendering import render
from patchkiln.text import encodable, printable, some

_OTHER_MANIFESTS = ("pom.xml", "build.gradle*", "Gemfile", "composer.json", "*.csproj", "mix.exs", "deno.json*")
_IF_UNUSED = "If no check needs it, give it `update = none` in .gitmodules."


def propose(folder: Path) -> str:
    """The text of a policy for the repository whose root is `folder`. None of its code is run."""
    return _propose(folder, ".")[0]


def write_policy(folder: Path, *, force: bool = False) -> tuple[Path, list[str]]:
    """Write the policy at the root of the folder's repository. Returns the file and its TODO items."""
    root, below = _root_of(folder)
    path = root / POLICY_FILE
    if path.is_symlink() or (path.exists() and not force):
        raise BadRequest(f"{path} is a link" if path.is_symlink() else f"{path} exists already; --force replaces it")
    text, todo = _propose(root, below)
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise BadRequest(f"cannot write {path}: {error.strerror}") from None
    return path, todo


def _root_of(folder: Path) -> tuple[Path, str]:
    """The root, and the way from there to the folder. One that git ignores or does not know is its own root."""
    if not folder.is_dir() or not git(folder, "ls-files", "--cached", "--others", "--exclude-standard"):
        return folder, "."
    below = git(folder, "rev-parse", "--show-prefix").removesuffix("\n").rstrip("/")
    return (folder.resolve().parents[below.count("/")], below) if below else (folder, ".")


def _propose(folder: Path, also: str) -> tuple[str, list[str]]:
    if not folder.is_dir():
        raise BadRequest(f"{folder} is not a folder")
    root = Project(folder)
    found, problems = find_projects(root, also)
    if not found:
        problem = f"found no Python, Node, Go or Rust project in {folder}: write its {POLICY_FILE} by hand."
        raise BadRequest(" ".join([problem, *problems]))
    todo = [*problems, *_of_projects(found), *_of_submodules(root), *_of_other_languages(root, found)]
    todo = [" ".join(printable(encodable(item)).split()) for item in todo]
    return render(found, todo), todo


def _of_projects(found: list[Found]) -> Iterator[str]:
    is_single = len(found) == 1 and found[0].is_whole_repository
    for one in found:
        where = "" if is_single else f"in project {one.name}, "
        yield from (where + item for item in one.proposal.todo)
        if "tests" not in one.check_names:
            yield f"{where}no tests were found. Add a check named `tests`, with a `run` command."
        if unchecked := [member.name for member in one.members if not member.proposal.checks]:
            yield f"no tests were found for {some(unchecked)}. Add a check to each that has code of its own."


def _of_submodules(root: Project) -> Iterator[str]:
    """A sandbox gets a submodule from the clone, or else from the repository's own host."""
    settings = git(root.folder, "config", "--no-includes", "--file", ".gitmodules", "--list", "-z")
    keys = {key: value for key, _, value in (record.partition("\n") for record in settings.split("\0"))}
    origin = _host(git(root.folder, "config", "remote.origin.url"))
    for key, path in keys.items():
        module = key.removesuffix(".path")
        if module == key or path.rstrip("/") not in root.files or keys.get(f"{module}.update") == "none":
            continue
        host = _host(keys.get(f"{module}.url", ""))
        if not (root.folder / path / ".git").exists():
            yield f"the submodule {path} is not checked out. Run `git submodule update --init`. {_IF_UNUSED}"
        if host and origin and host != origin:
            yield f"the submodule {path} is on {host}. Mirror it on {origin}, where workers fetch from. {_IF_UNUSED}"


def _host(url: str) -> str | None:
    found = re.match(r"(?:\w+://)?(?:[^/@]*@)?(\w[\w.-]*)[:/]", url) if ":" in url else None
    return found[1].lower() if found else None


def _of_other_languages(root: Project, found: list[Found]) -> Iterator[str]:
    known = {one.path for one in found}
    others = [
        path
        for path in root.find(*_OTHER_MANIFESTS)
        if may_be_a_project(posixpath.dirname(path)) and (posixpath.dirname(path) or ".") not in known
    ]
    if others:
        yield f"`init` does not know the toolchain of {some(others, 3)}. Add a project with an image and checks for it."
