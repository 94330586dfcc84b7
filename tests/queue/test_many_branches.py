"""What a job sends and receives does not follow the number of a remote's branches, and it still sees them rightly."""

import threading

import pytest

from patchkiln.git.waits import RemoteWaits
from patchkiln.interrupt import Interrupt, Interrupted
from tests.cluster import create
from tests.git.helpers import script
from tests.git_servers import HttpsRemote, SshRemote
from tests.support import commit_files, git

BRANCHES = 500  # a list of them takes 45 kB
SMALL = 8000  # bytes


def add_branches(repo, count):
    tip = git(repo, "rev-parse", "main")
    (repo / "packed-refs").write_text("".join(f"{tip} refs/heads/patchkiln/{n:024x}\n" for n in range(count)))


def run(rig, *calls, host="first", **options):
    job = rig.submit(*calls, **options)
    rig.drain(host)
    return job.result(0)


@pytest.fixture
def remote(rig, tmp_path, monkeypatch):
    for name in ("https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    add_branches(rig.repo, BRANCHES)
    with HttpsRemote(tmp_path) as server:
        rig.configure(url=server.url("shop.git"), credential_helper=server.credential_helper, ca_file=server.ca_file)
        server.requests = []
        server.on_request = lambda path: server.requests.append(path.rpartition("/")[2])
        yield server


@pytest.fixture
def warm(rig, remote):
    assert run(rig, create("first")).ok
    remote.moved = 0
    remote.requests.clear()
    return remote


@pytest.mark.parametrize("branch", ["main", None])
def test_a_landing_takes_two_small_requests(rig, warm, branch):
    result = run(rig, create("x"), branch=branch, key="k")
    assert (warm.requests, warm.moved < SMALL) == (["git-upload-pack", "git-receive-pack"], True)
    assert rig.tip(result.branch) == result.commit
    assert result.commit in git(rig.repo, "log", "--format=%B", f"refs/patchkiln/receipt/{result.job_id}")
    git(rig.repo, "fsck", "--strict")


def test_a_branch_that_moves_costs_no_list_of_the_others(rig, warm):
    commit_files(rig.repo, {"before": "1"})
    rig.checks.during = [lambda: commit_files(rig.repo, {"during": "1"})]
    assert run(rig, create("x")).ok
    assert (rig.files(), warm.moved < 3 * SMALL) == ({"first", "before", "during", "x"}, True)


def test_a_direct_push_that_is_refused_or_unanswered(rig, warm):
    warm.replies_to_lose = 1
    assert run(rig, create("x")).commit == rig.tip()
    script(rig.repo / "hooks/pre-receive", "echo 'main is protected' >&2; exit 1")
    assert "main is protected" in run(rig, create("y")).summary


def test_a_direct_push_that_hangs_can_be_ended(rig, warm):
    waits, over = RemoteWaits(Interrupt()), threading.Event()
    warm.on_request = lambda path: path.endswith("/git-receive-pack") and (waits.interrupt.set(), over.wait())
    opened = rig.pipelines["first"].repositories.open(rig.config.repo("shop"))
    with opened as repository, waits.watching(), pytest.raises(Interrupted):
        repository.land("bot/x", None, rig.tip())
    over.set()


def test_gits_own_http_settings_are_never_bypassed(rig, remote, tmp_path):
    (tmp_path / ".gitconfig").write_text("[http]\nextraHeader = X-Team: kiln\n")
    assert all(run(rig, create(name)).ok for name in "xy")
    assert remote.requests.count("refs?service=git-receive-pack") == 2


def test_ssh_lists_only_what_the_job_needs(rig, tmp_path):
    add_branches(rig.repo, BRANCHES)
    with SshRemote(tmp_path, f"GIT_TRACE_PACKET={tmp_path}/trace") as sshd:
        rig.configure(url=sshd.url("shop.git"), ssh_key=sshd.ssh_key, known_hosts=sshd.known_hosts)
        assert run(rig, create("first"), dry_run=True).ok
        (tmp_path / "trace").unlink()
        tip = commit_files(rig.repo, {"theirs": "1"})
        assert run(rig, create("x"), dry_run=True).base == tip
        assert "refs/heads/main" in (trace := (tmp_path / "trace").read_text()) and "patchkiln/0" not in trace


@pytest.mark.parametrize("spelling", ["{name}", "refs/heads/{name}", "origin/{name}~0", "{short}"])
def test_a_base_is_found_on_a_branch_that_the_mirror_has_not_seen(rig, warm, spelling):
    git(rig.repo, "branch", "topic", "main")
    commit = commit_files(rig.repo, {"theirs": "1"}, "topic")
    result = run(rig, create("x"), branch=None, base=spelling.format(name="topic", short=commit[:10]))
    assert git(rig.repo, "rev-parse", f"{result.commit}^") == commit
    assert (warm.moved < 2 * SMALL) == ("name" in spelling)


def test_a_commit_of_a_removed_branch_is_no_base_although_the_mirror_has_it(rig, warm):
    git(rig.repo, "branch", "topic", "main")
    commit = commit_files(rig.repo, {"dropped": "1"}, "topic")
    assert run(rig, create("x"), branch=None, base="topic", dry_run=True).ok
    git(rig.repo, "branch", "-D", "topic")
    assert run(rig, create("x"), branch=None, base=commit).reason == "invalid_request"


def test_a_branch_takes_the_name_of_a_folder_and_the_reverse(rig, warm):
    for name in ("bot/a", "bot/a/b", "bot/a"):
        git(rig.repo, "branch", name, "main")
        tip = commit_files(rig.repo, {"theirs": name}, name)
        assert run(rig, create("x"), branch=name).base == tip
        git(rig.repo, "branch", "-D", name)
