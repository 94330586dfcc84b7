"""The development tools bring packages of their own, which would hide a dependency that is not declared."""

import shlex
import sys

import pytest

from patchkiln import Client
from tests import cluster
from tests.docs.pages import ROOT, shell
from tests.scripted_model import DEFINITION, USE
from tests.shops import Shop


@pytest.mark.slow
def test_a_worker_installed_with_no_extra_lands_a_job(tmp_path, redis_server, monkeypatch):
    shell(f"{shlex.quote(sys.executable)} -m venv alone && alone/bin/pip install {shlex.quote(str(ROOT))}", tmp_path)
    monkeypatch.setattr(cluster, "PATCHKILN", [tmp_path / "alone/bin/patchkiln"])
    shop = Shop("shop", tmp_path / "shop.git")
    repos = {"shop": {"url": shop.path, "branches": ["main"]}}
    with cluster.Worker(tmp_path / "worker", redis_server.url, repos), Client(redis_server.url) as kiln:
        assert kiln.submit("shop", [DEFINITION, USE], branch="main").result(120).status == "committed"
    shop.assert_renamed()
