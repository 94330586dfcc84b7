from pathlib import Path

import pytest

from patchkiln.config.operator import local_repo
from patchkiln.gate.rules import find_violations, touched_tests
from patchkiln.results import DiffStat
from patchkiln.tree import LINK, REGULAR, SUBMODULE, File

TEXT = File(REGULAR, b"")


def judge(changes, repository="", *, guard=(), lines=1, **entry):
    policy = local_repo(Path("shop"), entry).policy(repository.encode())
    return find_violations(policy, changes, DiffStat(files=len(changes), insertions=lines), also_protected=guard)


@pytest.mark.parametrize(
    "path",
    [
        *("patchkiln.toml", "PatchKiln.TOML", "patch\u212ailn.toml", "patchkiln.toml. ", "patch\u200ckiln.toml"),
        *(".github/workflows/ci.yml", ".GitHub/Workflows/ci.yml", ".github./workflows/ci.yml", ".gitlab-ci.yml"),
        *(".github", ".github/workflows", "jenkinsfile"),
    ],
)
@pytest.mark.parametrize("file", [TEXT, None])
def test_the_policy_and_ci_are_protected_however_they_are_spelled(path, file):
    assert judge({path: file, "a.py": TEXT}, "protected_paths=['!*', '!/.github/']").protected == [path]


def test_near_misses_are_not_protected():
    assert judge(dict.fromkeys([".github/FUNDING.yml", "docs/patchkiln.toml", "github"], TEXT)).protected == []


def test_only_the_operator_can_lift_the_ci_default_and_no_one_the_policy_file():
    changes = {".github/workflows/ci.yml": TEXT, "patchkiln.toml": TEXT}
    assert judge(changes, protected_paths=["!*"]).protected == ["patchkiln.toml"]


def test_a_negation_holds_within_its_own_list_and_only_as_written():
    changes = dict.fromkeys(["tests/a", "tests/new/a", "tests/NEW/a", "cafe\u0301/a"], TEXT)
    ruling = judge(changes, "protected_paths=['tests/', '!tests/new/', 'caf\u00e9']")
    assert ruling.protected == ["cafe\u0301/a", "tests/NEW/a", "tests/a"]


@pytest.mark.parametrize("mode", [LINK, SUBMODULE])
def test_a_link_on_the_way_to_a_protected_folder_is_protected(mode):
    changes = {"apps/new": File(mode, b"x"), "apps/README": TEXT, "other": File(mode, b"x")}
    assert judge(changes, protected_paths=["apps/*/deploy/"]).protected == ["apps/new"]


def test_setup_files_are_protected_only_where_there_are_credentials():
    changes, policy = {"requirements.txt": TEXT}, "setup_files=['requirements*.txt']"
    assert (judge(changes, policy).protected, judge(changes, policy, guard=changes).protected) == ([], list(changes))


def test_allowed_paths_intersect_and_both_ends_of_a_move_count():
    changes = {"src/a.py": TEXT, "lib/a.py": None, "src/a.c": TEXT, "src/KEYS.py": TEXT}
    ruling = judge(changes, "allowed_paths=['*.py']", allowed_paths=["/src/", "!/src/keys.py"])
    assert ruling.offending == ["lib/a.py", "src/KEYS.py", "src/a.c"]
    assert ruling.refusals[1] == "Outside the allowed paths (*.py): src/a.c."
    assert judge({"a": TEXT}, allowed_paths=[]).offending == ["a"]


@pytest.mark.parametrize("file", [File(REGULAR, b"["), File(REGULAR, b"allow_exec=true"), File(LINK, b"a=1")])
def test_a_policy_file_that_does_not_parse_is_refused(file):
    ruling = judge({"patchkiln.toml": file})
    assert ruling.offending == ["patchkiln.toml"]
    assert "patchkiln.toml" in ruling.refusals[0]


@pytest.mark.parametrize(("unit", "size"), [("files", 2), ("lines", 7), ("bytes", 3)])
def test_size_limits_admit_exactly_their_value(unit, size):
    changes = {"a": File(REGULAR, b"abc"), "b": None}
    assert judge(changes, f"max_changed_{unit}={size}", lines=7).refusals == []
    assert judge(changes, f"max_changed_{unit}={size - 1}", lines=7).refusals == [
        f"The change is too large: {size} {unit}, and max_changed_{unit} is {size - 1}."
    ]


def test_the_defaults_admit_ten_thousand_moves_and_64_mib():
    changes = {f"old/{n}": None for n in range(10_000)} | {f"new/{n}": TEXT for n in range(10_000)}
    assert judge(changes | {"big": File(REGULAR, bytes(64 << 20))}, lines=64 << 20).refusals == []


def test_tests_and_runner_configuration_are_listed():
    listed = ["a/conftest.py", "a_test.go", "pyproject.toml", "src/a.test.ts", "tests/data.json"]
    assert touched_tests([*reversed(listed), "src/contest.py", "README.md"]) == listed
