"""What `init` proposes for each kind of Python project, and what `setup` then makes of that."""

import shlex

import pytest

from patchkiln.errors import BadRequest
from patchkiln.helpers.python.cli import parser
from patchkiln.helpers.python.manifest import Manifest
from patchkiln.helpers.python.needs import Needs
from patchkiln.init import python
from patchkiln.init.project import Project
from patchkiln.workspace.commands import preloadable, recognise
from tests.support import git

PACKAGE = {"src/shop/__init__.py": "", "tests/test_shop.py": ""}
BUILT = '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
PROJECT = f'{BUILT}[project]\nname = "shop"\ndependencies = ["left>=1"]\n'
LISTS = """
optional-dependencies = { test = ["pytest"], docs = ["sphinx", "pyyaml"], yaml = ["PyYAML"], fast = ["orjson"] }
[dependency-groups]
dev = ["ruff", "mypy", "tox"]
"""
MANAGE = 'import django\nos.environ.setdefault("DJANGO_SETTINGS_MODULE", "site_.settings")'
SITE = {"manage.py": MANAGE, "requirements.txt": "Django\npsycopg2\n", "site_/__init__.py": "", "site_/tests.py": ""}


def write(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


@pytest.fixture
def proposed(tmp_path):
    return lambda files, folder=".": python.propose(Project(write(tmp_path, files)).at(folder))


def options(policy):
    return policy.setup[0].removeprefix("patchkiln-python setup").strip()


def workflow(steps, rest=""):
    lines = "".join(f"      - run: {step}\n" for step in steps)
    return {".github/workflows/ci.yml": f"jobs:\n  one:\n    steps:\n{lines}{rest}"}


def hooks(*repositories):
    lines = (f"  - {{repo: r, rev: {rev}, hooks: [{hook}]}}\n" for rev, hook in repositories)
    return {".pre-commit-config.yaml": "repos:\n" + "".join(lines)}


def test_an_ordinary_policy_names_no_module_and_no_version(proposed):
    policy = proposed(PACKAGE | {"pyproject.toml": f"{PROJECT}{LISTS}[tool.mypy]\nstrict = true"})
    assert policy.setup_files == ["/pyproject.toml"]
    assert policy.setup == ["patchkiln-python setup --extra test --group dev"]
    assert policy.prepare == ["patchkiln-python install"]
    assert list(policy.checks) == ["lint", "types", "tests"]
    assert "shop" not in str(policy)
    assert [preloadable(policy.checks[name].run).tool for name in ("types", "tests")] == ["mypy", "pytest"]
    assert recognise(policy.checks["tests"].run).can_split
    assert (policy.fix, policy.todo) == ([], [])


TOX = """
[tox]
envlist = lint, py{312,313}-dj{42,52,main}
[base]
deps = freezegun
[testenv]
extras = fast
deps =
    {[base]deps}
    dj42: Django<5
    dj52,djmain: Django>=5.2  # why
    !py313: backport
    -r{toxinidir}/more.txt
commands = pytest {posargs}
"""
POETRY = """
[tool.poetry]
name = "shop"
dependencies = { python = "^3.9", left = "^1.2", rare = { version = "1", optional = true } }
group.test.dependencies = { pytest = "~8.1" }
group.tools.dependencies = { tool = "*" }
group.docs.dependencies = { sphinx = "*" }
"""


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({"pyproject.toml": PROJECT + LISTS, "requirements.txt": "-e .[yaml]\nb"}, "left>=1 PyYAML b pytest"),
        ({"pyproject.toml": PROJECT + LISTS, "tests/test_a.py": "import yaml"}, "left>=1 pytest PyYAML"),
        (
            {
                "pyproject.toml": PROJECT + LISTS,
                "tests/test_a.py": "from shop import a",
                "src/shop/a.py": "import orjson",
            },
            "left>=1 pytest orjson",
        ),
        (
            {"pyproject.toml": PROJECT + LISTS, "tests/test_a.py": "try:\n    import yaml\nfinally: ..."},
            "left>=1 pytest",
        ),
        ({"pyproject.toml": PROJECT + LISTS, **workflow(["pip install .[fast]", "pytest"])}, "left>=1 pytest orjson"),
        (
            {
                "pyproject.toml": PROJECT,
                "tests/test_a.py": "import mock, other",
                **workflow(["pip install mock twine", "pytest"]),
            },
            "left>=1 mock",
        ),
        ({"pyproject.toml": PROJECT + '[tool.pytest.ini_options]\naddopts = "--cov shop"'}, "left>=1 pytest-cov"),
        (
            {"pyproject.toml": PROJECT + LISTS, "tox.ini": TOX, "more.txt": "b"},
            "left>=1 freezegun Django>=5.2 b orjson pytest",
        ),
        ({"pyproject.toml": PROJECT + '[tool.tox.env_run_base]\ndeps = ["b"]\ncommands = [["pytest"]]'}, "left>=1 b"),
        (
            {
                "pyproject.toml": PROJECT
                + '[tool.hatch.envs]\ndefault.dependencies = ["a"]\ntest.extra-dependencies = ["b"]'
            },
            "left>=1 a b",
        ),
        ({"pyproject.toml": POETRY, "poetry.lock": ""}, "left>=1.2,<2 pytest>=8.1,<8.2 tool"),
        ({"pyproject.toml": PROJECT + '[tool.pdm.dev-dependencies]\ntest = ["b"]', "pdm.lock": ""}, "left>=1 b"),
        ({"Pipfile": '[packages]\na = "*"\n[dev-packages]\npytest = {version = ">=8"}'}, "a pytest>=8"),
        (
            {"setup.cfg": "[options]\ninstall_requires =\n  a  # why\n[options.extras_require]\ntest = b\ndocs = c"},
            "a b",
        ),
        (
            {"setup.py": "import gone\nN = ['a']\nsetup(install_requires=N + ['c'], extras_require={'test': ['b']})"},
            "a c b",
        ),
        (
            {
                "setup.py": "with open('reqs.in') as f:\n  N = f.read()\nsetup(install_requires=N.split())",
                "reqs.in": "a",
            },
            "a",
        ),
        ({"requirements.txt": "a\r\nb\r\n".encode("utf-16"), "requirements-docs.txt": "sphinx"}, "a b"),
        ({"a'''b\" $(c) requirements-test.txt": "pytest"}, "pytest"),
    ],
)
def test_setup_finds_the_dependencies_with_only_the_setup_files(proposed, tmp_path, tmp_path_factory, files, wanted):
    policy = proposed(PACKAGE | files)
    seen = write(
        tmp_path_factory.mktemp("setup"), {path[1:]: (tmp_path / path[1:]).read_bytes() for path in policy.setup_files}
    )
    given = parser().parse_args(shlex.split(policy.setup[0])[1:])
    assert (Needs(Manifest(seen), given.sources).lines, policy.todo) == (wanted.split(), [])


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"setup.py": "setup(install_requires=f())"}, "computes its dependencies"),
        ({"pyproject.toml": 'build-system = {requires = ["maturin"], build-backend = "maturin"}'}, "compiles Rust"),
        ({"setup.py": "", "environment.yml": ""}, "is for conda"),
        ({"requirements.txt": "a @ git+ssh://git@example.com/a"}, "git host"),
        ({"tests/test_a.py": "import os, numpy as np, shop"}, "import numpy, which"),
        ({"setup.py": "", "runtests.py": ""}, "own test runner"),
        (hooks(("19.10b0", "{id: black}")), "black==19.10b0 is too old"),
        (workflow(["pytest"], "    services: {db: {image: 'mongo:7'}}"), "seem to need mongo:7"),
        (SITE | {"site_/settings.py": "KEY = os.environ['STRIPE']"}, "need the variable STRIPE"),
    ],
)
def test_what_cannot_be_worked_out_is_said(proposed, files, words):
    [todo] = proposed(PACKAGE | files).todo
    assert words in todo


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"requirements.txt": "-r gone.txt"}, "gone.txt is missing"),
        ({"requirements.txt": "-e ./gone"}, "gone is not a Python project"),
        ({"setup.cfg": "text"}, "setup.cfg cannot be read"),
        ({"pyproject.toml": 'project.requires-python = "<3"'}, "no Python from 3.6 on is <3"),
        ({"pyproject.toml": 'project.requires-python = "new"'}, "requires-python cannot be read"),
        ({".pre-commit-config.yaml": "a: ["}, "is not valid YAML"),
    ],
)
def test_files_that_cannot_work_are_refused(proposed, files, words):
    with pytest.raises(BadRequest, match=words):
        proposed(PACKAGE | files)


