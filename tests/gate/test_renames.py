import pytest

from patchkiln.gate.comparing import compare
from patchkiln.gate.report import Report
from patchkiln.results import Failure
from tests.gate.diffs import diff_of

SHOP = "def total():\n    return 3\n\ndef tax():\n    return 3\n"
TOTAL = "def test_total():\n    assert shop.total() == 3\n"
SET_UP = "    cart = Cart()\n    cart.add('apple', 2)\n    cart.add('pear', 3)\n"


def vanished(files, changes, before, after):
    reports = (Report(kind="junit", passed=list(tests)) for tests in (before, after))
    return compare(*reports, diff_of(files, changes)).vanished


@pytest.mark.parametrize(
    ("changes", "now"),
    [
        ({"t.py": TOTAL.replace("test_total", "test_sum")}, "t.py::test_sum"),
        ({"t.py": None, "tests/u.py": TOTAL}, "tests/u.py::test_total"),
        ({"t.py": "class TestA:\n    def test_it(self):\n        assert shop.total() == 3\n"}, "t.py::TestA::test_it"),
        ({"t.py": TOTAL.replace("total", "sum"), "shop.py": SHOP.replace("total", "sum")}, "t.py::test_sum"),
        (
            {"t.py": None, "u.py": TOTAL.replace("shop", "store"), "shop.py": None, "store.py": SHOP},
            "u.py::test_total",
        ),
        ({"t.py": TOTAL.replace("test_total", "test_more") + "    assert shop.tax()\n"}, "t.py::test_more"),
    ],
    ids=["renamed", "file moved", "into a class", "with its function", "with its module", "and extended"],
)
def test_a_renamed_or_moved_test_has_not_vanished(changes, now):
    assert vanished({"shop.py": SHOP, "t.py": TOTAL}, changes, ["t.py::test_total"], [now]) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    assert shop.total() == 3\n", "    assert True\n"),
        ('    text = """\nx\n"""\n    assert shop.total() == 3\n', '    text = """\nx\n"""\n    assert text\n'),
        ("    assert shop.total() == 3\n", "    assert shop.tax() == 3\n"),
        ("    assert shop.total() == 3\n", "    assert shop.total() > 0\n"),
        ("    assert shop.total() == 3\n", "    shop.total()\n"),
        (f"{SET_UP}    assert cart.total() == 5\n", f"{SET_UP}    assert cart.count() == 5\n"),
        (f"{SET_UP}    assert 'Secure' in cart\n", f"{SET_UP}    assert 'Strict' in cart\n"),
        (f"{SET_UP}    assert cart.total == 5\n", f"{SET_UP}    assert cart.size == 5\n"),
    ],
)
def test_a_test_cannot_be_traded_for_another(old, new):
    files = {"shop.py": SHOP, "t.py": f"def test_old():\n{old}"}
    changes = {"shop.py": SHOP.replace("3", "4", 1), "t.py": f"def test_new():\n{new}"}

    assert vanished(files, changes, ["t.py::test_old"], ["t.py::test_new"]) == ["t.py::test_old"]


def test_the_same_body_with_other_cases_is_another_test():
    def cases(name, values):
        return f"@pytest.mark.parametrize('text', {values})\ndef test_{name}(text):\n    assert parse(text)\n"

    files, before = {"t.py": cases("old", "[1, 2, 3, 4, 5]")}, ["t.py::test_old"]
    assert vanished(files, {"t.py": cases("new", "[1, 2, 3, 4, 5]")}, before, ["t.py::test_new"]) == []
    assert vanished(files, {"t.py": cases("new", "[6, 7, 8, 9, 0]")}, before, ["t.py::test_new"]) == before


def test_one_new_test_stands_for_one_old_one():
    files = {"t.py": TOTAL + TOTAL.replace("test_total", "test_again")}
    changes = {"t.py": TOTAL.replace("test_total", "test_once")}

    assert len(vanished(files, changes, ["t.py::test_total", "t.py::test_again"], ["t.py::test_once"])) == 1


def test_a_renamed_test_keeps_all_its_cases():
    files, changes = {"t.py": TOTAL}, {"t.py": TOTAL.replace("test_total", "test_sum")}
    before = ["t.py::test_total[1]", "t.py::test_total[2]"]

    assert vanished(files, changes, before, ["t.py::test_sum[1]", "t.py::test_sum[2]"]) == []
    assert vanished(files, changes, before, ["t.py::test_sum[1]"]) == ["t.py::test_total[2]"]


def test_inherited_tests_follow_their_class():
    base, sqlite = "class Base:\n    def test_get(self):\n        assert self.db.get()\n", "    db = Sqlite()\n"
    files, before = {"t.py": f"{base}class TestA(Base):\n{sqlite}"}, ["t.py::TestA::test_get"]

    assert vanished(files, {"t.py": f"{base}class TestB(Base):\n{sqlite}"}, before, ["t.py::TestB::test_get"]) == []
    other = {"t.py": f"{base}class TestB(Base):\n    db = Memory()\n"}
    assert vanished(files, other, before, ["t.py::TestB::test_get"]) == before


