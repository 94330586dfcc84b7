"""The gits that people have. The slow tests fetch the oldest that we support from conda-forge."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster import PATCHKILN, create, toml
from tests.git.helpers import FILES, POEM, script
from tests.support import commit_files, git, make_repo

# Prints the id of a merged candidate whose branch has renamed and edited the same file.
MERGE = """
import sys
from pathlib import Path
from patchkiln.git.repository import Repository
from patchkiln.git.transport import Source
from tests.git.helpers import POEM, candidate

repository = Repository(Source(sys.argv[1]), Path(sys.argv[2]))
tip = repository.tip("main")
base = repository.parent(tip)
ours = repository.write(candidate(base, {"docs/poem.txt": POEM.replace("line 2\\n", "ours\\n")}))
merged = repository.write(candidate(tip, repository.merge(base, ours, tip)))
print(merged, repository.land("copy", None, merged))
"""


def with_git(folder, tmp_path):
    return os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "XDG_CACHE_HOME": str(tmp_path / "cache")}


@pytest.mark.parametrize("command", ["worker", "doctor", "run", "up"])
def test_an_older_git_is_refused_by_name(tmp_path, command):
    repo, old = make_repo(tmp_path / "shop", FILES), script(tmp_path / "bin/git", "echo git version 2.33.8")
    config = tmp_path / "worker.toml"
    config.write_text(toml({"redis_url": f"unix://{tmp_path}/no-redis", "repos": {"shop": {"url": repo}}}))
    arguments = {"worker": ["--config", config], "run": [repo, "--no-checks"]}.get(command, [repo])
    done = subprocess.run(
        [*PATCHKILN, command, *arguments],
        input=json.dumps([create("new")]),
        env=with_git(old.parent, tmp_path),
        capture_output=True,
        text=True,
    )
    assert done.returncode != 0
    said = " ".join((done.stdout + done.stderr).split())
    assert f"Patchkiln needs git 2.34 or later, and {old} is git version 2.33.8." in said


@pytest.fixture(scope="module")
def oldest_git(request):
    """A folder that holds only git 2.34, since its package brings a Perl and a curl along."""
    prefix = request.config.cache.mkdir("oldest-git") / "prefix"
    if not (prefix / "only-git").exists():
        installer = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
        assert installer, "git 2.34 comes from conda-forge, which needs micromamba, mamba or conda"
        options = ["--yes", "--quiet", "--prefix", prefix, "--override-channels", "--channel", "conda-forge"]
        subprocess.run([installer, "create", *options, "git=2.34"], check=True)
        (prefix / "only-git").mkdir()
        for program in prefix.glob("bin/git*"):
            (prefix / "only-git" / program.name).symlink_to(program)
    assert subprocess.check_output([prefix / "only-git/git", "--version"]).startswith(b"git version 2.34.")
    return prefix / "only-git"


@pytest.mark.slow
def test_a_merged_candidate_has_one_id_on_every_git(tmp_path, oldest_git):
    repo, answers = make_repo(tmp_path / "shop.git", FILES), set()
    commit_files(repo, {"docs/poem.txt": None, "verse.txt": POEM.replace("line 30\n", "theirs\n")})
    for name, env in {"old": with_git(oldest_git, tmp_path), "new": os.environ}.items():
        answers.add(subprocess.check_output([sys.executable, "-c", MERGE, repo, tmp_path / name], env=env, text=True))
    assert answers == {f"{git(repo, 'rev-parse', 'copy')} Landed()\n"}
    assert {"ours", "theirs"} <= set(git(repo, "show", "copy:verse.txt").splitlines())


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_tests_that_drive_git_pass_on_the_oldest(tmp_path, oldest_git):
    folders = ["tests/git", "tests/pipeline", "tests/workspace/checkout", "tests/cli/test_checkout.py"]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", "-p", "no:cacheprovider", *folders]
    assert subprocess.run(command, env=with_git(oldest_git, tmp_path), cwd=Path(__file__).parents[2]).returncode == 0
