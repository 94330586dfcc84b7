"""Under the policy that `init` writes, an ordinary edit does not install the project again, whatever builds it."""

import tomllib

import pytest

from patchkiln.init import propose
from tests.checked_projects import backend, project  # noqa: F401
from tests.init.support import write
from tests.support import git

pytestmark = [pytest.mark.slow, pytest.mark.docker, pytest.mark.timeout(1800)]

FILES = {
    "README.md": "A shop.\n",
    "CHANGES.md": "None.\n",
    "MANIFEST.in": "include CHANGES.md\ngraft tests\n",
    "shop/__init__.py": '"""A shop."""\n__version__ = "1.2.0"\n',
    "shop/price.py": "PRICE = 1\n",
    "tests/test_price.py": "",
}
FIXED, DYNAMIC = 'version = "1.2.0"\n', 'dynamic = ["version"]\n'
BACKENDS = {
    "setuptools": ('"setuptools"', "setuptools.build_meta", FIXED, "1.2.0"),
    "setuptools-scm": (
        '"setuptools", "setuptools-scm"',
        "setuptools.build_meta",
        DYNAMIC + '[tool.setuptools_scm]\nversion_file = "shop/_version.py"\n',
        "1.2.1.dev0",
    ),
    "flit": ('"flit_core"', "flit_core.buildapi", FIXED + 'description = "A shop"\n', "1.2.0"),
    "hatch-vcs": (
        '"hatchling", "hatch-vcs"',
        "hatchling.build",
        DYNAMIC + '[tool.hatch.version]\nsource = "vcs"\n',
        "1.2.1.dev0",
    ),
    "pdm": ('"pdm-backend"', "pdm.backend", DYNAMIC + '[tool.pdm.version]\nsource = "scm"\n', "1.2.1.dev0"),
    "poetry": ('"poetry-core"', "poetry.core.masonry.api", FIXED, "1.2.0"),
}
ORDINARY = {
    "shop/__init__.py": FILES["shop/__init__.py"] + "# More.\n",
    "shop/price.py": "PRICE = 2\n",
    "shop/tax.py": "TAX = 3\n",
    "tests/test_price.py": "# More.\n",
    "tests/test_tax.py": "",
    "tests/prices.json": "[]\n",
    "CHANGES.md": "Tax.\n",
}
LOOK = (
    "cd /tmp && python -c 'import importlib.metadata as m, shop.price, shop.tax;"
    ' print(m.version("shop"), shop.price.PRICE, shop.tax.TAX)\''
)


@pytest.fixture
def installed(project, operator, tmp_path):  # noqa: F811
    def make(files):
        policy = tomllib.loads(propose(write(tmp_path, files))) | {"warm": [], "gate": "all_pass"}
        shop = project(files, network=operator["network"], **policy)
        git(shop.path, "tag", "v1.2.0", "main")
        assert shop.run({"shop/price.py": ""}, "true").passed
        shop.events.clear()
        return shop

    return make


def pyproject(requires, backend_name, rest):
    system = f'[build-system]\nrequires = [{requires}]\nbuild-backend = "{backend_name}"\n'
    return {"pyproject.toml": f'{system}[project]\nname = "shop"\nreadme = "README.md"\n{rest}'}


@pytest.mark.parametrize("name", BACKENDS)
def test_edits_and_new_files_do_not_run_prepare(installed, name):
    *packaging, version = BACKENDS[name]
    shop = installed(FILES | pyproject(*packaging))

    assert shop.shows(ORDINARY, LOOK) == f"{version} 2 3\n"
    assert "prepare" not in shop.stages()


def test_a_new_tag_is_a_new_version(installed):
    shop = installed(FILES | pyproject(*BACKENDS["hatch-vcs"][:3]))
    shop.land({"CHANGES.md": "Two.\n"})
    git(shop.path, "tag", "v2.0rc1", "main")

    assert shop.shows(ORDINARY, LOOK) == "2.0rc2.dev0 2 3\n"


def test_a_version_in_a_module_is_read_again(installed):
    shop = installed(FILES | pyproject('"flit_core"', "flit_core.buildapi", DYNAMIC + 'description = "A shop"\n'))
    batch = ORDINARY | {"shop/__init__.py": FILES["shop/__init__.py"].replace("1.2", "1.3")}

    assert shop.shows(batch, LOOK) == "1.3.0 2 3\n"


def test_a_setup_script_that_lists_a_folder_sees_a_new_file(installed):
    script = (
        "import os, setuptools\nsetuptools.setup(name='shop', packages=['shop'], version=str(len(os.listdir('tests'))))"
    )
    shop = installed(FILES | {"setup.py": script})

    assert shop.shows(ORDINARY, LOOK) == "3 2 3\n"