MATRIX = "    strategy: {matrix: {python: [%s]}}"


@pytest.mark.parametrize(
    ("files", "option", "file"),
    [
        ({".python-version": "3.11.4\n", "requirements.txt": "a==1"}, "", "/.python-version"),
        ({"runtime.txt": "python-3.10.2"}, "", "/runtime.txt"),
        (workflow(["pytest"], MATRIX % "3.9, 3.10"), "3.10", None),
        (workflow(["pytest"], MATRIX % "3.9, 3.13, 3.14") | {"requirements.txt": "a==1"}, "", None),
        ({"Dockerfile": "FROM python:3.11-slim"}, "3.11", None),
        ({"requirements.txt": "a==1"}, "from-pins", None),
        ({"pyproject.toml": 'project.requires-python = "<3.12"'}, "", "/pyproject.toml"),
    ],
)
def test_the_python(proposed, files, option, file):
    policy = proposed(PACKAGE | files)
    assert (parser().parse_args(shlex.split(policy.setup[0])[1:]).python or "") == option
    assert file is None or file in policy.setup_files


@pytest.mark.parametrize(
    ("files", "expected", "fix"),
    [
        (hooks(("v0.6.9", "{id: ruff}")), "--tool ruff", None),
        (hooks(("v0.6.9", "{id: ruff-format}")), "--tool ruff", "ruff format --force-exclude"),
        (hooks(("24.1.0", "{id: black, args: [--check, -l, '100']}")), "--tool black", "black -q -l 100"),
        ({"ruff.toml": ""}, "", None),
        ({"requirements/lint.txt": "ruff==0.5.0\nheavy"}, "--tool ruff --versions requirements/lint.txt", None),
        ({"Makefile": "lint:\n\tblack --check -S ."}, "--tool black", "black -q -S"),
        ({"Makefile": "tools:\n\tpip install black --check\n\tblack .\n# ruff format --check"}, "", None),
        ({".flake8": "[flake8]", "Makefile": "lint:\n\tflake8"}, "--tool flake8", None),
    ],
)
def test_linters_and_formatters(proposed, files, expected, fix):
    policy = proposed(PACKAGE | files)
    assert (options(policy), policy.fix) == (expected, [f"patchkiln-on-changed {fix}"] if fix else [])
    assert (".pre-commit-config.yaml" in files) == ("/.pre-commit-config.yaml" in policy.setup_files)


