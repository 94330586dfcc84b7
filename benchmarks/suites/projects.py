"""The projects, each as its files, the files of an earlier version, and the policy that `init` writes for it."""

import functools
import hashlib
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.inputs import CACHE
from patchkiln.config.policy import POLICY_FILE, PolicyLayer, parse_policy
from tests.cluster import PATCHKILN
from tests.projects.sources import crate, debian_source, sdist
from tests.support import git, make_repo

Files = dict[str, tuple[int, bytes]]  # the mode and content of each path
COMMITS_BACK = 30  # how far a named folder's history is searched for real changes


@dataclass(frozen=True)
class Release:
    fetch: Callable[[Path, str, str], Path]
    package: str
    version: str
    earlier: str
    runs: int = 3
    generated: tuple[str, ...] = ()  # files of the archive that its build wrote


RELEASES = {
    "click": Release(sdist, "click", "8.3.1", "8.3.0"),
    "werkzeug": Release(sdist, "werkzeug", "3.1.4", "3.1.3", runs=2),
    "arrow": Release(sdist, "arrow", "1.4.0", "1.3.0", runs=2),
    "packaging": Release(sdist, "packaging", "25.0", "24.2", runs=1),
    "humanize": Release(sdist, "humanize", "4.14.0", "4.13.0", generated=("src/humanize/_version.py",)),
    "cachetools": Release(sdist, "cachetools", "6.2.0", "5.5.2"),
    "tabulate": Release(sdist, "tabulate", "0.10.0", "0.9.0"),
    "semver": Release(crate, "semver", "1.0.26", "1.0.23"),
    "mux": Release(debian_source, "golang-github-gorilla-mux", "trixie", "bookworm"),
    "networkx": Release(sdist, "networkx", "3.6.1", "3.6", runs=1),
}


@dataclass(frozen=True, eq=False)
class Project:
    name: str
    files: Files  # without a policy
    earlier: Files
    tag: str = "v1.0"
    runs: int = 3
    own_policy: bytes | None = None

    @functools.cached_property
    def digest(self) -> str:
        return digest(sorted(self.files.items()))

    @functools.cached_property
    def policy_file(self) -> bytes:
        if self.own_policy:
            return self.own_policy
        with tempfile.TemporaryDirectory() as folder:
            checkout = self.make_repo(Path(folder), bare=False)
            subprocess.run([*PATCHKILN, "init", checkout], stdin=subprocess.DEVNULL, capture_output=True, check=True)
            return (checkout / POLICY_FILE).read_bytes()

    @property
    def policy(self) -> PolicyLayer:
        return parse_policy(self.policy_file)

    @property
    def env(self) -> dict[str, str]:
        """What everyone's commands get on top of the policy. Go would skip the tests that have passed before."""
        flags = self.policy.env.get("GOFLAGS", "-modcacherw")
        return {"GOFLAGS": f"{flags} -count=1"} if "go.mod" in self.files else {}

    def text(self, path: str) -> str:
        return self.files[path][1].decode()

    def make_repo(self, folder: Path, bare: bool = True) -> Path:
        git(make_repo(folder, self.files, bare=bare), "tag", self.tag, "main")
        return folder


def load(name: str) -> Project:
    """One of RELEASES, or the git repository in a folder."""
    if name not in RELEASES:
        return _from_folder(Path(name).resolve())
    release = RELEASES[name]
    tag = f"v{release.version}" if release.version[0].isdigit() else Project.tag
    return Project(name, _released(release, release.version), _released(release, release.earlier), tag, release.runs)


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


def _released(release: Release, version: str) -> Files:
    """A release's files as its repository has them."""
    files = _read(release.fetch(CACHE / "downloads", release.package, version))
    built = ("PKG-INFO", *release.generated)
    return {path: file for path, file in files.items() if path not in built and ".egg-info/" not in path}


def _from_folder(folder: Path) -> Project:
    """Its last commit. A policy that is committed there is used in place of `init`'s."""
    commits = git(folder, "rev-list", "--first-parent", f"--max-count={COMMITS_BACK}", "HEAD").split()
    files, earlier = _committed(folder, commits[0]), _committed(folder, commits[-1])
    _, policy = files.pop(POLICY_FILE, (0, None))
    tags = git(folder, "tag", "--merged", "HEAD", "--sort=-creatordate").split()
    return Project(folder.name, files, earlier, next(iter(tags), Project.tag), own_policy=policy)


def _committed(repo: Path, commit: str) -> Files:
    with tempfile.TemporaryDirectory() as folder:
        git(folder, "clone", "-q", "--shared", "--no-checkout", repo, ".")
        git(folder, "checkout", "-q", commit)
        return _read(Path(folder))


def _read(folder: Path) -> Files:
    files = {}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_symlink():
            files[name] = 0o120000, bytes(path.readlink())
        elif path.is_file() and not name.startswith(".git/"):
            files[name] = 0o100755 if path.stat().st_mode & 0o100 else 0o100644, path.read_bytes()
    return files
