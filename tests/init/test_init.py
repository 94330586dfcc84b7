import pytest

from patchkiln.config.policy import parse_policy
from patchkiln.errors import BadRequest
from patchkiln.init import propose, write_policy

PACKAGE = {"src/shop/__init__.py": "", "tests/test_shop.py": ""}


def write(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return folder


def proposed(folder, files):
    return parse_policy(propose(write(folder, files)).encode())


@pytest.mark.parametrize(
    ("files", "image", "runner", "report"),
    [
        ({"go.mod": "", "a_test.go": "", "requirements.txt": ""}, "go", "gotestsum", "junit"),
        ({"Cargo.toml": "", "src/lib.rs": ""}, "rust", "cargo nextest", "junit"),
        ({"package.json": "{}", "test/a.js": ""}, "node", "--test-reporter=junit", "junit"),
        ({"package.json": '{"scripts": {"test": "vitest"}}'}, "node", "--run", "junit"),
        ({"package.json": '{"scripts": {"test": "tsc && tape"}}'}, "node", "npm test", None),
        (
            {"package.json": "{}", "manage.py": "import django", "requirements.txt": ""},
            "python",
            "manage.py test",
            "junit",
        ),
        ({"shop/__init__.py": "", "shop/tests.py": ""}, "python", "python_files=test*.py", "junit"),
        ({"tests.py": "class A(TestCase): pass", "test_b.py": ""}, "python", "python_files=test*.py", "junit"),
        ({"shop/tests.py": "def test_odd(value): pass", "test_b.py": ""}, "python", "-q --junitxml", "junit"),
        ({"package.json": '{"scripts": {"test": "mocha --reporter spec"}}'}, "node", "--reporter xunit", "junit"),
        ({"fib.py": "", "test_fib.py": ""}, "python", "pytest", "junit"),
    ],
)
def test_the_language_is_the_one_that_has_tests(tmp_path, files, image, runner, report):
    policy = proposed(tmp_path, files)
    assert (policy.image, policy.checks["tests"].report) == (f"patchkiln/{image}", report)
    assert runner in policy.checks["tests"].run


def test_jest_without_a_reporter_is_told_how_to_get_one(tmp_path):
    policy = proposed(tmp_path, {"package.json": '{"scripts": {"test": "jest"}}'})
    assert policy.checks["tests"].report is None
    assert "TODO: add jest-junit" in propose(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [({}, "found no Python"), ({"package.json": "{"}, "package.json is not"), ({"pyproject.toml": "["}, "pyproject")],
)
def test_a_folder_that_cannot_be_read_is_refused(tmp_path, files, message):
    with pytest.raises(BadRequest, match=message):
        write_policy(write(tmp_path, files))
    assert not (tmp_path / "patchkiln.toml").exists()


def test_a_policy_is_replaced_only_by_force(tmp_path):
    write(tmp_path, PACKAGE | {"patchkiln.toml": "# mine"})
    with pytest.raises(BadRequest, match="exists already"):
        write_policy(tmp_path)
    assert (tmp_path / "patchkiln.toml").read_text() == "# mine"
    assert write_policy(tmp_path, force=True).read_text() == propose(tmp_path)


def test_checks_run_side_by_side_unless_a_script_may_build_what_another_reads(tmp_path):
    assert proposed(tmp_path, {"package.json": '{"scripts": {"test": "vitest", "lint": "eslint ."}}'}).parallel
    assert not proposed(tmp_path, {"package.json": '{"scripts": {"test": "tsc && tape"}}'}).parallel


@pytest.mark.parametrize(("build", "checks"), [("vite build", ["types"]), ("tsc", [])])
def test_typescript_is_checked_unless_a_script_does_that(tmp_path, build, checks):
    manifest = f'{{"scripts": {{"build": "{build}"}}, "devDependencies": {{"typescript": "5"}}}}'
    assert list(proposed(tmp_path, {"package.json": manifest, "tsconfig.json": "{}"}).checks) == checks
