"""Which tests a scout runs first."""

import pytest

from patchkiln.checks.pytest.maps import SuiteMap
from patchkiln.checks.pytest.selection import select
from tests.gate.diffs import diff_of

SOURCE = """\
RATE = 5


class Cart:
    limit = 3

    @property
    def total(self):
        def add(
            one,
        ):
            return one + 1

        return add(1)


@decorated(
    1,
)
async def ship():
    return 2
"""
TEST = "import shop\ndef helper():\n    return 1\ndef test_total():\n    assert 1\ndef test_ship():\n    assert 2\n"
NAMES = ["test_total", "test_ship", "test_other"]
# Each takes too long to run as another's neighbour.
SUITE = SuiteMap(
    tests=[(f"tests/test_shop.py::{name}", 0.2, 1) for name in NAMES],
    collecting={"tests/test_shop.py": 0.01},
    functions={"shop.py": {"Cart.total": "1", "ship": "2"}, "tests/test_shop.py": {"helper": "4", "test_ship": "2"}},
)


def chosen(path, old, new, suite=SUITE, red=(), budget=10):
    before = {"shop.py": SOURCE, "tests/test_shop.py": TEST, "conftest.py": "x = 1\n", "notes.md": "1\n"}
    assert old in before[path]
    selection = select(suite, diff_of(before, before | {path: before[path].replace(old, new)}), red, budget)
    return [test.partition("::")[2] for sample in selection.rounds for test in sample], {
        test.partition("::")[2] for test in selection.changed
    }


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("one + 1", "one + 2", ["test_total"]),
        ("            one,\n", "            one=0,\n", ["test_total"]),
        ("@property", "@cached_property", ["test_total"]),
        ("limit = 3", "limit = 4", ["test_total"]),
        ("    1,\n", "    2,\n", ["test_ship"]),
        ("    return 2\n", "", ["test_ship"]),
        ("RATE = 5", "RATE = 6", ["test_total", "test_ship"]),
        ("    return 2\n", "    return 3\n\n\ndef new():\n    pass\n", ["test_ship"]),
    ],
)
def test_those_that_enter_the_changed_definition(old, new, expected):
    assert chosen("shop.py", old, new) == (expected, set())


def test_changed_and_new_tests_are_marked_since_the_parent_cannot_vouch_for_them():
    path = "tests/test_shop.py"
    assert chosen(path, "assert 2", "assert 3") == (["test_ship"], {"test_ship"})
    assert chosen(path, "return 1", "return 2") == (["test_other"], {"test_other"})
    assert chosen(path, "import shop\n", "import os\nimport shop\n\n\ndef test_new():\n    pass\n") == (
        ["test_new"],
        {"test_new"},
    )
    assert chosen("conftest.py", "1", "2", red=["tests/test_shop.py::test_ship"]) == (["test_ship"], {"test_ship"})
    assert chosen("notes.md", "1", "2") == ([], set())


def test_a_large_function_is_sampled_and_the_budget_holds():
    tests = [(f"tests/test_shop.py::test_{number}", 1.0, 100) for number in range(1000)]
    suite = SuiteMap(tests=tests, functions={"shop.py": {"ship": "f" * 250}})
    before = {"shop.py": SOURCE}
    first, second = select(suite, diff_of(before, {"shop.py": SOURCE.replace("return 2", "return 3")}), (), 3).rounds

    assert first["tests/test_shop.py::test_0"] == 100
    assert 0.2 <= sum(1 / stride for stride in first.values()) <= 0.5
    assert 1.5 <= sum(1 / stride for stride in second.values()) <= 2.7
