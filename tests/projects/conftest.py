"""These tests need the package registries. PATCHKILN_TEST_CONFIG may name an operator's file, for its [network]."""

import os
from contextlib import closing
from pathlib import Path

import pytest

from patchkiln.config.operator import OperatorConfig, load_config
from patchkiln.workspace.backends import make_backend
from tests.cluster import toml
from tests.projects.checkout import Checkout


@pytest.fixture(scope="session")
def downloads(pytestconfig):
    return pytestconfig.cache.mkdir("projects")


@pytest.fixture(scope="session")
def operator(tmp_path_factory):
    path = os.environ.get("PATCHKILN_TEST_CONFIG")
    network = (load_config(Path(path)) if path else OperatorConfig()).network
    data_dir = tmp_path_factory.mktemp("data")
    yield {"data_dir": data_dir, "network": network.model_dump(mode="json", exclude_none=True)}
    with closing(make_backend("docker", data_dir)) as backend:
        backend.sweep(0)


@pytest.fixture
def checkout(tmp_path, downloads, operator):
    def make(fetch, *release):
        config = tmp_path / "operator.toml"
        config.write_text(toml(operator))
        return Checkout(fetch(downloads, *release), tmp_path / release[0], config)

    return make
