import json
import os
import shutil
import subprocess

import pytest

from patchkiln.git import local
from patchkiln.git.repository import Repository
from patchkiln.git.transport import Source
from patchkiln.workspace.backends import make_backend
from tests.cluster import PATCHKILN, sandbox_kind, update
from tests.support import commit_files, git, make_repo

UNKNOWN_OPTION = 129  # git's exit status


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    yield folder
    make_backend(sandbox_kind(), folder / "patchkiln").sweep(0)


@pytest.fixture
def origin(tmp_path):
    origin = make_repo(tmp_path / "origin.git", {"a.txt": "zero\n", "far/b.txt": f"{tmp_path}\n"})
    commit_files(origin, {"a.txt": "one\n"})
    git(origin, "config", "uploadpack.allowFilter", "true")
    git(origin, "config", "uploadpack.allowAnySHA1InWant", "true")
    return origin


def clone(origin, *options):
    git(origin.parent, "clone", "--quiet", *options, f"file://{origin}", "clone")
    assert "?" in git(origin.parent / "clone", "rev-list", "--objects", "--all", "--missing=print")
    return origin.parent / "clone"


def run(cache, repo, *options, edit=("one", "uno")):
    command = [*PATCHKILN, "run", repo, "--json", "--check", "grep uno a.txt && test -s far/b.txt", *options]
    batch, env = json.dumps([update("a.txt", *edit)]), os.environ | {"XDG_CACHE_HOME": str(cache)}
    return json.loads(subprocess.run(command, input=batch, env=env, stdout=subprocess.PIPE, text=True).stdout)


@pytest.mark.parametrize("kind", ["blob:none", "tree:0"])
@pytest.mark.extended
def test_a_job_lands_on_what_is_checked_out(cache, origin, kind):
    repo = clone(origin, f"--filter={kind}")
    result = run(cache, repo, "--branch", "main")
    assert (result["status"], (repo / "a.txt").read_text()) == ("committed", "uno\n"), result["summary"]


@pytest.mark.parametrize(
    ("cloning", "base", "old"),
    [
        (["--filter=blob:none", "--sparse"], "main", "one"),
        (["--filter=blob:none"], "main~", "zero"),
        (["--filter=tree:0"], "main~", "zero"),
    ],
)
@pytest.mark.extended
def test_files_that_were_never_fetched_are_explained_and_the_advice_works(cache, origin, cloning, base, old):
    repo = clone(origin, *cloning)
    result = run(cache, repo, "--base", base, edit=(old, "uno"))
    assert (result["status"], f"{repo} is a partial clone" in result["summary"]) == ("error", True), result["summary"]
    advice = result["summary"].split("`")[1].split()
    if subprocess.run(advice, cwd=repo, capture_output=True).returncode == UNKNOWN_OPTION:
        shutil.rmtree(repo)  # before git 2.36, only the other advice works
        git(origin.parent, "clone", "--quiet", origin, repo)
    assert run(cache, repo, "--base", base, edit=(old, "uno"))["status"] == "committed"


def test_naming_a_commit_does_not_fetch_it(tmp_path, origin):
    repo = clone(origin, "--filter=blob:none")
    unseen = commit_files(origin, {"a.txt": "unseen\n"}, branch="other")
    packs, repository = sorted(repo.glob(".git/objects/pack/*")), Repository(Source(str(repo)), tmp_path / "data")
    assert repository.resolve(unseen) is None
    repository.close()
    assert sorted(repo.glob(".git/objects/pack/*")) == packs


def test_maintenance_packs_what_has_piled_up(tmp_path, origin, monkeypatch):
    repo = clone(origin, "--filter=blob:none")
    tip = commit_files(repo, {"new.txt": "new\n"})
    monkeypatch.setattr(local, "LOOSE_LIMIT", -1)
    repository = Repository(Source(str(repo)), tmp_path / "data")
    repository.maintain()
    repository.close()
    assert not (repo / ".git/objects" / tip[:2] / tip[2:]).exists()
    git(repo, "fsck", "--strict")
