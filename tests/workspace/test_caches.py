"""What the checks cache on a landed commit serves later jobs, and never changes what they find."""

import time
from unittest.mock import Mock

import pytest

from patchkiln.tree import LINK, File
from patchkiln.workspace import layers, renewal
from tests.checked_projects import Project

SHOP = {
    "pyproject.toml": '[tool.ruff.lint]\nselect = ["F", "INP"]\n[tool.pytest.ini_options]\npythonpath = ["."]\n',
    "shop/__init__.py": "",
    "shop/price.py": "PRICE = 111\n",
    "tests/__init__.py": "",
    "tests/test_price.py": "from shop.price import PRICE\n\ndef test_price():\n    assert PRICE == 111\n",
    "tests/test_warns.py": "def test_warns():\n    same = 1 is 1\n    assert same\n",
    "tests/test_litter.py": "open('collected', 'w')\n\ndef test_litter():\n    open('ran', 'w')\n",
    "Makefile": "test:\n\tpython -m pytest -q\n",
}
CHECKS = {
    "look": {
        "run": "ls -A . tests/__pycache__; ls $RUFF_CACHE_DIR; git status --porcelain; ! grep -rl 'PRICE == 11[1]' ."
    },
    "lint": {"run": "ruff check --output-format concise --ignore F632"},
    "tests": {"run": "make test"},
}


@pytest.fixture(scope="module")
def shop(tmp_path_factory, backend):
    if backend.name != "docker":
        pytest.skip("needs the tools of the Python image")
    made = Project(tmp_path_factory.mktemp("shop"), backend, SHOP, background=True, warm=None, checks=CHECKS)
    made.run({"notes": ""}, only=["lint"])
    made.settle()
    yield made
    made.close()


def log(shop, batch, check):
    return next(one.log for one in shop.run(batch, only=[check]).checks if one.name == check)


def edited(path, old, new):
    return {path: SHOP[path].replace(old, new)}


@pytest.mark.extended
def test_only_caches_are_kept_and_none_of_a_module_that_warns(shop):
    names = log(shop, edited("shop/price.py", "111", "112"), "look").split()

    assert [name for name in names if name.startswith("test_price.") and "-pytest-" in name]
    assert not [name for name in names if name.startswith("test_warns.")]
    assert {"collected", "ran", ".pytest_cache", ".ruff_cache", "??"}.isdisjoint(names)
    assert "SyntaxWarning" in log(shop, {"notes": ""}, "tests")


@pytest.mark.parametrize("path", ["shop/price.py", "tests/test_price.py"])
def test_pytest_sees_a_same_size_edit(shop, path):
    assert "1 failed, 2 passed" in log(shop, edited(path, "111", "112"), "tests")


def test_the_old_text_of_an_edited_test_is_nowhere_in_the_copy(shop):
    assert shop.run(edited("tests/test_price.py", "111", "112"), only=["look"]).passed


def test_ruff_sees_a_same_size_edit_and_that_a_neighbour_has_gone(shop):
    assert "F821" in log(shop, edited("shop/price.py", "111", "abc"), "lint")
    assert "shop/price.py:1:1: INP001" in log(shop, {"shop/__init__.py": None}, "lint")


def test_a_change_to_the_settings_does_without_the_caches(shop):
    hook = "def pytest_assertion_pass(orig):\n    raise ValueError(orig)\n"
    batch = {"pyproject.toml": SHOP["pyproject.toml"] + "enable_assertion_pass_hook = true\n", "conftest.py": hook}

    assert "ValueError: PRICE == 111" in log(shop, batch, "tests")


def test_a_link_that_leads_to_a_file_of_the_same_size_and_date_is_seen(project):
    files = {"good.txt": "x = 111\n", "evil.txt": "x = abc\n", "a.py": (LINK, "good.txt")}
    shop = project(files, warm=None, checks={"lint": {"run": "ruff check a.py --select F"}})

    assert shop.run({"notes": ""}).passed
    assert not shop.run({"a.py": File(LINK, b"evil.txt")}).passed


# It stands for a tool with a cache: it shows what it finds there, and then leaves its own mark.
MARKING = "cat $MYPY_CACHE_DIR/mark 2> /dev/null; mkdir -p $MYPY_CACHE_DIR; cp mark $MYPY_CACHE_DIR"


