"""A real Gitea on loopback. `make test` installs it beside the virtual environment's packages."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pytest

from tests.keys import make_key
from tests.support import commit_files, free_port, git, make_repo, until

PROGRAM = Path(sys.prefix, "gitea/bin/gitea")
SETTINGS = """
RUN_MODE = prod
WORK_PATH = {folder}
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
OFFLINE_MODE = true
DISABLE_SSH = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 20000
[security]
INSTALL_LOCK = true
PASSWORD_HASH_ALGO = pbkdf2_v1
[repository.signing]
SIGNING_FORMAT = ssh
SIGNING_KEY = {folder}/key.pub
SIGNING_NAME = Gitea
SIGNING_EMAIL = gitea@example.com
MERGES = always
[cron]
ENABLED = false
[cron.update_checker]
ENABLED = false
[actions]
ENABLED = false
[indexer]
ISSUE_INDEXER_TYPE = db
[log]
LEVEL = Warn
"""


class Gitea:
    """`alice` is a person and the administrator, and `kiln` is Patchkiln's account. Both may write to `acme`."""

    BOT = "Kiln Bot <kiln@example.com>"

    def __init__(self):
        # Gitea refuses to run as root. Another user cannot enter pytest's folders, and perhaps not the checkout.
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="gitea-")), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._password = secrets.token_hex(12)
        self._program = shutil.copy(PROGRAM, self.folder)
        self._settings = self.folder / "app.ini"
        self._settings.write_text(SETTINGS.format(folder=self.folder, port=self.port))
        key = make_key(self.folder / "key")  # without one, Gitea merges nothing into a branch that needs signatures
        self._as_user = {"cwd": self.folder, "env": {"PATH": os.environ["PATH"], "HOME": str(self.folder)}}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            for path in (self.folder, self._settings, key):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
            self._as_user |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self._http = httpx.Client(base_url=f"{self.url}/api/v1", timeout=60, trust_env=False)

    def __enter__(self):
        self.start()
        self.tokens = {"alice": self._add_user("alice", "--admin"), "kiln": self._add_user("kiln")}
        self.api("POST", "/orgs", username="acme")
        units = dict.fromkeys(("repo.code", "repo.issues", "repo.pulls"), "write")
        team = self.api("POST", "/orgs/acme/teams", name="bots", includes_all_repositories=True, units_map=units)
        self.api("PUT", f"/teams/{team['id']}/members/kiln")
        return self

    def __exit__(self, *_):
        self.kill()
        self._http.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self):
        with (self.folder / "gitea.log").open("a") as log:
            command = [self._program, "web", "--config", self._settings]
            self._process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **self._as_user)
        until(self._answers)

    def kill(self):
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def request(self, method, path, user="alice", **body):
        headers = {"Authorization": f"token {self.tokens[user]}"}
        return self._http.request(method, path, json=body or None, headers=headers)

    def api(self, method, path, user="alice", **body):
        response = self.request(method, path, user, **body)
        assert response.is_success, f"{method} {path}: {response.status_code} {response.text}"
        return response.json() if response.content else None

    def repo(self, folder, files):
        """A new private repository whose `main` has those files. `folder` becomes alice's bare clone."""
        return GiteaRepo(self, folder, files)

    def trust(self, user, key):
        """Add an SSH key to the account, and prove that it is the user's, which only the web page can do."""
        added = self.api("POST", "/user/keys", user, title=secrets.token_hex(4), key=Path(f"{key}.pub").read_text())
        challenge = self.request("GET", "/user/gpg_key_token", user).text
        sign = ["ssh-keygen", "-Y", "sign", "-n", "gitea", "-f", key]
        signature = subprocess.run(sign, input=challenge, capture_output=True, text=True, check=True).stdout
        proof = {"type": "verify_ssh", "fingerprint": added["fingerprint"], "signature": signature}
        with httpx.Client(base_url=self.url, follow_redirects=True, trust_env=False) as browser:
            for page, form in (
                ("/user/login", {"user_name": user, "password": self._password}),
                ("/user/settings/keys", proof | {"title": "none", "content": added["key"]}),
            ):
                browser.get(page)
                answer = browser.post(page, data=form | {"_csrf": browser.cookies["_csrf"]})
        assert "has been verified" in answer.text

    def _add_user(self, name, *options):
        account = ["--username", name, "--email", f"{name}@example.com", "--password", self._password]
        token = ["--must-change-password=false", "--access-token", "--access-token-scopes", "all"]
        command = [self._program, "--config", self._settings, "admin", "user", "create", *account, *token, *options]
        done = subprocess.run(command, capture_output=True, text=True, **self._as_user)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.partition("Access token was successfully created... ")[2].split()[0]

    def _answers(self):
        assert self._process.poll() is None, (self.folder / "gitea.log").read_text()
        try:
            return self._http.get("/version").is_success
        except httpx.TransportError:
            return False


class GiteaRepo:
    """A repository as alice works with it."""

    def __init__(self, gitea, folder, files):
        self.gitea, self.name = gitea, f"acme/{secrets.token_hex(4)}"
        self.url = f"{gitea.url}/{self.name}.git"
        gitea.api("POST", "/orgs/acme/repos", name=self.name.partition("/")[2], private=True, default_branch="main")
        self.clone = make_repo(folder, files)
        git(self.clone, "remote", "add", "origin", self.url.replace("//", f"//alice:{gitea.tokens['alice']}@"))
        self.push("main")
        until(lambda: not self.api("GET", "")["empty"])

    @property
    def entry(self):
        """Its table in the operator's file."""
        return {"url": self.url, "forge": {"kind": "gitea", "token": self.gitea.tokens["kiln"]}}

    def api(self, method, path, user="alice", **body):
        return self.gitea.api(method, f"/repos/{self.name}{path}", user, **body)

    def push(self, branch):
        git(self.clone, "push", "-q", "origin", branch)

    def fetch(self):
        git(self.clone, "fetch", "-q", "--prune", "origin", "+refs/heads/*:refs/heads/*")

    def commit(self, files, branch="main"):
        """Push a commit to the branch, which starts at `main` if it is new."""
        self.fetch()
        if not git(self.clone, "for-each-ref", f"refs/heads/{branch}"):
            git(self.clone, "branch", branch, "main")
        commit = commit_files(self.clone, files, branch)
        self.push(branch)
        return commit

    def tip(self, branch="main"):
        return git(self.clone, "ls-remote", "origin", f"refs/heads/{branch}").partition("\t")[0] or None

    def pulls(self, state="all"):
        return self.api("GET", f"/pulls?state={state}")

    def statuses(self, commit):
        """The latest of each name."""
        return {one["context"]: one for one in self.api("GET", f"/commits/{commit}/status")["statuses"] or []}


@pytest.fixture(scope="session")
def gitea():
    if not PROGRAM.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Gitea is not installed; `make test` installs it")
    with Gitea() as server:
        yield server
