"""A connection that was opened ahead gives the answers that a new one would."""

import threading
from dataclasses import replace

import psutil
import pytest

from patchkiln.errors import Fault
from patchkiln.git import connections
from patchkiln.git.refs import Landed, Moved
from tests.git.helpers import FILES, propose, script
from tests.git_servers import HttpsRemote, SshRemote
from tests.support import commit_files, git, make_repo, until


@pytest.fixture
def server(bare, tmp_path):
    with HttpsRemote(tmp_path) as server:
        server.requests = []
        server.on_request = lambda path: server.requests.append(path.rpartition("/")[2])
        yield server


@pytest.fixture
def user_config(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".gitconfig"


@pytest.fixture
def connected(server, open_repository):
    def connect(source=None):
        repository = open_repository(source or server.source("shop.git"))
        server.requests.clear()
        repository.refresh()
        until(lambda: server.requests.count("refs?service=git-upload-pack") >= 2)  # both helpers have logged in
        server.requests.clear()
        return repository

    return connect


def helpers():
    found = []
    for process in psutil.Process().children(recursive=True):
        if process.as_dict(["name"])["name"] in ("git-remote-http", "git-remote-https"):
            found.append(process)
    return found


@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
def test_a_job_takes_three_requests(tmp_path, server, connected, object_format):
    bare = make_repo(tmp_path / "other.git", FILES, f"--object-format={object_format}")
    shop = connected(server.source("other.git"))
    waiting = helpers()
    server.before_reply = lambda path: path.endswith("/git-receive-pack") and used.extend(helpers())
    used = []

    shop.refresh()
    old, commit = propose(shop)
    assert shop.land("main", old, commit) == Landed()
    assert server.requests[:3] == ["git-upload-pack", "refs?service=git-receive-pack", "git-receive-pack"]
    assert set(used) == set(waiting)
    assert git(bare, "rev-parse", "main") == shop.tip("main") == commit


@pytest.mark.parametrize("move", ["on", "back", "delete", "create"])
def test_a_branch_that_moved_after_the_helper_started_stays(bare, connected, move):
    first, second = git(bare, "rev-parse", "main"), commit_files(bare, {"second": "2"})
    git(bare, "branch", "topic")
    shop = connected()
    branch, old = ("new", None) if move == "create" else ("topic", second)
    _, commit = propose(shop)
    tip = commit_files(bare, {"third": "3"}) if move == "on" else None if move == "delete" else first
    git(bare, "update-ref", *([f"refs/heads/{branch}", tip] if tip else ["-d", "refs/heads/topic"]))

    assert shop.land(branch, old, commit) == Moved(tip)
    assert git(bare, "for-each-ref", "--format=%(objectname)", f"refs/heads/{branch}") == (tip or "")


def test_one_branch_is_created_moved_and_replaced(bare, server, connected):
    shop, branch = connected(), 'zürich/"x"'
    _, first = propose(shop)
    _, second = propose(shop, {"more": "1"}, parent=first)
    _, other = propose(shop, {"other": "1"})
    for old, commit in (None, first), (first, second), (second, other):
        assert shop.land(branch, old, commit, parent_is_old=False) == Landed()
        assert git(bare, "rev-parse", f"refs/heads/{branch}") == commit
    assert server.requests.count("refs?service=git-receive-pack") == 3


def test_a_refusal_and_a_lost_reply(bare, server, connected):
    shop = connected()
    hook = script(bare / "hooks/pre-receive", "echo 'main is protected' >&2; exit 1")
    old, commit = propose(shop)
    assert "main is protected" in shop.land("main", old, commit).message

    hook.unlink()
    shop, server.replies_to_lose = connected(), 1
    assert shop.land("main", old, commit) == Landed()
    assert (server.replies_to_lose, git(bare, "rev-list", "--count", "main")) == (0, "2")


def test_a_password_that_changes_is_asked_for_again(bare, server, connected, tmp_path):
    (password := tmp_path / "password").write_text(server.PASSWORD)
    helper = f'!f() {{ echo username=bot; echo "password=$(cat {password})"; }}; f'
    shop = connected(replace(server.source("shop.git"), credential_helper=helper))
    server.PASSWORD = "rotated"
    password.write_text("rotated")
    tip = commit_files(bare, {"second": "2"})
    shop.refresh()
    assert shop.tip("main") == tip
    assert shop.land("main", *propose(shop)) == Landed()


def test_a_connection_that_has_gone_silent_is_replaced(bare, server, connected, monkeypatch):
    monkeypatch.setattr(connections, "LIST_TIMEOUT", 0.3)
    shop, over = connected(), threading.Event()

    def ignore_one_request(_):
        server.on_request = lambda _: None
        over.wait()

    server.on_request = ignore_one_request
    tip = commit_files(bare, {"second": "2"})
    shop.refresh()
    over.set()
    assert shop.tip("main") == tip


def test_a_remote_that_is_gone_is_a_fault(bare, connected):
    shop = connected()
    bare.rename(bare.with_name("elsewhere.git"))
    with pytest.raises(Fault, match="not found"):
        shop.refresh()


def test_helpers_end_with_their_lifetime_and_with_the_repository(connected, monkeypatch):
    shop = connected()
    assert len(helpers()) == 2
    shop.close()
    until(lambda: not helpers())
    monkeypatch.setattr(connections, "LIFETIME", 0.2)
    shop.refresh()
    until(lambda: not helpers())
    assert shop.land("main", *propose(shop)) == Landed()


def test_the_older_protocol(bare, connected, user_config):
    user_config.write_text("[protocol]\nversion = 0\n")
    shop = connected()
    for number in range(2):
        tip = commit_files(bare, {"theirs": str(number)})
        shop.refresh()
        assert shop.tip("main") == tip
        assert shop.land("main", *propose(shop, {"ours": str(number)})) == Landed()


@pytest.mark.parametrize("key", ["insteadOf", "pushInsteadOf"])
def test_a_rewritten_url_is_followed(bare, tmp_path, server, open_repository, user_config, key):
    git(tmp_path, "clone", "-q", "--bare", bare, "other.git")
    user_config.write_text(f'[url "{server.url("other.git")}"]\n{key} = {server.url("shop.git")}\n')
    shop = open_repository(server.source("shop.git"))
    shop.refresh()
    old, commit = propose(shop)
    assert shop.land("main", old, commit) == Landed()
    assert [git(repo, "rev-parse", "main") for repo in (bare, tmp_path / "other.git")] == [old, commit]


def test_push_options_are_sent(bare, server, open_repository, user_config):
    user_config.write_text("[push]\npushOption = ci.skip\ngpgSign = true\n")
    git(bare, "config", "receive.advertisePushOptions", "true")
    script(bare / "hooks/pre-receive", 'echo "$GIT_PUSH_OPTION_0" >> options')
    shop = open_repository(server.source("shop.git"))
    shop.refresh()
    assert shop.land("main", *propose(shop)) == Landed()
    assert (bare / "options").read_text() == "ci.skip\n"


def test_ssh_logs_in_once_for_each_key(bare, tmp_path, open_repository):
    with SshRemote(tmp_path) as sshd:
        source = sshd.source("shop.git")
        shop = open_repository(source)
        (tmp_path / "user key.pub").write_text("")  # nobody can log in any more
        shop.refresh()
        assert shop.land("main", *propose(shop)) == Landed()
        with pytest.raises(Fault, match="Permission denied"):
            open_repository(replace(source, ssh_key=str(tmp_path / "host_key"))).refresh()
