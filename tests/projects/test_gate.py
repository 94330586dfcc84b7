"""What the gate has to see through, on real projects."""

import pytest

from tests.patch.v4a_writer import write_batch
from tests.projects.sources import sdist
from tests.support import git

pytestmark = [pytest.mark.slow, pytest.mark.docker, pytest.mark.timeout(1800)]

PINS = "requirements/tests.txt"


def test_dependency_bumps(checkout):
    project = checkout(sdist, "itsdangerous", "2.2.0")
    # The release pins a freezegun that is older than the image's Python.
    assert project.doctor().returncode == 0
    project.commit(project.replacing("patchkiln.toml", "from-pins", "3.13"))
    examined = project.doctor()
    assert (examined.returncode, "freezegun" in examined.stdout) == (1, True), examined.stdout
    project.lands(project.replacing(PINS, "freezegun==1.4.0", "freezegun==1.5.1"))

    project.refuses(project.replacing("src/itsdangerous/timed.py", "age > max_age", "age < max_age"), "test_max_age")
    project.refuses(project.replacing(PINS, "six==1.16.0", "six==999"), "six==999", reason="setup_failed")
    breaking = project.replacing(PINS, "python-dateutil==2.9.0.post0", "python-dateutil==2.8.2")
    project.refuses(breaking, "test_timed.py")
    project.commit(project.replacing("patchkiln.toml", '"no_new_failures"', '"all_pass"'))
    project.refuses(breaking, "test_timed.py")


def test_an_already_red_repository(checkout):
    project, tests = checkout(sdist, "markupsafe", "3.0.2"), "tests/test_markupsafe.py"
    source = "src/markupsafe/_native.py"
    red_test = project.appending(tests, "\n\ndef test_red() -> None:\n    assert escape('<') == '<'\n")
    project.commit(red_test | project.appending(source, '\n\nimport os\nold: int = ""\n'))

    result = project.lands(project.appending(source, "# Harmless.\n"))
    assert [check["name"] for check in result["checks"] if check["already_failing"]] == ["lint", "types", "tests"]
    skipped = project.replacing(tests, "def test_adding", "@pytest.mark.skip\ndef test_adding")
    mistyped = project.appending(source, 'new: int = ""\n')
    project.refuses(skipped | mistyped, "test_adding", "Check types failed: 1 new finding")
    project.refuses({"tests/test_leak.py": None}, "test_markup_leaks")


def test_an_installed_click_never_stands_in_for_the_copy(checkout):
    click, source = checkout(sdist, "click", "8.1.8"), "src/click/__init__.py"
    broken = click.appending(source, "raise ImportError('broken')\n")
    click.lands(click.appending(source, "# Harmless.\n"))
    click.refuses(click.replacing("src/click/utils.py", 'out += "\\n"', 'out += "\\n\\n"'), "::test_nargs_star")
    click.commit(click.replacing("patchkiln.toml", "setup = [", 'setup = ["uv pip install click==8.1.8",'))
    click.refuses(broken, "ImportError: broken")

    by_hand = 'setup = ["uv pip install click==8.1.8"]\nchecks.tests.run = "pytest -q tests/test_basic.py"\n'
    click.commit({"patchkiln.toml": by_hand})
    examined = click.doctor()
    assert (examined.returncode, "not from the copy" in examined.stdout) == (1, True), examined.stdout


def test_a_whole_release_in_one_batch(checkout, downloads):
    def files(folder):
        paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
        return {str(path): (folder / path).read_bytes() for path in paths if path.parts[0] != ".git"}

    click = checkout(sdist, "click", "8.2.1")
    click.configure('vanished_tests = "report"')
    wanted = files(sdist(downloads, "click", "8.3.0")) | {"patchkiln.toml": click.text("patchkiln.toml").encode()}
    assert click.run(write_batch(files(click.folder), wanted))["status"] == "committed"
    assert (files(click.folder), git(click.folder, "status", "--porcelain")) == (wanted, "")
