"""A real `patchkiln serve` in front of a real worker."""

import os
import re
import secrets
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx

from patchkiln import Client
from patchkiln.queue.store import Store
from patchkiln.queue.tokens import Tokens
from tests.cluster import PATCHKILN, create
from tests.support import until

ALL_RIGHTS = ("read", "submit", "approve")


def unique(prefix="n"):
    return f"{prefix}-{secrets.token_hex(4)}"


def batch():
    return [create(f"{unique()}.txt")]


def reach(job, status):
    """The job's state once it has that status."""
    assert any(event.data.get("status") == status for event in job.events(timeout=60)), job.status().summary
    return job.status()


def problem(response):
    assert response.headers["content-type"] == "application/problem+json", response.text
    assert response.json()["status"] == response.status_code
    return response.status_code, response.json()["title"]


def patchkiln(*args, stdin=None, **env):
    return subprocess.run([*PATCHKILN, *args], input=stdin, env=os.environ | env, capture_output=True, text=True)


class Server:
    def __init__(self, folder, redis_url):
        self.log, self.redis_url, self.port = folder / "serve.log", redis_url, "0"
        self.store = Store(redis_url)
        self.tokens, self.direct = Tokens(self.store), Client(redis_url)

    def start(self):
        with self.log.open("w") as log:
            env = os.environ | {"PATCHKILN_REDIS_URL": self.redis_url}
            self.process = subprocess.Popen([*PATCHKILN, "serve", "--port", self.port], stderr=log, env=env)
        self.url, self.port = until(self._address).groups()
        self._http = httpx.Client(base_url=self.url, timeout=60)
        return self

    def stop(self):
        self.process.terminate()
        self.process.wait(30)

    def token(self, name=None, repos=("shop",), branches=("*",), rights=ALL_RIGHTS):
        return self.tokens.create(name or unique(), repos, branches, rights)

    def client(self, name=None, **grant):
        return Client(self.url, token=self.token(name, **grant))

    def request(self, method, path, token=None, headers=None, **parts):
        self._http.cookies.clear()
        bearer = {"Authorization": f"Bearer {token}"} if token else {}
        return self._http.request(method, path, headers=bearer | (headers or {}), **parts)

    def waiting_job(self, client=None, **options):
        job = (client or self.direct).submit("shop", batch(), require_approval=True, **options)
        return job, reach(job, "awaiting_approval").approval.candidate

    def _address(self):
        assert self.process.poll() is None, self.log.read_text()
        return re.search(r"(http://127\.0\.0\.1:(\d+))", self.log.read_text())


def processes_in(session):
    def session_of(pid):
        try:
            state, _, _, found = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:4]
        except OSError:
            return None
        return None if state == "Z" else int(found)

    return [pid for pid in os.listdir("/proc") if pid.isdigit() and session_of(pid) == session]  # noqa: PTH208


def homes(folder):
    return {"XDG_CACHE_HOME": str(folder / "cache"), "XDG_STATE_HOME": str(folder / "state")}


@contextmanager
def up(folder, *args, stop, **env):
    env = os.environ | homes(folder.parent) | env
    command = [*PATCHKILN, "up", "--port", "0", *args]
    with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while "are kept in" not in said:
                line = process.stdout.readline()
                assert line, said
                said += line
            session = int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())
            assert len(processes_in(session)) >= 3
            url, token = re.search(r"PATCHKILN_URL=(\S+) PATCHKILN_TOKEN=(\S+)", said).groups()
            yield Client(url, token=token), said
        finally:
            process.send_signal(stop)
    assert process.returncode == (-stop if stop == signal.SIGKILL else 0)
    until(lambda: not processes_in(session))
