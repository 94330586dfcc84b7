"""Find the projects of a repository, in any mix of languages, and the members of its workspaces."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from patchkiln.config.manifests import MANIFESTS, parse
from patchkiln.config.paths import matcher
from patchkiln.config.policy import Check
from patchkiln.errors import ConfigError
from patchkiln.init import go, node, python, rust
from patchkiln.init.project import Project, escaped
from patchkiln.init.proposal import Proposal


class Language(NamedTuple):
    name: str
    markers: tuple[str, ...]
    sources: tuple[str, ...]
    propose: Callable[[Project], Proposal]
    members: Callable[[Project], list[str]]  # of a workspace; each a folder in it
    checks: Callable[[Project, Project], dict[str, Check]]  # of a member of that workspace
    local_dependencies: Callable[[Project], list[str]]  # folders


PYTHON = Language(
    "python",
    python.MARKERS,
    ("*.py", "!setup.py", "!conftest.py", "!noxfile.py"),
    python.propose,
    python.members,
    lambda member, _: python.propose(member).checks,
    python.local_dependencies,
)
RUST = Language("rust", rust.MARKERS, ("*.rs",), rust.propose, rust.members, rust.checks, rust.local_dependencies)
GO = Language("go", go.MARKERS, ("*.go", "!tools.go"), go.propose, go.members, go.checks, go.local_dependencies)
NODE = Language(
    "node",
    node.MARKERS,
    ("*.[jt]s", "*.[jt]sx", "*.[cm][jt]s", "*.vue", "*.svelte", "!*.config.*", "!.*"),
    node.propose,
    node.members,
    node.checks,
    node.local_dependencies,
)

# No project is looked for in these folders, even if a workspace lists it.
_NOT_THE_PRODUCT = (
    r"_*(examples?|samples?|demos?|docs?|documentation|tutorials?|templates?|.*fixtures?|test[-_]?data|bench(es|marks?)?"
    r"|fuzz|playgrounds?|vendor(ed)?|(third|3rd)[-_]?party|node_modules|site-packages)_*|.*\{\{.*|\..+"
)
_NEVER = re.compile(_NOT_THE_PRODUCT, re.IGNORECASE)
# A workspace's members may be in these, and so may the only tests of a repository.
_SELDOM = re.compile(r"_*(tests?|testing|e2e|spec|scripts?|ci|hack|deps|extern(al)?|archives?|requirements)_*", re.I)
_MOST_SIDE_BY_SIDE = 6  # checks of one workspace, which share a sandbox's memory


@dataclass
class Found:
    """A project, or a member of a workspace."""

    language: Language
    project: Project
    proposal: Proposal  # of a member's, only the checks count
    members: list["Found"] = field(default_factory=list)
    name: str = ""
    affected_by: list[str] = field(default_factory=list)

    @property
    def path(self) -> str:
        return self.project.path

    @property
    def is_whole_repository(self) -> bool:
        """If it is also the only project, its policy needs no [projects]."""
        return self.path == "." and not self.members

    @property
    def check_names(self) -> list[str]:
        return [name for one in (self, *self.members) for name in one.proposal.checks]


class _Place(NamedTuple):
    path: str
    language: Language


def find_projects(root: Project, also: str = ".") -> tuple[list[Found], list[str]]:
    """The projects, and what could not be read. The folder `also` is looked at whatever its name."""
    places, problems = _places(root, also), []
    members: dict[_Place, list[str]] = {}
    for place in list(places):  # from the outside in
        if place in places:
            try:
                members[place] = _members(root, place)
            except ConfigError as error:
                if place.path in (".", also):
                    raise
                problems.append(f"{error}. So {place.path} has no table here.")
                places.remove(place)
                continue
            places = [other for other in places if other.language != place.language or other.path not in members[place]]

    def look(place: _Place, others: list[_Place]) -> Found:
        return _propose(root, place, members[place], [other.path for other in others])

    # A project's tests are its own only if no project inside it has them.
    kept: list[_Place] = []
    for place in reversed(places):
        if "tests" in look(place, kept).check_names and not _is_part_of_a_package(root, place, places):
            kept.append(place)
    for place in places:
        if place not in kept and (place.path == also != "." or _stands_alone(look(place, kept), kept)):
            kept.append(place)
    if not kept and (places or root.find("*.py")):
        kept = places[:1] or [_Place(".", PYTHON)]
        members.setdefault(kept[0], [])
    found = [look(place, kept) for place in sorted(kept, key=lambda place: (place.path != ".", place.path))]
    _name(found)
    _link(found)
    return found, problems


def _places(root: Project, also: str) -> list[_Place]:
    """Each folder that has a manifest, the outer ones first."""
    places = []
    for language in (PYTHON, RUST, GO, NODE):
        is_marker, folders = matcher(language.markers), set()
        for path in root.find(*(f"**{marker}" for marker in language.markers)):
            parts = path.split("/")
            folders |= {"/".join(parts[:-n]) or "." for n in (1, 2) if is_marker("/".join(parts[-n:]))}
        places += [_Place(folder, language) for folder in sorted(folders) if may_be_a_project(folder, also)]
    if all(place.path != "." for place in places) and root.find("/*.py", "/test*/*.py"):
        places.append(_Place(".", PYTHON))  # it needs no manifest
    return sorted(places, key=lambda place: (place.path != ".", place.path.count("/")))


def may_be_a_project(folder: str, also: str = ".") -> bool:
    names = folder.split("/")
    is_aside = any(_NEVER.fullmatch(name) or _SELDOM.fullmatch(name) for name in names)
    return folder.isprintable() and "\\" not in folder and (folder == also or not is_aside)


def _members(root: Project, place: _Place) -> list[str]:
    """By their paths from the root. Raises ConfigError if a manifest cannot be read."""
    project = root.at(place.path)
    try:
        members = [project.from_root(folder) for folder in place.language.members(project)]
        members = [path for path in members if _is_inside(path, place.path) and path.isprintable()]
        _propose(root, place, members, [])
        return members
    except (TypeError, AttributeError) as error:
        raise ConfigError(f"a manifest in {project.folder} has a value of the wrong kind ({error})") from None


def _propose(root: Project, place: _Place, members: list[str], others: list[str]) -> Found:
    def view(path: str) -> Project:
        inner = {other for other in (*members, *others) if _is_inside(other, path)}
        return root.at(path, without=(posixpath.relpath(other, path) for other in inner))

    language, project = place.language, view(place.path)
    found = Found(language, project, language.propose(project))
    # Settings for pytest are no sign of tests in a folder that only holds other projects.
    if language is PYTHON and project.nested and not _has_python_tests(project):
        found.proposal.checks.pop("tests", None)
    examples = [path for path in members if any(map(_NEVER.fullmatch, posixpath.relpath(path, place.path).split("/")))]
    for member in map(view, (path for path in members if path not in examples)):
        found.members.append(Found(language, member, Proposal("", checks=language.checks(member, project))))
    if examples and language is RUST:
        found.proposal.checks |= rust.example_checks(project, [posixpath.relpath(one, place.path) for one in examples])
    if not any(member.proposal.checks for member in found.members):
        found.members = []
    elif language is RUST or len(found.check_names) > _MOST_SIDE_BY_SIDE:  # cargo lets one build run at a time
        found.proposal.parallel = False
    return found


def _has_python_tests(project: Project) -> bool:
    files = project.find("test*.py", "*_test.py", "**/test*/**/*.py", "!conftest.py", "!__init__.py")
    return any(not any(map(_NEVER.fullmatch, path.split("/")[:-1])) for path in files)


def _is_part_of_a_package(root: Project, place: _Place, places: list[_Place]) -> bool:
    """Whether it is only a folder of a Python package that has a requirements file or settings of its own."""

    def is_package(path: str) -> bool:
        project = root.at(path)
        return project.has("setup.py") or bool(parse("pyproject.toml", project.text("pyproject.toml").encode()).name)

    around = (other.path for other in places if other.language is PYTHON and _is_inside(place.path, other.path))
    return place.language is PYTHON and not is_package(place.path) and any(map(is_package, around))


def _stands_alone(found: Found, kept: list[_Place]) -> bool:
    """Whether a project without tests is more than another one's tooling."""
    around = [place for place in kept if place.path == found.path or _is_inside(found.path, place.path)]
    if any(place.path == found.path or place.language is found.language for place in around):
        return False
    sources = (path for one in (found, *found.members) for path in one.project.find(*found.language.sources))
    has_code = any(may_be_a_project(posixpath.dirname(path)) for path in sources)
    has_code &= bool(found.project.find(*found.language.markers))  # or else they are loose scripts
    # Python builds its extensions itself.
    is_extension = found.language is RUST and any(place.language is PYTHON for place in around)
    return has_code and not is_extension and (not around or bool(found.check_names))