def test_the_formatter_leaves_out_what_the_project_does(proposed):
    files = {"old/a.py": "", "old/deep/b.py": "", "src/shop/made_pb2.py": "", "src/shop/steps/1.py": ""}
    files |= hooks(("24.1.0", "{id: black, exclude: '^old/|_pb2'}")) | {
        "pyproject.toml": 'tool.black.exclude = "/steps/"'
    }
    assert proposed(PACKAGE | files).fix_when == [
        "*.py",
        "*.pyi",
        "!/old/",
        "!/src/shop/made_pb2.py",
        "!/src/shop/steps/",
    ]


def test_a_tool_that_is_only_for_another_python_is_not_run(proposed):
    groups = "[dependency-groups]\ntest = [\"mypy; python_version == '3.8'\"]\n[tool.mypy]\nstrict = true"
    assert list(proposed(PACKAGE | {"pyproject.toml": PROJECT + groups}).checks) == ["tests"]


@pytest.mark.parametrize(
    ("files", "run"),
    [
        ({"templates/a/setup.py": "", "templates/a/test_a.py": ""}, "python -m pytest -q --ignore=templates"),
        ({"bench/test_speed.py": ""}, "python -m pytest -q --ignore=bench"),
        ({"slow/test_a.py": "", **workflow(["pytest tests --cov slow"])}, "python -m pytest -q --ignore=slow"),
        ({"pytest.ini": "[pytest]\naddopts = -vx"}, "python -m pytest -q --maxfail=0"),
        ({"pytest.ini": "[pytest]\naddopts = -rxXs"}, "python -m pytest -q"),
        (SITE, "patchkiln-django manage.py test"),
        (SITE | {"requirements-dev.txt": "pytest-django"}, "python -m pytest -q -o 'python_files=test*.py *_test.py'"),
        ({"Makefile": "test:\n\tdjango-admin test --settings=t.s -v 2 tests"}, "patchkiln-django -m django test tests"),
        ({"runtests.py": "from django.test.utils import get_runner"}, "patchkiln-django runtests.py"),
    ],
)
def test_the_command_for_tests(proposed, files, run):
    files = files if "manage.py" in files else PACKAGE | files
    assert proposed(files).checks["tests"].run.partition(" --junitxml")[0] == run


