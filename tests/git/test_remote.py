import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import pytest

from patchkiln.errors import BadRequest, Fault
from patchkiln.git import remote as remote_module
from patchkiln.git.refs import Landed
from patchkiln.git.transport import Source
from tests.git.helpers import contents, propose, script
from tests.git_servers import HttpsRemote, SshRemote
from tests.support import commit_files, git

PASSWORD = HttpsRemote.PASSWORD


@pytest.fixture
def server(bare, tmp_path):
    with HttpsRemote(tmp_path) as server:
        yield server


@pytest.fixture
def mirrored(server, open_repository):
    return open_repository(server.source("shop.git"))


def test_a_refresh_learns_branches_tags_and_head(bare, mirrored):
    first = mirrored.tip("main")
    git(bare, "branch", "topic")
    mirrored.refresh()
    second = commit_files(bare, {"new": "1"})
    git(bare, "branch", "-D", "topic")
    git(bare, "branch", "topic/x")
    git(bare, "tag", "-a", "-m", "One", "v1", first)
    git(bare, "symbolic-ref", "HEAD", "refs/heads/topic/x")
    assert mirrored.tip("main") == first

    (mirrored.git_dir / "refs/heads/main.lock").touch()  # as a killed fetch leaves it
    mirrored.refresh()
    assert [mirrored.tip(name) for name in ("main", "topic", "topic/x")] == [second, None, second]
    assert mirrored.resolve("v1") == mirrored.resolve("main~1") == first
    assert mirrored.default_branch() == "topic/x"


def test_a_shallow_remote_works(bare, server, tmp_path, open_repository):
    commit_files(bare, {"second": "2"})
    git(tmp_path, "clone", "-q", "--bare", "--depth=1", bare.as_uri(), "shallow.git")
    shop = open_repository(server.source("shallow.git"))
    assert shop.parent(shop.tip("main")) is None
    assert shop.land("main", *propose(shop)) == Landed()


def test_a_refusal_comes_with_the_remotes_words(bare, server, mirrored):
    script(bare / "hooks/pre-receive", "echo 'main is protected' >&2; exit 1")
    old, commit = propose(mirrored)
    assert "main is protected" in mirrored.land("main", old, commit).message
    server.read_only = True
    assert "403" in mirrored.land("main", old, commit).message
    assert mirrored.tip("main") == git(bare, "rev-parse", "main") == old


def test_a_lost_reply_is_found_out(bare, server, mirrored):
    server.replies_to_lose = 1
    old, commit = propose(mirrored)
    assert mirrored.land("main", old, commit) == Landed()
    assert server.replies_to_lose == 0
    assert mirrored.tip("main") == git(bare, "rev-parse", "main") == commit


def test_an_unknown_outcome_is_a_fault(bare, server, mirrored):
    old, commit = propose(mirrored)
    (bare / "refs/heads/main.lock").write_text(commit)  # an earlier attempt may still be at work
    with pytest.raises(Fault, match="lock"):
        mirrored.land("main", old, commit)
    server.__exit__()
    with pytest.raises(Fault):
        mirrored.land("main", old, commit)


@pytest.mark.parametrize("carrier", ["url", "helper"])
def test_the_password_is_in_no_file_argument_or_message(server, tmp_path, open_repository, monkeypatch, carrier):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/.gitconfig").write_text("[credential]\nhelper = store\n")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    # Tracing logs the arguments of every process that git starts.
    wrapper = f'PATH="{os.environ["PATH"]}" GIT_TRACE={tmp_path}/home/trace exec git "$@"'
    monkeypatch.setenv("PATH", f"{script(tmp_path / 'bin/git', wrapper).parent}:{os.environ['PATH']}")
    source = server.source("shop.git")
    if carrier == "url":
        source = Source(server.url("shop.git", PASSWORD), ca_file=server.ca_file)

    shop = open_repository(source)
    assert shop.land("main", *propose(shop)) == Landed()
    server.PASSWORD = "rotated"
    with pytest.raises(Fault, match="Authentication failed") as caught:
        shop.refresh()
    assert "git-remote-https" in (tmp_path / "home/trace").read_text()
    seen = [*contents(tmp_path / "data").values(), *contents(tmp_path / "home").values()]
    seen += [str(caught.value).encode(), repr(source).encode()]
    assert not [text for text in seen for form in (PASSWORD, quote(PASSWORD, safe="")) if form.encode() in text]


def test_a_remote_that_cannot_be_used_says_why(server, tmp_path, open_repository):
    git(tmp_path, "init", "-q", "--bare", "empty.git")
    good = server.source("shop.git")
    for source, error, words in [
        (server.source("missing.git"), BadRequest, "not a git repository"),
        (server.source("empty.git"), BadRequest, "no commits"),
        (Source("https://bot:pass/word@127.0.0.1/x"), BadRequest, "^[^/]*percent-encode"),
        (replace(good, ca_file=None), Fault, "certificate"),
        (replace(good, credential_helper=None), Fault, "prompts disabled"),
    ]:
        with pytest.raises(error, match=words):
            open_repository(source)


def test_ssh_needs_the_known_host_and_the_right_key(bare, tmp_path, open_repository):
    with SshRemote(tmp_path) as sshd:
        good = sshd.source("shop.git")
        with pytest.raises(Fault, match="Host key verification failed"):
            open_repository(replace(good, known_hosts=os.devnull))
        with pytest.raises(Fault, match="Permission denied"):
            open_repository(replace(good, ssh_key=str(tmp_path / "host_key")))


def wait_for_hang_up(connection):
    with connection:
        connection.settimeout(20)
        while connection.recv(4096):
            pass


def test_a_silent_remote_times_out(open_repository, monkeypatch):
    monkeypatch.setattr(remote_module, "LIST_TIMEOUT", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        with pytest.raises(Fault, match="did not finish"):
            open_repository(Source(f"https://127.0.0.1:{silent.getsockname()[1]}/x"))
        silent.settimeout(20)
        wait_for_hang_up(silent.accept()[0])


def test_network_commands_die_with_their_parent(tmp_path):
    program = (
        "import pathlib, sys; from patchkiln.git import repository, transport;"
        "repository.Repository(transport.Source(sys.argv[1]), pathlib.Path(sys.argv[2]))"
    )
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"https://127.0.0.1:{silent.getsockname()[1]}/x"
        with subprocess.Popen([sys.executable, "-c", program, url, tmp_path]) as worker:
            connection, _ = silent.accept()
            worker.kill()
        wait_for_hang_up(connection)


@pytest.mark.parametrize(
    ("url", "path", "public"),
    [
        ("/srv/a:b.git", Path("/srv/a:b.git"), "/srv/a:b.git"),
        ("file:///srv/a%20b", Path("/srv/a b"), "file:///srv/a%20b"),
        ("git@example.com:a/b.git", None, "git@example.com:a/b.git"),
        ("ssh://git:pw@example.com/a", None, "ssh://git@example.com/a"),
        ("https://token@example.com/a@b", None, "https://example.com/a@b"),
    ],
)
def test_sources(url, path, public):
    assert (Source(url).path, Source(url).public_url) == (path, public)
