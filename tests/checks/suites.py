"""A small project with a pytest suite that is long enough to get a scout."""

import threading

PYTEST = "python -m pytest -q --junitxml=$PATCHKILN_REPORT"
TESTS = {"tests": {"run": PYTEST, "report": "junit"}}
SHOP = """\
STATE = {}


def tax(price):
    return price // 5


def discount(price):
    return price // 10


def log_in():
    STATE["user"] = "ada"


def user():
    return STATE["user"]
"""
FILES = {
    "shop.py": SHOP,
    "pytest.ini": "[pytest]\nfilterwarnings = error\n",  # so the plugin must cause no warning
    # A batch that adds the file `hang` can be answered only if the check is stopped.
    "tests/test_a_slow.py": """\
import os, time
import shop

def test_slow():
    shop.log_in()
    time.sleep(600 if os.path.exists("hang") else 0.6)
""",
    "tests/test_prices.py": """\
import pytest
import shop

@pytest.mark.parametrize("price", [10, 20])
def test_tax(price):
    print("price is", price)
    assert shop.tax(price) == price / 5

def test_discount():
    assert shop.discount(100) == 10
""",
    "tests/test_users.py": """\
import shop

def test_user():
    assert shop.user() == "ada"
""",
}
EVERY_TEST = {
    "tests/test_a_slow.py::test_slow",
    "tests/test_prices.py::test_tax[10]",
    "tests/test_prices.py::test_tax[20]",
    "tests/test_prices.py::test_discount",
    "tests/test_users.py::test_user",
}


def shop(old, new):
    assert old in SHOP
    return {"shop.py": SHOP.replace(old, new)}


def failed(verdict, name="tests"):
    return {failure.id for check in verdict.checks if check.name == name for failure in check.failures}


def holding_the_check(project, until_closed):
    """An `emit` that keeps the check's own output unread until so many other sandboxes have been closed."""
    closed, real_open = threading.Semaphore(0), project.backend.open

    def noting_open(spec):
        sandbox = real_open(spec)
        close = sandbox.close
        sandbox.close = lambda: (close(), closed.release())
        return sandbox

    project.backend.open = noting_open
    waits = [until_closed]

    def emit(event):
        project.events.append(event)
        if event.type == "log":
            for _ in range(waits.pop() if waits else 0):
                assert closed.acquire(timeout=120)

    return emit
