"""A real `patchkiln serve` in front of a real worker."""

import os
import re
import secrets
import subprocess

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