def test_the_next_job_finds_the_caches_of_what_has_landed_and_of_nothing_else(project, monkeypatch):
    # As on a fast machine, all the snapshots are built within a second, so their files' dates run ahead of the clock.
    start = time.time()
    monkeypatch.setattr(layers, "time", Mock(wraps=time, time=lambda: start + (time.time() - start) / 1000))
    shop = project({"mark": "0"}, background=True, warm=None, checks={"check": {"run": MARKING}})
    shop.run({"mark": "rejected"})
    shop.settle()
    depths = []
    for landed in range(5):
        assert shop.shows({"mark": "rejected"}, None) == str(landed)
        depths.append(len(shop.backend.opened[-1].layers))
        shop.land({"mark": str(landed + 1)})
        shop.settle()

    assert depths == [2, 3, 4, 5, 3]


@pytest.mark.extended
def test_an_idle_slot_renews_by_itself_and_another_starts_spares_for_the_result(project, monkeypatch):
    monkeypatch.setattr(renewal, "IDLE", 0)
    monkeypatch.setattr(renewal, "FRESH", -1)
    shop = project({"mark": "0"}, background=True, warm=None, checks={"check": {"run": MARKING}})
    other = shop.new_service(background=True)
    shop.run({"notes": ""})
    shop.settle()
    other.check(shop.request({"notes": ""}))
    shop.backend.started_ahead.queue.clear()
    shop.land({"mark": "1"})
    first, second = (shop.backend.started_ahead.get(timeout=120) for _ in range(2))
    other.close()
    shop.settle()

    assert shop.shows({"notes": ""}, None) == "1"
    assert first == second == shop.backend.opened[-1]


def test_checks_that_cache_nothing_are_not_run_again(project):
    shop = project(background=True, warm=None)
    shop.run({"notes": ""})
    shop.settle()
    built = len(shop.backend.built)
    shop.land({"a.txt": "landed"})
    shop.settle()

    assert len(shop.backend.built) == built


def test_without_a_worker_the_first_run_fills_the_caches_for_the_later_ones(project):
    shop = project({"mark": "0"}, warm=None, checks={"check": {"run": MARKING}})
    shop.run({"mark": "rejected"})
    built = len(shop.backend.built)
    shop.service = shop.new_service()

    assert shop.shows({"notes": ""}, None) == "0"
    assert len(shop.backend.built) == built


def test_caches_made_of_files_that_a_check_changed_are_not_kept(project):
    check = {"run": f"test -e notes || echo spoiled > mark; {MARKING}"}
    shop = project({"mark": "0"}, warm=None, checks={"check": check})

    assert shop.shows({"notes": ""}, None) == ""


@pytest.mark.extended
def test_what_a_side_branch_cached_does_not_serve_the_default_branch(project):
    shop = project({"mark": "main"}, warm=None, checks={"check": {"run": MARKING}})
    shop.land({"mark": "side"}, "side")

    assert shop.shows({"notes": ""}, None, branch="side") == "side"
    assert shop.shows({"notes": ""}, None) == "main"


@pytest.mark.docker
@pytest.mark.extended
def test_a_draft_that_changed_a_dependency_is_warm_from_its_second_check(project):
    files = {"deps": "1", "mark": "landed", "notes": ""}
    policy = {"setup_files": ["deps"], "setup": ["true"], "prepare": ["cp deps made"], "warm": None}
    shop = project(files, background=True, checks={"check": {"run": f"cat made; {MARKING}"}}, **policy)
    shop.run({"deps": "2", "mark": "unlanded"})
    shop.settle()
    shop.events.clear()

    assert shop.shows({"deps": "2", "mark": "unlanded", "notes": "more"}, None) == "2landed"
    assert "prepare" not in shop.stages()
    assert shop.backend.opened[-1] in shop.backend.started_ahead.queue


@pytest.mark.docker
@pytest.mark.extended
def test_a_file_that_a_batch_takes_out_of_the_setup_files_is_as_the_tip_has_it_for_other_batches(project):
    files = {"main.txt": "-r more.txt\n", "more.txt": "landed"}
    shop = project(files, setup_files=["main.txt"], setup=["true"], prepare=["cp more.txt made"])

    assert shop.shows({"main.txt": "", "more.txt": "unlanded"}, "cat made") == "unlanded"
    shop.events.clear()
    assert shop.shows({"main.txt": ""}, "cat made") == "landed"
    assert "prepare" not in shop.stages()


@pytest.mark.parametrize(("tool", "first_run"), [("go", "warm"), ("make", "cold")])
def test_a_worker_fills_a_compilers_cache_before_the_parents_first_run(project, tool, first_run):
    entry = f"$PATCHKILN_ENV/cache/ab/{'ab' * 32}-a"  # as in GOCACHE
    check = f": {tool}; test -e {entry} && echo warm || echo cold; install -D /dev/null {entry}"
    made = project(background=True, warm=None, checks={"check": {"run": check}})
    request = made.request({})

    assert made.decide(request.of_parent()).checks[0].log == f"{first_run}\n"
