"""Real services, formatters, lock files and runtimes, around a small project of our own."""

import tomllib

import docker
import pytest

from tests.cluster import toml
from tests.support import free_port

pytestmark = [pytest.mark.slow, pytest.mark.docker, pytest.mark.timeout(1800)]

FILES = {
    "pyproject.toml": '[project]\nname = "shop"\nversion = "1"\ndependencies = ["six==1.16.0"]\n',
    "shop.py": "def total():\n    return 1\n",
    "test_shop.py": "import shop\n\n\ndef test_total():\n    assert shop.total() == 1\n",
}
STORED = "import redis\n\n\ndef total():\n    return redis.Redis().incr('total')\n"


@pytest.fixture
def shop(checkout, tmp_path):
    def make(files=None):
        (source := tmp_path / "source").mkdir()
        for path, text in (FILES | (files or {})).items():
            (source / path).write_text(text)
        return checkout(lambda *_: source, "shop")

    return make


def test_a_database_from_system_packages(shop):
    project = shop({"shop.py": STORED, "pyproject.toml": FILES["pyproject.toml"].replace("six==1.16.0", "redis")})
    project.configure(
        'system_packages = ["redis-server"]',
        'services.redis = { run = "redis-server --dir /tmp", ready = "redis-cli ping" }',
    )
    project.lands(project.appending("shop.py", "# Harmless.\n"))
    project.refuses(project.replacing("shop.py", "incr", "decr"), "test_total", "-1 == 1")


def test_a_lock_file_and_a_formatter(shop):
    project = shop({"uv.lock": 'version = 1\nrequires-python = ">=3.13"\n'})
    project.configure("""fix = ["grep '[.]py$' $PATCHKILN_CHANGED | xargs -r ruff format"]""")
    bump = project.replacing("pyproject.toml", "1.16.0", "1.17.0")
    result = project.lands(bump | project.appending("shop.py", "TAX=  20\n"))

    locked = {package["name"]: package["version"] for package in tomllib.loads(project.text("uv.lock"))["package"]}
    assert (locked["six"], project.text("shop.py").endswith("\n\n\nTAX = 20\n")) == ("1.17.0", True)
    assert "+TAX = 20" in result["outputs"][0]["output"]
    project.refuses(project.replacing("pyproject.toml", "1.17.0", "999"), "six==999", reason="setup_failed")


def test_a_registry_that_is_refused_or_down_is_not_the_batchs_fault(shop, operator):
    project = shop()
    index = f'UV_DEFAULT_INDEX = "http://localhost:{free_port()}/simple"'
    project.configure(f"env.{index}")
    batch = project.appending("shop.py", "# Harmless.\n")
    project.config.write_text(toml(operator | {"network": {"private": ["127.0.0.2"]}}))
    project.refuses(batch, "refused localhost", "[network] private", reason=None)
    project.config.write_text(toml(operator | {"network": {"private": ["localhost"]}}))
    project.refuses(batch, "a registry did not answer", reason=None)


def test_gvisor(shop):
    if "runsc" not in docker.from_env().info()["Runtimes"]:
        pytest.skip("the engine has no runsc")
    project = shop()
    project.configure('runtime = "runsc"', 'build = ["dmesg | grep gVisor"]')
    project.lands(project.appending("shop.py", "# Harmless.\n"))
    project.refuses(project.replacing("shop.py", "1", "2"), "test_total")
