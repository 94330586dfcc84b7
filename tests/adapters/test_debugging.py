"""The tools that let a model find out what is wrong, as a model sees them."""

import pytest

from patchkiln import BadRequest
from patchkiln.adapters.selecting import select
from tests.scripted_vendors import EDITOR, message
from tests.shops import Shop
from tests.support import commit_files

ROOT = "/home/dev/shop"
POLICY = """\
[checks.lint]
run = "python3 -B lint.py"
[checks.tests]
run = "python3 -B -m unittest"
"""
FILES = {
    "patchkiln.toml": POLICY,
    "lint.py": "import sys\nassert not sys.argv[1:]\n",
    "test_loud.py": (
        "import unittest\n\n\nclass Loud(unittest.TestCase):\n    def test_loud(self):\n"
        "        for number in range(500):\n            print('row', number, flush=True)\n"
        "        self.fail('too loud')\n"
    ),
    "src/long.txt": "".join(f"line {number}\n" for number in range(1, 1001)),
    "src/web/a.ts": "",
    "latin.txt": b"se\xf1or\n",
}


@pytest.fixture
def draft(kiln, shop):
    commit_files(shop.path, FILES)
    return kiln.draft(shop.name, root=ROOT)


def ask(draft, name, ok=True, **given):
    (result,) = draft.handle(message((name, given)))
    assert result["is_error"] != ok, result["content"]
    return result["content"]


def test_read_gives_numbered_windows_and_hides_no_byte(draft):
    window = ask(draft, "read", path=f"{ROOT}/src/long.txt").splitlines()
    assert (window[0], window[-1]) == ("1\tline 1", "[lines 1 to 300 of 1000; the next part starts at 301]")
    end = ask(draft, EDITOR, command="view", path="src/long.txt", view_range=[1000, -1])
    assert end == "1000\tline 1000\n[lines 1000 to 1000 of 1000]\n"
    assert ask(draft, EDITOR, command="view", path=f"{ROOT}/src") == "src/long.txt\nsrc/web/\n"
    assert ask(draft, "read", path="src/web/a.ts") == "[src/web/a.ts is empty]\n"
    assert ask(draft, "read", path="latin.txt").startswith("1\tse\\xf1or\n[The file is not UTF-8.")
    with pytest.raises(BadRequest, match="not UTF-8"):
        draft.read("latin.txt")


def test_grep_and_ls(draft):
    around = ask(draft, "grep", pattern=r"^line \d(?=00$)(?<=5)", paths=[f"{ROOT}/src"], context=1)
    assert around == "src/long.txt-499-line 499\nsrc/long.txt:500:line 500\nsrc/long.txt-501-line 501\n"
    assert ask(draft, "grep", pattern="fib", paths=["*.py"], files_only=True) == "maths.py\nreport.py\n"
    assert ask(draft, "grep", pattern="^line 1000", paths=[ROOT]) == "src/long.txt:1000:line 1000\n"
    assert ask(draft, "ls", glob="*.{ts,toml}") == "patchkiln.toml\nsrc/web/a.ts\n"
    assert ask(draft, "ls", path="src", glob="web/*") == "src/web/a.ts\n"


def test_a_search_misses_nothing_that_its_glob_or_pattern_means(kiln, shop):
    pages = ["app/[id]/page.tsx", "app/i/page.tsx", "app/top.tsx", "top.js"]
    commit_files(shop.path, dict.fromkeys(pages, "hello\n") | {"crlf.txt": b"hello there\r\n"})
    draft = kiln.draft(shop.name, root=ROOT)
    for glob, found in {
        "*.{tsx,js}": pages,
        "**/*.js": pages[3:],
        f"{ROOT}/app/**/*.tsx": pages[:3],
        "./app/[id]/*.tsx": pages[:1],
        "app/[id]/page.tsx": pages[:1],
        "app/[a-z]/page.tsx": pages[1:2],
    }.items():
        assert draft.grep("hello", glob, files_only=True).split() == found, glob
        assert draft.ls(glob=glob).split() == found, glob
    assert draft.grep("there$", files_only=True) == "crlf.txt\n"
    assert draft.grep("there$", fixed=True) == ""


