"""Where a forge is, and how Patchkiln logs in there."""

import time

import psutil
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from patchkiln import forges
from patchkiln.config.forge import ForgeSettings
from patchkiln.config.operator import load_config
from patchkiln.errors import ConfigError, Fault
from patchkiln.forges import github as github_module
from tests.cluster import create, toml
from tests.forges.conftest import done, drain
from tests.forges.stand_ins import Answer


@pytest.mark.parametrize(
    ("kind", "url", "given", "api_url", "repo"),
    [
        ("github", "https://github.com/acme/shop.git", None, "https://api.github.com", "acme/shop"),
        ("github", "git@github.com:acme/shop", None, "https://api.github.com", "acme/shop"),
        ("github", "ssh://git@ssh.github.com:443/acme/shop.git", None, "https://api.github.com", "acme/shop"),
        ("github", "https://acme.ghe.com/a/b/", None, "https://api.acme.ghe.com", "a/b"),
        ("github", "https://bot:secret@git.test:8443/a/b.git", None, "https://git.test:8443/api/v3", "a/b"),
        ("gitlab", "ssh://git@git.test:2222/a/b/c.git", None, "https://git.test/api/v4", "a/b/c"),
        (
            "gitlab",
            "https://git.test/lab/a/b.git",
            "https://git.test/lab/api/v4/",
            "https://git.test/lab/api/v4",
            "a/b",
        ),
        ("forgejo", "http://git.test/tea/a/b.git", None, "http://git.test/tea/api/v1", "a/b"),
        ("gitea", "/srv/git/a/b.git", "https://git.test/api/v1", "https://git.test/api/v1", "a/b"),
    ],
)
def test_the_api_and_the_name_come_from_the_url(kind, url, given, api_url, repo):
    assert ForgeSettings(kind=kind, token="t", api_url=given).locate(url) == (api_url, repo)


@pytest.mark.parametrize(
    ("url", "forge", "cause"),
    [
        ("/srv/a/b.git", {"token": "s3cret"}, "needs an api_url"),
        ("https://git.test/shop.git", {"token": "s3cret"}, "owner and name"),
        ("https://git.test/a/b", {}, "either token, or app_id and private_key"),
        ("https://git.test/a/b", {"token": "s3cret", "app_id": 1, "private_key": "s3cret"}, "either token"),
        ("https://git.test/a/b", {"kind": "gitea", "app_id": 1, "private_key": "s3cret"}, "only for GitHub"),
        ("https://git.test/a/b", {"token": "s3cret\nmore"}, "one word"),
        ("https://git.test/a/b", {"token": "t", "api_url": "https://u:s3cret@git.test"}, "no user name"),
    ],
)
def test_a_bad_table_is_refused_without_its_secrets(tmp_path, url, forge, cause):
    (tmp_path / "kiln.toml").write_text(toml({"repos": {"shop": {"url": url, "forge": {"kind": "github", **forge}}}}))
    with pytest.raises(ConfigError, match=cause) as raised:
        load_config(tmp_path / "kiln.toml")
    assert "s3cret" not in str(raised.value)


def test_the_token_is_in_no_command_line_file_or_record(rig, github, tmp_path):
    commands = []

    def note_commands(path):
        for process in psutil.Process().children(recursive=True):
            commands.append(" ".join(process.as_dict(["cmdline"])["cmdline"] or []))

    github.on_request = note_commands
    github.fail_once("POST .*/pulls", Answer(403, {"message": f"{github.PASSWORD} may not"}))
    rig.configure(**github.entry | {"forge": {"kind": "github", "token": f"{github.PASSWORD}\n"}})
    result = done(rig, rig.submit(create("x"), branch="bot/a", pull_request=True))
    assert "*** may not" in result.delivery_error and any("remote-https" in command for command in commands)
    folders = tmp_path / "first", rig.redis.config_get("dir")["dir"]
    files = [path for folder in folders for path in (tmp_path / folder).rglob("*") if path.is_file()]
    assert github.PASSWORD not in f"{commands} {rig.config.repo('shop')!r}"
    assert [path for path in files if github.PASSWORD.encode() in path.read_bytes()] == []


def test_the_entrys_own_helper_is_what_git_uses(rig, github):
    rig.configure(
        credential_helper=github.credential_helper, **github.entry | {"forge": {"kind": "github", "token": "x"}}
    )
    result = done(rig, rig.submit(create("x")))
    assert result.status == "committed" and "401: Bad credentials" in result.delivery_error


@pytest.fixture(scope="module")
def app_key():
    return rsa.generate_private_key(65537, 2048)


def as_app(rig, github, key, text=None):
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    (rig.folder / "app.pem").write_bytes(text or b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n"))
    rig.configure(
        **github.entry | {"forge": {"kind": "github", "app_id": int(github.APP_ID), "private_key": "app.pem"}}
    )


def test_an_app_gets_a_token_when_it_needs_one(rig, github, app_key):
    def tokens_made():
        return sum("access_tokens" in request for request in github.requests)

    def submit(name):
        return rig.submit(create(name), branch="bot/a", pull_request=True)

    github.app_key = app_key.public_key()
    as_app(rig, github, app_key)
    assert done(rig, submit("x")).pull_request and done(rig, submit("y")).pull_request and tokens_made() == 1

    tokens = github_module._installation_tokens
    tokens.update({account: (token, time.time() - 3000) for account, (token, _) in tokens.items()})
    assert done(rig, submit("z")).pull_request and tokens_made() == 2  # which git, too, had to use

    def revoked(request):
        if "statuses" in request:
            github.before = lambda request: None
            tokens.clear()  # by another thread, which was refused a moment sooner
            raise Answer(401, {"message": "Bad credentials"})

    github.before = revoked
    job = submit("w")
    drain(rig)
    rig.run_out(job)
    assert (done(rig, job).delivery_error, tokens_made()) == (None, 3)

    rig.checks.during.append(lambda: setattr(github, "PASSWORD", "revoked"))  # so the push is the first to hear
    assert (done(rig, submit("v")).status, tokens_made()) == ("committed", 4)


@pytest.mark.parametrize(
    ("text", "cause"), [(None, "App 1234 is not installed"), (b"nonsense", "not an RSA private key")]
)
def test_an_app_that_cannot_log_in_says_why(rig, github, app_key, text, cause):
    as_app(rig, github, app_key, text)
    result = done(rig, rig.submit(create("x")))
    assert (result.status, result.attempts) == ("error", 1) and cause in result.summary


def test_a_forge_that_is_not_trusted_or_has_moved_gets_no_further_request(rig, github):
    rig.configure(**github.entry)
    github.fail_once("", Answer(301, headers={"Location": "https://127.0.0.1/elsewhere"}))
    with pytest.raises(Fault, match="has moved"):
        forges.connect(rig.config.repo("shop")).check_access()
    rig.configure(**{name: value for name, value in github.entry.items() if name != "ca_file"})
    with pytest.raises(Fault, match="ca_file") as raised:
        forges.connect(rig.config.repo("shop")).check_access()
    assert raised.value.lasting and len(github.requests) == 1
