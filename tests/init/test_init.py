import pytest

from patchkiln.errors import BadRequest
from patchkiln.init import propose, write_policy
from tests.init.support import proposed, write

PACKAGE = {"src/shop/__init__.py": "", "tests/test_shop.py": ""}


@pytest.mark.parametrize(
    ("files", "image", "runner", "report"),
    [
        ({"go.mod": "", "a_test.go": "func TestIt() {}", "requirements.txt": ""}, "go", "gotestsum", "junit"),
        ({"Cargo.toml": "package.name = 'a'", "src/lib.rs": "#[test]"}, "rust", "cargo nextest", "junit"),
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
    assert write_policy(tmp_path, force=True)[0].read_text() == propose(tmp_path)
