"""An old failure excuses only itself, and not what it kept out of the report."""

import subprocess

import pytest

from patchkiln.gate.assessing import CHAIN_BROKE
from patchkiln.workspace.commands import watch_chain

TESTS = "def test_green(): pass\ndef test_red(): assert False\n"
PYTEST = "pytest -q --junitxml=$PATCHKILN_REPORT"
# As `mypy --junit-xml` writes it.
MYPY = """<testsuite errors="0" failures="1" name="mypy" skips="0" tests="1" time="0.320">
<testcase classname="mypy" file="mypy" line="1" name="mypy-py3_11-linux" time="0.320">
<failure message="mypy produced messages">{}</failure></testcase></testsuite>"""
OLD = 'a.py:1: error: Name "old" is not defined  [name-defined]\na.py:1: note: Revealed type is "int"'
NEW = 'a.py:2: error: Name "new" is not defined  [name-defined]'


@pytest.mark.parametrize(
    ("script", "broke"),
    [
        ("false && echo b", True),
        ("true &&\n  sh -c 'exit 3' > /dev/null 2>&1 && echo b | cat", True),
        ("echo a | grep b && echo \"$(echo '&&')\"", True),
        ("cd / && sh -c 'exit 3'", False),
        ("echo 'a && b' && echo $? >&2", False),
        ("sh -c 'false && true'", False),
        ("false && echo a; echo $?", False),
        ("false && echo a || echo b", False),
        ("if false && true; then echo a; fi", False),
        ("echo $((0 && 1))", False),
        ("set -e; false; echo b", True),
        ("# Both tools.\nset -eu\n\necho a # first\nfalse\necho b\n", True),
        ("cd /\nif true; then echo a; fi\nfalse && echo b", True),
        ("false && # why\n  echo b", True),
        ("set -e\necho a\nfalse", False),
        ("false\necho b", False),
        ("set -e\necho a |\n  grep b", False),
        ("echo a | # why\n  grep b", False),
        ("set -e; for x in a b; do echo $x; done | cat", False),
        ("true && { echo a; false; }", False),
        ("cat <<END\na && b\nEND", False),
        ("if true; then exit 3; fi; echo b", False),
        ("trap 'echo clean' EXIT && echo b", False),
    ],
)
def test_a_watched_command_does_the_same_and_says_if_it_ended_halfway(script, broke):
    plain, watched = (
        subprocess.run(["sh", "-c", text], capture_output=True, text=True)
        for text in (script, "".join(watch_chain(script)))
    )
    assert (watched.returncode, watched.stderr) == (plain.returncode, plain.stderr)
    assert watched.stdout == plain.stdout + f"{CHAIN_BROKE}\n" * broke


@pytest.mark.docker
@pytest.mark.extended
def test_an_old_failure_does_not_excuse_the_command_that_it_kept_from_running(project):
    shop = project({"test_a.py": TESTS}, gate="no_new_failures")

    def verdict(run):
        return shop.run({"bad": ""}, checks={"tests": {"run": run, "report": "junit"}})

    for run in (f"{PYTEST} && test ! -e bad", f"set -e\n{PYTEST}\ntest ! -e bad"):
        hidden = verdict(run)
        assert (hidden.passed, "give each tool a check of its own" in hidden.summary) == (False, True)
    assert verdict(f"test -e test_a.py && {PYTEST}").passed


def test_mypys_one_test_is_read_as_its_findings(project):
    checks = {"types": {"run": "cp report $PATCHKILN_REPORT; exit 1", "report": "junit"}}
    shop = project({"a.py": "old\n", "report": MYPY.format(OLD)}, gate="no_new_failures", checks=checks)

    assert shop.run({"a.py": "old\nprint()\n"}).passed
    [check] = shop.run({"a.py": "old\nnew\n", "report": MYPY.format(f"{OLD}\n{NEW}")}).checks
    assert (check.status, [(one.id, one.line) for one in check.failures]) == ("failed", [("name-defined", 2)])


def test_an_old_error_that_stops_mypy_excuses_nothing(project):
    report = MYPY.replace('errors="0" failures="1"', 'errors="1" failures="0"').format("a.py:1: error: Bad  [syntax]")
    checks = {"types": {"run": "cp report $PATCHKILN_REPORT; exit 2", "report": "junit"}}
    shop = project({"a.py": "(\n", "report": report}, gate="no_new_failures", checks=checks)

    verdict = shop.run({"b.py": "unchecked\n"})
    assert (verdict.passed, "some files could not be checked" in verdict.summary) == (False, True)


def test_mypys_findings_are_told_apart_beside_another_tools_tests(project):
    checks = {"all": {"run": "mkdir $PATCHKILN_REPORT; cp *.xml $PATCHKILN_REPORT; exit 1", "report": "junit"}}
    files = {"tests.xml": '<testsuite><testcase name="green"/></testsuite>', "mypy.xml": MYPY.format(OLD)}
    shop = project(files, gate="no_new_failures", checks=checks)

    assert shop.run({"mypy.xml": MYPY.format(OLD.replace(":1:", ":5:"))}).passed
    for added in (NEW, OLD.replace(":1:", ":2:")):
        [check] = shop.run({"mypy.xml": MYPY.format(f"{OLD}\n{added}")}).checks
        assert (check.status, [(one.file, one.line) for one in check.failures]) == ("failed", [("a.py", 2)])
