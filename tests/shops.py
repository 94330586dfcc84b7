"""Fixtures for front ends: one worker for each module, and a fresh repository and scripted model for each test."""

import os
import secrets

import agents
import pytest

from patchkiln import Client
from tests.cluster import Worker
from tests.scripted_model import FILES, RENAMED, ScriptedModel
from tests.support import RedisServer, git, make_repo

agents.set_tracing_disabled(True)


class Shop:
    def __init__(self, name, path):
        self.name, self.path = name, make_repo(path, FILES)
        self.start = git(path, "rev-parse", "main")

    def commits(self, branch="main"):
        return git(self.path, "rev-list", f"{self.start}..{branch}").split()

    def assert_renamed(self, branch="main"):
        assert len(self.commits(branch)) == 1
        assert {name: git(self.path, "show", f"{branch}:{name}") + "\n" for name in RENAMED} == RENAMED


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shops")
    redis = RedisServer(folder / "redis").start()
    branches = ["main", "agent/*", "bot/*"]
    repos = {
        "shop": {"url": folder / "shop.git", "branches": branches},
        "shops/*": {"url": f"{folder}/{{name}}.git", "branches": branches, "allow_exec": True},
    }
    try:
        with Worker(folder, redis.url, repos, concurrency=1, pool_size=1) as worker:
            yield worker
    finally:
        redis.kill()


@pytest.fixture
def kiln(worker, monkeypatch):
    monkeypatch.delenv("PATCHKILN_URL", raising=False)
    monkeypatch.setenv("PATCHKILN_REDIS_URL", worker.redis_url)
    with Client(worker.redis_url) as client:
        yield client


@pytest.fixture
def shop(worker, kiln):
    name = secrets.token_hex(4)
    return Shop(f"shops/{name}", worker.config.parent / f"{name}.git")


@pytest.fixture
def model(monkeypatch):
    with ScriptedModel() as server:
        for name in [name for name in os.environ if name.startswith(("ANTHROPIC_", "GOOGLE_", "GEMINI_"))]:
            monkeypatch.delenv(name)
        host = server.url.removesuffix("/v1")
        urls = {"OPENAI_BASE_URL": server.url, "ANTHROPIC_BASE_URL": host, "GOOGLE_GEMINI_BASE_URL": host}
        keys = {f"{vendor}_API_KEY": "unused" for vendor in ("OPENAI", "ANTHROPIC", "GEMINI")}
        for name, value in (urls | keys | {"no_proxy": "127.0.0.1"}).items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()
