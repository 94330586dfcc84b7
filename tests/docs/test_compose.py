"""The main job through compose.yaml, by the commands of the manual."""

import json
import os
import secrets

import docker
import httpx
import pytest

from patchkiln import Client
from patchkiln.queue import registry
from patchkiln.queue.store import Store
from patchkiln_sandbox.docker.engine import INSTALLATION
from tests.docs.pages import ROOT, blocks, shell
from tests.scripted_model import DEFINITION, USE
from tests.shops import Shop
from tests.support import free_port, git, until

pytestmark = [pytest.mark.slow, pytest.mark.docker]

COMPOSE = os.environ.get("COMPOSE", "docker compose")
PRINT_INSTALLATION = (
    "import pathlib, patchkiln_sandbox.owner as owner; print(owner.installation_id(pathlib.Path('/var/lib/patchkiln')))"
)


@pytest.fixture
def stack(tmp_path, monkeypatch):
    """The URLs of Redis and of the API, in front of two workers that serve the repositories in tmp_path."""
    password, redis_port, api_port = secrets.token_hex(8), free_port(), free_port()
    settings = {"REDIS_PASSWORD": password, "REDIS_PORT": redis_port, "API_PORT": api_port, "REPOS": tmp_path}
    for name, value in (settings | {"CONFIG": ROOT / "compose.toml", "UID": os.getuid(), "GID": os.getgid()}).items():
        monkeypatch.setenv(f"PATCHKILN_{name}", str(value))
    monkeypatch.setenv("COMPOSE_PROJECT_NAME", f"patchkiln-test-{secrets.token_hex(4)}")
    monkeypatch.chdir(ROOT)
    redis_url, url = f"redis://:{password}@127.0.0.1:{redis_port}/0", f"http://127.0.0.1:{api_port}"
    installation = None
    try:
        shell(f"{COMPOSE} up --detach --scale worker=2")
        until(lambda: len(registry.workers(Store(redis_url))) == 2 and is_ready(url))
        installation = shell(f'{COMPOSE} exec -T worker /opt/patchkiln/bin/python -c "{PRINT_INSTALLATION}"').strip()
        yield redis_url, url
    finally:
        shell(f"{COMPOSE} down --volumes")
        if installation:
            engine, own = docker.from_env(), {"label": f"{INSTALLATION}={installation}"}
            assert engine.containers.list(all=True, filters=own) == []
            for cached_layer in engine.volumes.list(filters=own):
                cached_layer.remove()


def is_ready(url):
    try:
        return httpx.get(f"{url}/readyz").is_success
    except httpx.TransportError:
        return False


def test_jobs_land_over_redis_and_through_the_api(stack, tmp_path):
    redis_url, url = stack
    shop = Shop("shop", tmp_path / "shop")
    with Client(redis_url) as kiln:
        half, whole = (kiln.submit("shop", calls, branch="agent/rename") for calls in ([DEFINITION], [DEFINITION, USE]))
        assert (half.result(120).reason, whole.result(120).status) == ("checks_failed", "committed")
    shop.assert_renamed("agent/rename")

    make_token, (curl,) = blocks("docs/images.md", "sh")[-1], blocks("docs/http.md", "sh")
    result = json.loads(shell(f"{make_token.replace('docker compose', COMPOSE)}PATCHKILN_URL={url}\n{curl}"))
    assert (result["commit"], result["submitted_by"]) == (git(shop.path, "rev-parse", "agent/hello"), "ci")