@pytest.mark.parametrize(
    ("path", "source", "test"),
    [
        ("a_test.go", "func TestNAME(t *testing.T) {\n\tcheck(t, WHAT(1), 2)\n}\n", "example.com/shop::TestNAME"),
        (
            "src/lib.rs",
            "mod tests {\n  #[test]\n  fn tNAME() {\n    assert_eq!(WHAT(1), 2);\n  }\n}\n",
            "a::tests::tNAME",
        ),
        ("a.js", "describe('cart', () => {\n  it('adds NAME', () => WHAT(1));\n});\n", "a.js::cart adds NAME"),
        ("a.js", "test(`adds NAME`, () => {\n  expect(WHAT(1)).toBe(2);\n});\n", "a.js > adds NAME"),
        ("ATest.java", "class ATest {\n  @Test void tNAME()\n  {\n    WHAT(1);\n  }\n}\n", "com.ATest::tNAME(int)[1]"),
        ("a.cc", "TEST(Cart, NAME) {\n  EXPECT_EQ(WHAT(1), 2);\n}\n", "Cart::NAME"),
    ],
)
def test_other_languages(path, source, test):
    def outcome(what):
        old, new = source.replace("NAME", "Old").replace("WHAT", "total"), source.replace("NAME", "New")
        ids = ([test.replace("NAME", name)] for name in ("Old", "New"))
        return vanished({path: old}, {path: new.replace("WHAT", what)}, *ids)

    assert (outcome("total"), outcome("tax")) == ([], [test.replace("NAME", "Old")])


@pytest.mark.parametrize(
    ("before", "after", "is_new"), [("no\nin t.py", "no\nin u.py", False), ("no", "boom", True), (None, "no", True)]
)
def test_a_moved_test_is_excused_only_if_it_fails_as_it_did(before, after, is_new):
    def report(test, message):
        failures = [Failure(id=test, message=message)] if message else []
        return Report(kind="junit", passed=[] if message else [test], failures=failures)

    diff = diff_of({"t.py": TOTAL}, {"t.py": None, "u.py": TOTAL})
    comparison = compare(report("t.py::test_total", before), report("u.py::test_total", after), diff)
    assert (bool(comparison.new), comparison.vanished, comparison.fixed) == (is_new, [], [])


def test_a_test_may_change_its_style():
    files = {"t.py": "class TestA(TestCase):\n    def test_total(self):\n        self.assertEqual(shop.total(), 3)\n"}

    assert vanished(files, {"t.py": TOTAL}, ["t.py::TestA::test_total"], ["t.py::test_total"]) == []


def test_a_test_follows_a_function_whose_old_name_stays_as_an_alias():
    shop = SHOP.replace("total", "amount") + "def total():\n    return amount()\n"
    changes = {"shop.py": shop, "t.py": TOTAL.replace("total", "amount")}

    assert vanished({"shop.py": SHOP, "t.py": TOTAL}, changes, ["t.py::test_total"], ["t.py::test_amount"]) == []


def test_a_title_with_placeholders_can_be_reworded():
    source = "test.each([1, 2])('tax of %i', (n) => {\n  expect(tax(n)).toBe(n);\n});\n"
    before, after = ([f"a.js::{title} {n}" for n in (1, 2)] for title in ("tax of", "VAT on"))

    assert vanished({"a.js": source}, {"a.js": source.replace("tax of", "VAT on")}, before, after) == []


def test_every_test_follows_the_renaming_of_its_module():
    files, before = {"go.mod": "module example.com/shop\n"}, ["example.com/shop::TestA"]
    changes = {"go.mod": "module example.com/shop/v2\n"}

    assert vanished(files, changes, before, ["example.com/shop/v2::TestA"]) == []
    assert vanished(files, changes, before, ["example.com/other::TestA"]) == before


@pytest.mark.parametrize(
    ("changes", "case", "is_gone"),
    [
        ({"test_a.py": "CASES = [(7, 7)]"}, "7-7", True),
        ({"test_a.py": "CASES = [(15, 31)]"}, "15-31", False),
        ({"test_a.py": "CASES = [param(15, 30, id='usual')]"}, "usual", False),
        ({"test_a.py": "CASES = [(7, 7)]", "shop.py": "SIZES = 7, 7"}, "7-7", False),
    ],
    ids=["swapped", "edited", "named", "follows the code"],
)
def test_a_case_cannot_be_traded_for_another(changes, case, is_gone):
    files = {"test_a.py": "CASES = [(15, 30)]", "shop.py": "SIZES = 15, 30"}

    assert bool(vanished(files, changes, ["test_a.py::t[15-30]"], [f"test_a.py::t[{case}]"])) == is_gone
