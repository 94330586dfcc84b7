"""The code of the README and of docs/http.md, run as it is."""

import json
import re
import signal
import sys
from contextlib import closing

import pytest
from openai import OpenAI

from patchkiln import Client
from patchkiln.workspace.backends import make_backend
from tests.cluster import sandbox_kind
from tests.docs.pages import blocks, shell
from tests.scripted_model import DEFINITION, FILES, USE
from tests.server.test_up import up
from tests.shops import Shop
from tests.support import git, make_repo


@pytest.fixture(autouse=True)
def remove_snapshots(tmp_path):
    yield
    with closing(make_backend(sandbox_kind(), tmp_path / "cache" / "patchkiln")) as backend:
        backend.sweep(0)


@pytest.mark.docker
def test_init_and_run(tmp_path):
    files = {name: text for name, text in FILES.items() if name != "patchkiln.toml"}
    shop = make_repo(tmp_path / "shop", files, bare=False)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    _, first_run = blocks("README.md", "sh")
    printed = shell(first_run.replace("~/", ""), cwd=tmp_path, XDG_CACHE_HOME=tmp_path / "cache")
    assert re.search(r"tests +passed", printed)
    assert git(shop, "show", "agent/hello:HELLO.md") == "Hello"


@pytest.mark.extended
def test_up_with_python_and_with_curl(tmp_path, model, monkeypatch):
    shop, openai, tools = Shop("shop", tmp_path / "shop"), OpenAI(), [{"type": "apply_patch"}]
    model.answers += [[DEFINITION, USE], []]
    response = openai.responses.create(model="gpt-5.1", tools=tools, input="Rename fib")
    with up(shop.path, "--sandbox", sandbox_kind(), stop=signal.SIGINT) as (_, said):
        variables = dict(re.findall(r"(PATCHKILN_\w+)=(\S+)", said))
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        exec(blocks("README.md", "python")[0], {"openai": openai, "tools": tools, "response": response})
        result = json.loads(shell(blocks("docs/http.md", "sh")[0]))

        connect = blocks("docs/http.md", "python")[0].replace("https://kiln.example.com", variables["PATCHKILN_URL"])
        exec(connect, names := {"Client": Client, "token": variables["PATCHKILN_TOKEN"]})
        assert names["kiln"].job(result["job_id"]).status().commit == git(shop.path, "rev-parse", "agent/hello")
    shop.assert_renamed("agent/rename")
    assert [output["status"] for output in model.heard.values()] == ["completed", "completed"]
    assert git(shop.path, "show", "agent/hello:hello.txt") == "Hello"
