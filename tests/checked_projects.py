"""Fixtures for checks and workspaces: a real repository, sandbox and Checker, with no queue or pipeline."""

import dataclasses
from contextlib import closing
from queue import Queue

import pytest

from patchkiln.checks.checker import Checker
from patchkiln.config.operator import local_repo
from patchkiln.git.commit import COMMITTER, Candidate, Signature
from patchkiln.git.repository import Repository
from patchkiln.git.transport import Source
from patchkiln.interrupt import Interrupt
from patchkiln.tree import REGULAR, File
from patchkiln.workspace.request import CheckRequest
from patchkiln_sandbox.archive import archive
from tests.conftest import engine_answers
from tests.support import commit_files, make_repo


@pytest.fixture(scope="session")
def backend(tmp_path_factory):
    if engine_answers():
        from patchkiln_sandbox.docker.backend import DockerBackend as Backend
    else:
        from patchkiln_sandbox.bubblewrap.backend import BubblewrapBackend as Backend
    data_dir = tmp_path_factory.mktemp("sandboxes")
    with closing(Backend(data_dir)) as real:
        yield real
    with closing(Backend(data_dir)) as janitor:
        janitor.sweep(0)


class Watched:
    """The real backend, with a note of what one test asks of it. It outlives the test's services."""

    def __init__(self, real):
        self.real, self.opened, self.built, self.retired = real, [], [], []
        # What /kiln/weather holds in each of the next sandboxes, the last for good: it stands for a flake's cause.
        self.weather = []
        self.started_ahead = Queue()

    def __getattr__(self, name):
        return getattr(self.real, name)

    def open(self, spec):
        if spec.background:  # other tests' containers would starve it
            return self.real.open(dataclasses.replace(spec, background=False))
        self.opened.append(spec)
        sandbox = self.real.open(spec)
        if self.weather:
            now = self.weather.pop(0) if self.weather[1:] else self.weather[0]
            sandbox.write(archive({"weather": File(REGULAR, now.encode())}))
        return sandbox

    def build_layer(self, key, spec, build):
        def noted(sandbox):
            self.built.append(key)
            build(sandbox)

        self.real.build_layer(key, dataclasses.replace(spec, background=False), noted)

    def start_ahead(self, spec):
        self.real.start_ahead(spec)
        self.started_ahead.put(spec)

    def retire(self, spec):
        self.retired.append(spec)
        self.real.retire(spec)

    def close(self):
        pass


class Cache(dict):
    puts = 0

    def put(self, key, value):
        self.puts += 1
        self[key] = value


class Project:
    """A real repository with a Checker. `policy` holds the keys of an operator's entry."""

    def __init__(self, folder, backend, files, background=False, **policy):
        self.path = make_repo(folder / "project.git", files)
        self.data_dir, self.backend = folder / "data", Watched(backend)
        self.repository = Repository(Source(str(self.path)), folder / "git")
        self.policy = {"warm": [], "checks": {"check": {"run": "true"}}} | policy
        self.cache, self.events = Cache(), []
        self.service = self.new_service(background)

    def new_service(self, background=False):
        return Checker(lambda: self.backend, self.data_dir, background=background)

    def land(self, files, branch="main"):
        return commit_files(self.path, files, branch)

    def request(self, files, check=None, branch="main", **options):
        """A batch on the branch's tip. Options are fields of CheckRequest, or else keys of the policy."""
        fields = {field.name for field in dataclasses.fields(CheckRequest)} & options.keys()
        given = {name: options.pop(name) for name in fields}
        policy = self.policy | options | ({"checks": {"check": {"run": check}}} if check else {})
        config = local_repo(self.path, {key: value for key, value in policy.items() if value is not None})
        self.repository.refresh()  # as every job does
        tip, signature = self.repository.tip(branch), Signature(*COMMITTER, 1_800_000_000)
        parent = given.pop("parent", tip)
        changes = {path: as_file(content) for path, content in files.items()}
        commit = self.repository.write(Candidate(parent, changes, "Batch\n", signature, signature))
        given = {"interrupt": Interrupt(), "emit": self.events.append, "cache": self.cache} | given
        return CheckRequest(config, config.policy(None), self.repository, parent, commit, tip, **given)

    def run(self, files, check=None, **options):
        return self.decide(self.request(files, check, **options))

    def decide(self, request):
        return request.gate.decide(self.service.check(request))

    def shows(self, files, check, **options):
        """The log of a check that must pass."""
        verdict = self.run(files, check, **options)
        assert verdict.passed, verdict.summary
        return verdict.checks[0].log

    def fix(self, files, **options):
        return self.service.fix(self.request(files, **options))

    def settle(self):
        """Wait for the background work that earlier jobs started."""
        self.service._started.renewer.settle()

    def stages(self):
        return [event.data["stage"] for event in self.events if event.type == "stage"]

    def close(self):
        self.service.close()
        self.repository.close()


def as_file(content):
    if content is None or isinstance(content, File):
        return content
    return File(REGULAR, content.encode())


@pytest.fixture
def project(tmp_path_factory, backend):
    made = []

    def make(files=None, **policy):
        made.append(Project(tmp_path_factory.mktemp("project"), backend, files or {"a.txt": "a\n"}, **policy))
        return made[-1]

    yield make
    for one in made:
        one.close()


@pytest.fixture(scope="session")
def _plain(tmp_path_factory, backend):
    files = {"a.txt": "a\n", "pkg/one.py": "1\n", "pkg/deep/two.py": "2\n", "link": (0o120000, "a.txt")}
    made = Project(tmp_path_factory.mktemp("plain"), backend, files)
    yield made
    made.close()


@pytest.fixture
def plain(_plain):
    """One project whose snapshot many tests share. They must not move its branch."""
    for notes in (_plain.events, _plain.cache, _plain.backend.opened):
        notes.clear()
    _plain.cache.puts = 0
    return _plain
