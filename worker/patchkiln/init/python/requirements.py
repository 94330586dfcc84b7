"""Choosing, among a Python project's lists of dependencies, those that its checks need."""

import contextlib
import re
from collections.abc import Iterable, Iterator

from patchkiln.helpers.python.files import ProjectError, strings, table
from patchkiln.helpers.python.manifest import Manifest, name_of, normal
from patchkiln.helpers.python.needs import Needs, Source, applies
from patchkiln.init.project import Project
from patchkiln.init.python.habits import Habits

Offers = dict[Source, set[str]]  # the packages that each list brings

_FILES = ("/*requirements*.txt", "/requirements*/*.txt", "/test*/*requirements*.txt", "/test*/requirements/*.txt")
_SHARED_FILES = ("requirements-test.txt", "test-requirements.txt", "requirements-dev.txt", "dev-requirements.txt")
_MAIN_FILES = re.compile(r"requirements([/_-](base|main|common))?\.txt")
_FOR_TESTS = re.compile(r"(^|[/_-])(tests?|testing)([/_-](require|requirements))?(\.txt)?$")
_FOR_DEVELOPMENT = re.compile(r"(^|[/_-])(dev|devel|develop|development|local)([/_-]requirements)?(\.txt)?$")
_FOR_OTHER_WORK = re.compile(
    r"(^|[/_.-])(docs?|bench\w*|release|publish|deploy|examples?|min\w*|lowest|gpu|cuda)($|[/_.-])"
)
_UNUSUAL_FACTOR = re.compile(
    r"main|master|dev|latest|nightly|upstream|min|lowest|oldest|pypy|mysql|maria|postg|^pg|oracle"
    r"|lint|docs|mypy|flake8|typ"
)
_INSTALLERS = {"pip", "poetry", "pdm", "pipenv", "uv", "hatch", "tox", "nox", "setuptools", "wheel"}


def offers(project: Project, manifest: Manifest, minor: int) -> Offers:
    """Every list that the project has. One that cannot be read is left out."""
    manifests = [manifest, *map(Manifest, manifest.members)]
    sources = [Source("extra", name) for one in manifests for name in one.extras]
    sources += [Source("all-extras")] * bool(sources)
    sources += [Source("group", name) for one in manifests for name in one.groups]
    sources += [Source("hatch", name) for name in manifest.hatch_environments]
    shared = [path for name in _SHARED_FILES if (path := project.upwards(name))]
    sources += [Source("requirement", path) for path in [*project.find(*_FILES), *shared]]
    with contextlib.suppress(ProjectError):
        sources += _tox_environment(manifest, minor)
    found = {}
    for source in dict.fromkeys(sources):
        try:
            found[source] = {
                name_of(line) for line in Needs(manifest, [source], main=False).lines if applies(line, minor)
            } - {""}
        except ProjectError:
            if _MAIN_FILES.fullmatch(source.name):
                raise
    return found


def usual_lists(manifest: Manifest, habits: Habits, offered: Offers, *, is_application: bool) -> list[Source]:
    """The main lists, those that are named for tests, and those that the project's own commands install for them."""
    usable = _usable(offered)
    files = [source for source in usable if source.kind == "requirement" and not source.name.startswith("../")]
    from_tox = [s for s in usable if s.kind == "tox" and usable[s] - _INSTALLERS and not manifest.lock]
    # Beside a lock file, requirements.txt is mostly an export of it. If tox needs the file, it names it.
    chosen = [source for source in files if _MAIN_FILES.fullmatch(source.name) and not (manifest.lock or from_tox)]
    chosen += from_tox or [source for source in usable if source.kind != "tox" and _FOR_TESTS.search(source.name)]
    named = [source for source in _named_by(habits, manifest) if source in usable]
    chosen += [source for source in named if not from_tox or "extra" in source.kind]
    if is_application and not from_tox:  # its settings may name any of these, in a string
        chosen += [source for source in files if _FOR_DEVELOPMENT.search(source.name)][:1]
    return list(dict.fromkeys(chosen))