def test_pytest_is_told_djangos_settings_unless_it_knows_them(proposed):
    files = SITE | {"requirements-dev.txt": "pytest-django"}
    assert proposed(files).checks["tests"].env == {"DJANGO_SETTINGS_MODULE": "site_.settings"}
    assert proposed(files | {"pytest.ini": "[pytest]\nDJANGO_SETTINGS_MODULE = other"}).checks["tests"].env == {}


@pytest.mark.parametrize(("needs", "shards"), [("pytest", 1), ("pytest_xdist[psutil]>=3", "auto")])
def test_a_suite_that_uses_xdist_is_split(proposed, needs, shards):
    assert proposed(PACKAGE | {"requirements-test.txt": needs}).checks["tests"].shards == shards


MANIFEST = 'STATICFILES_STORAGE = "whitenoise.storage.CompressedManifestStaticFilesStorage"'
COLLECT = ["python manage.py collectstatic --noinput --settings=site_.settings || true"]


@pytest.mark.parametrize(
    ("files", "build"),
    [
        ({}, COLLECT),
        ({"requirements-dev.txt": "pytest-django"}, COLLECT),
        ({"site_/settings.py": "from .base import *", "site_/base.py": MANIFEST}, COLLECT),
        ({"site_/settings.py": f"# {MANIFEST}"}, []),
        ({"static/staticfiles.json": "{}"}, []),
        ({"static/admin/css/base.css": ""}, []),
    ],
)
def test_static_files_are_collected_where_pages_need_their_manifest(proposed, files, build):
    assert proposed(SITE | {"site_/settings.py": MANIFEST} | files).build == build


def test_postgres_as_the_settings_have_it(proposed):
    settings = """\
from .base import *
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": "shop",
    "USER": os.getenv("DB_USER", "clerk"), "HOST": os.getenv("DB_HOST", "db")},
}"""
    policy = proposed(SITE | {"site_/settings.py": settings, "site_/base.py": "SECRET_KEY = env('SECRET_KEY')"})
    assert policy.system_packages == ["libpq-dev", "postgresql"]
    assert policy.setup[1] == "patchkiln-postgres create --user clerk --database shop"
    assert (policy.env["DB_HOST"], "SECRET_KEY" in policy.env, policy.todo) == ("localhost", True, [])


def test_services_as_ci_has_them(proposed):
    rest = """\
    env: {DATABASE_URL: "postgres://clerk:pw@db:5433/shop", TOKEN: "${{ secrets.T }}", UNREAD: x}
    services: {db: {image: "postgres:16"}, cache: {image: redis}}
"""
    policy = proposed(SITE | {"site_/settings.py": "D = env.db()"} | workflow(["python manage.py test"], rest))
    assert list(policy.services) == ["postgres", "redis"]
    assert policy.setup[1] == "patchkiln-postgres create --user clerk --database shop"
    assert policy.env == {
        "DATABASE_URL": "postgres://clerk:pw@localhost/shop",
        "PGHOST": "localhost",
        "PGUSER": "postgres",
    }


@pytest.mark.parametrize("migration", ["alembic upgrade head", "alembic -c db/a.ini upgrade heads", "flask db upgrade"])
def test_the_database_is_migrated_before_the_tests_as_in_ci(proposed, migration):
    policy = proposed(PACKAGE | workflow([f"poetry run {migration}", "pytest"]))
    assert policy.checks["tests"].run.startswith(f"{migration} && python -m pytest ")
    assert recognise(policy.checks["tests"].run)