def _name(found: list[Found]) -> None:
    """After its folder, with as much of its path, or its language, as tells it from the others."""
    everyone = list(_with_members(found))

    def choices(one: Found) -> list[str]:
        path = "root" if one.path == "." else one.path
        names = [posixpath.basename(path), path, f"{path}-{one.language.name}"]
        return [re.sub(r"[^A-Za-z0-9_-]+", "-", name)[-50:].strip("-") or "project" for name in names]

    uses = Counter(name for one in everyone for name in set(choices(one)))
    for number, one in enumerate(everyone, 1):
        one.name = next((name for name in choices(one) if uses[name] == 1), f"{choices(one)[0]}-{number}")


def _link(found: list[Found]) -> None:
    """Fill `affected_by` with the links that a worker could not read from the manifests."""
    everyone = list(_with_members(found))
    for one in found:
        folders = list(map(one.project.from_root, one.language.local_dependencies(one.project)))
        # A project inside another may be built into it, as a Rust extension is into a Python package.
        manifests = "".join(one.project.text(name) for name in (*MANIFESTS, "setup.py"))
        for inner in one.project.nested:
            if re.search(rf"""["'/]{re.escape(inner)}["'/]""", manifests):
                folders.append(one.project.from_root(inner))
        own = {one.path, *(member.path for member in one.members)}
        for folder in (folder for folder in dict.fromkeys(folders) if folder not in own):
            if names := [other.name for other in everyone if other.path == folder]:
                one.affected_by += names
            elif folder != "." and not folder.startswith("..") and not _is_inside(folder, one.path):
                one.affected_by.append(f"/{escaped(folder)}/")
        for member in one.members if one.language is GO else ():
            imported = go.imported_siblings(member.project, one.project)
            member.affected_by = [o.name for o in one.members if o.path in imported and o is not member]
        if one.language is not PYTHON and any(o.path == one.path and o.language is PYTHON for o in found):
            for name, check in one.proposal.checks.items():
                one.proposal.checks[name] = check.model_copy(update={"paths": check.paths or ["*", "!*.py"]})


def _with_members(found: list[Found]) -> Iterator[Found]:
    for one in found:
        yield from (one, *one.members)


def _is_inside(path: str, folder: str) -> bool:
    return path != folder and (folder == "." or path.startswith(f"{folder}/"))