def choose(
    manifest: Manifest, habits: Habits, offered: Offers, wanted: Iterable[set[str]], so_far: list[Source]
) -> list[Source]:
    """Add the shortest list that brings each package that is lacking. A package is given by the names it may have."""
    usable, in_ci, chosen = _usable(offered), _installed_by(habits), list(so_far)
    have = Needs(manifest, chosen).names
    for names in wanted:
        if names & have:
            continue
        if brings := [source for source in usable if names & usable[source]]:
            # A list for type checking often names pytest too, but not what the tests need.
            best = min(
                brings,
                key=lambda s: (
                    s.name.startswith("../"),
                    "pytest" in names and not _FOR_DEVELOPMENT.search(s.name) and s != ("hatch", "default"),
                    s.kind in ("tox", "all-extras"),
                    len(usable[s]),
                ),
            )
            chosen.append(best)
            have |= usable[best]
        elif found := sorted(names & in_ci.keys()):
            chosen.append(Source("package", in_ci[found[0]]))
            have.add(found[0])
    chosen += [
        Source("package", line) for name, line in in_ci.items() if name.startswith("pytest-") and name not in have
    ]
    return list(dict.fromkeys(chosen))


def _usable(offered: Offers) -> Offers:
    return {source: names for source, names in offered.items() if not _FOR_OTHER_WORK.search(source.name)}


def _tox_environment(manifest: Manifest, minor: int) -> list[Source]:
    """The last ordinary one that runs tests on this Python. Lists run from the oldest dependencies to the newest."""
    tox, own = manifest.tox, (f"py3{minor}", f"py3.{minor}", f"3.{minor}")
    names = [name for name in tox.environments() if re.search(r"(^|-)(py\d*|(py)?3\.\d+)($|-)", name)]
    names = [name for name in names if not any(map(_UNUSUAL_FACTOR.search, name.split("-")))]
    fitting = [name for name in names if any(factor in own for factor in name.split("-"))]
    if not fitting and names:
        fitting = [re.sub(r"(^|-)(py\d*|(py)?3\.\d+)(?=$|-)", rf"\1{own[0]}", names[-1])]
    name = own[0] if own[0] in fitting or not fitting else fitting[-1]
    return [Source("tox", name)] if re.search(r"test", " ".join(tox.setting(name, "commands"))) else []


def _named_by(habits: Habits, manifest: Manifest) -> Iterator[Source]:
    """The lists that the project's own commands install for its tests."""
    job = habits.test_jobs[0].commands if habits.test_jobs else ""
    lines = [line for line in habits.commands.splitlines() if re.search(r"\b(uv|poetry|pdm) run\b.*\bpytest\b", line)]
    text = "\n".join([job, *lines])
    for kind, pattern in (
        ("extra", r"""\.["']?\[([\w, -]+)\]"""),
        ("extra", r"""(?:--extras?|\s-E|\s-G)[ =]+("[\w, -]+"|[\w,-]+)"""),
        ("group", r"""(?:--group|--with|\s-d?G)[ =]+["']?([\w,-]+)"""),
    ):
        yield from (
            Source(kind, normal(n)) for names in re.findall(pattern, text) for n in re.findall(r"[\w-]+", names)
        )
    yield from (Source("requirement", path) for path in re.findall(r"\s-U?r *(?:\./)?([\w./-]+)", text))
    if re.search(r"--all-extras|-G ?:all", text) and "conflicts" not in manifest.tool("uv"):
        yield Source("all-extras")

    # These tools install some groups without being asked.
    if manifest.lock or re.search(r"\b(uv (run|sync)|(poetry|pdm) install)\b", text):
        defaults = manifest.tool("uv").get("default-groups", ["dev"])
        names = list(manifest.groups) if defaults == "all" else strings(defaults)
        names += [name for name, group in manifest.tool("poetry", "group").items() if not table(group).get("optional")]
        yield from (Source("group", normal(name)) for name in [*names, *manifest.tool("pdm", "dev-dependencies")])
    for key, kind in ("extras", "extra"), ("dependency_groups", "group"):
        with contextlib.suppress(ProjectError):
            if manifest.lock:  # tox's own list of packages would leave the pins behind
                yield from (
                    Source(kind, normal(name))
                    for name in re.findall(r"[\w.-]+", " ".join(manifest.tox.setting("py", key)))
                )


def _installed_by(habits: Habits) -> dict[str, str]:
    """The requirements that the project's CI gives to pip itself, by name."""
    text = re.sub(
        r"[=~<>]=?\$\{\{.*?\}\}[\w.*]*|\$\{\{.*?\}\}", "", "\n".join(job.commands for job in habits.test_jobs[:1])
    )
    words = [word.strip("\"'") for line in re.findall(r"\bpip3? install ([^\n&;|#]*)", text) for word in line.split()]
    return {
        name_of(word): word for word in words if re.fullmatch(r"\w[\w.-]*(\[[\w,-]+\])?([=~<>!]=?[\d.*]+,?)*", word)
    }