def test_a_path_that_does_not_exist_is_an_error(draft):
    assert "Did you mean `src`?" in ask(draft, "grep", False, pattern="x", paths=["scr/*.txt"])
    assert "Did you mean `src`?" in ask(draft, "grep", False, pattern="x", paths=["/work/src/*.txt"])
    assert "Did you mean `src`?" in ask(draft, "grep", False, pattern="x", paths=["scr"])
    assert "no file or folder" in ask(draft, "diff", False, paths=["nothing"])
    assert "Did you mean `src/web`?" in ask(draft, "ls", False, path="/work/src/web")
    assert "Did you mean `.`?" in ask(draft, EDITOR, False, command="view", path="/repo")
    assert "read_dependency" in ask(draft, "read", False, path="/kiln/env/lib/python3/site-packages/six.py")


@pytest.mark.extended
def test_one_test_is_run_and_its_output_is_paged_and_searched(kiln, draft):
    (declared,) = (tool for tool in draft.tools_for("anthropic") if tool["name"] == "check")
    assert declared["description"].endswith("- lint: python3 -B lint.py\n- tests: python3 -B -m unittest")
    assert "Run check first" in ask(draft, "log", False)
    assert "Passed: tests" in ask(draft, "check", test="test_tenth")
    assert "The log tool" in ask(draft, "check", False)

    resumed = kiln.resume_draft(draft.id)
    end = ask(resumed, "log")
    assert end.startswith("[tests: failed; there is also output from lint (passed)]") and "Traceback" in end
    assert "row 0\n" not in end and "\n1\trow 0\n2\trow 1\n[lines 1 to 2 of " in ask(resumed, "log", start=1, end=2)
    assert ask(resumed, "log", search="ROW 250").splitlines()[1:] == [f"{n + 1}\trow {n}" for n in range(247, 254)]
    assert "only from lint, tests" in ask(resumed, "log", False, check="types")


@pytest.mark.extended
def test_a_test_may_be_named_by_a_path_below_the_root(kiln, shop):
    commit_files(shop.path, FILES | {"patchkiln.toml": '[checks.tests]\nrun = "python3 -B -m pytest"\n'})
    assert "Passed: tests" in ask(kiln.draft(shop.name, root=ROOT), "check", test=f"{ROOT}/test_report.py")


@pytest.mark.extended
def test_dependencies_are_read_where_no_command_may_run(kiln, worker):
    shop = Shop("shop", worker.config.parent / "shop.git")
    install = "mkdir -p node_modules/left && printf 'one\\\\ntwo\\\\n' > node_modules/left/index.js"
    commit_files(shop.path, {"patchkiln.toml": f'prepare = ["{install}"]\nbuild = ["false"]\n{POLICY}'})
    draft = kiln.draft("shop")
    draft.offer_exec()
    assert "exec" not in [tool.get("name") for tool in draft.tools]

    assert "/kiln/repo/node_modules/\nleft/" in ask(draft, "read_dependency")
    assert ask(draft, "read_dependency", path="left/index.js", start=2) == "2\ttwo\n[lines 2 to 2 of 2]\n"
    assert ask(draft, "read_dependency", path="left", pattern="^o") == "/kiln/repo/node_modules/left/index.js:1:one\n"
    assert ask(draft, "read_dependency", path="left", pattern="'$(echo one)'") == "[no matches]"
    assert "installed at $(echo left)." in ask(draft, "read_dependency", False, path="$(echo left)")
    assert "not a dependency" in ask(draft, "read_dependency", False, path="../../tmp")


@pytest.mark.parametrize(
    ("command", "test", "args"),
    [
        ("python -m pytest -q tests", "test_a", ["-k", "test_a", "--continue-on-collection-errors"]),
        ("pytest", "t/test_x.py::C::test_a[1 2]", ["t/test_x.py::C::test_a[1 2]", "-k", "test_x.py and C and test_a"]),
        ("python manage.py test", "t/test_x.py::C::test_a", ["-k", "test_x.C.test_a"]),
        ("gotestsum --junitfile $R -- ./...", "shop/cart::TestSum", ["-run", "^TestSum$"]),
        ("true && cargo nextest run", "shop::tests::sums", ["sums"]),
        ("npm test -- --reporters=jest-junit", "adds (1)", ["-t", r"adds \(1\)"]),
    ],
)
def test_each_runner_is_told_in_its_own_way(command, test, args):
    assert select(test, {"lint": "ruff check .", "tests": command}) == (["tests"], args)


def test_a_test_with_no_one_runner_is_refused():
    with pytest.raises(BadRequest, match="give `args`"):
        select("a", {"tests": "pytest && make docs"})
    with pytest.raises(BadRequest, match="unit, web"):
        select("a", {"unit": "pytest", "web": "npx jest"})