def test_no_server_where_sqlite_will_do(proposed):
    ci = workflow(["pytest"], "    services: {db: {image: postgres}}\n    strategy: {matrix: {db: [sqlite, postgres]}}")
    policy = proposed(SITE | ci | {"site_/settings.py": "E = 'postgresql' if os.getenv('PG') else 'sqlite3'"})
    assert (policy.services, policy.todo) == ({}, [])


@pytest.mark.parametrize(("settings", "is_told"), [("", True), ('raw-options.tag_regex = "shop-(.*)"', False)])
def test_a_version_from_tags_is_given_unless_the_tags_have_a_form_of_their_own(proposed, settings, is_told):
    pyproject = PROJECT.replace('"hatchling"]', '"hatch-vcs"]') + f"[tool.hatch.version]\n{settings}"
    assert ("$PATCHKILN_VERSION" in proposed(PACKAGE | {"pyproject.toml": pyproject}).prepare[0]) == is_told


def test_an_application_with_no_package_of_its_name_is_not_built(proposed):
    policy = proposed({"pyproject.toml": PROJECT, "app/__init__.py": "", "test_a.py": ""})
    assert (options(policy), policy.prepare) == ("--no-build", ["patchkiln-python install --no-build"])


def test_an_extension_is_built_for_every_batch(proposed):
    assert proposed(PACKAGE | {"setup.py": "setup(ext_modules=[])", "src/fast.c": ""}).build == [
        "patchkiln-python build"
    ]


def test_a_project_in_a_subfolder_with_a_sibling(proposed, tmp_path):
    files = {f"libs/shop/{path}": text for path, text in PACKAGE.items()}
    files |= {"libs/shop/requirements.txt": "-e ../base", "libs/base/setup.py": "setup(name='base')"}
    policy = proposed(files | {".python-version": "3.12", "dev-requirements.txt": "pytest"}, "libs/shop")
    assert options(policy) == "-r requirements.txt -r ../../dev-requirements.txt"
    assert {"/../base/setup.py", "/../../.python-version", "/../../dev-requirements.txt"} < set(policy.setup_files)
    assert python.local_dependencies(Project(tmp_path).at("libs/shop")) == ["../base"]


def test_a_uv_workspace_is_one_environment(proposed, tmp_path):
    files = {f"packages/shop/{path}": text for path, text in (PACKAGE | {"pyproject.toml": PROJECT + LISTS}).items()}
    files |= {"pyproject.toml": 'tool.uv.workspace.members = ["packages/*"]', "uv.lock": ""}
    policy = proposed(files)
    assert policy.setup_files == ["/pyproject.toml", "/uv.lock", "/packages/*/pyproject.toml"]
    assert ("--extra test" in policy.setup[0], policy.lock_paths) == (True, ["/uv.lock"])
    assert python.members(Project(tmp_path)) == ["packages/shop"]


def test_what_git_ignores_is_not_relied_on(proposed, tmp_path):
    git(tmp_path, "init", "-q")
    files = {"pyproject.toml": PROJECT, "uv.lock": "", ".python-version": "3.11", "requirements.txt": "-r mine.txt"}
    policy = proposed(PACKAGE | files | {".gitignore": "uv.lock\n.python-version\n", "mine.txt": ""})
    assert (policy.setup_files, policy.lock, policy.todo) == (["/pyproject.toml"], [], [])
    assert options(policy) == "--python 3.11"


def test_only_an_example_gives_values_for_variables(proposed):
    files = {"site_/settings.py": "A = env('A')\nB = env('B')", ".env.example": "A=1", ".env.local": "B=secret"}
    assert proposed(SITE | files).env == {"A": "1"}


def test_a_job_that_only_lints_the_tests_does_not_hide_the_services(proposed):
    rest = "    services: {db: {image: postgres}}\n  two:\n    steps: [{run: ruff check src tests}, {run: npm test}]"
    assert list(proposed(SITE | workflow(["pytest"], rest)).services) == ["postgres"]
