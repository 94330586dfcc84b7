import unittest
from collections import Counter

import pytest

tries = Counter()


@pytest.fixture
def messy():
    yield
    raise OSError("left open")


@pytest.fixture
def messy_once():
    yield
    tries["teardown"] += 1
    assert tries["teardown"] > 1


def test_passes():
    assert len("a") == 1


@pytest.mark.skip
def test_skipped():
    assert len("a") == 2


@pytest.mark.xfail
def test_known():
    assert len("a") == 2


@pytest.mark.xfail(run=False)
def test_known_and_not_run():
    assert len("a") == 2


@pytest.mark.flaky(reruns=2)
def test_flaky():
    tries["flaky"] += 1
    assert tries["flaky"] == 3


@pytest.mark.flaky(reruns=2)
def test_flaky_teardown(messy_once):
    assert len("a") == 1


@pytest.mark.flaky(reruns=2)
def test_hopeless():
    assert len("a") == 2


@pytest.mark.flaky(reruns=2)
def test_flaky_subtest(subtests):
    tries["subtest"] += 1
    with subtests.test(rate=1):
        assert tries["subtest"] == 2


def test_fails_twice(messy):
    assert len("a") == 2


def test_teardown(messy):
    assert len("a") == 1


def test_rates(subtests):
    for rate in range(4):
        with subtests.test("odd - even", rate=rate):
            assert rate % 2 == 0


def test_one_rate_and_more(subtests):
    with subtests.test(rate=1):
        assert len("a") == 2
    assert len("a") == 3


def test_unlabelled(subtests):
    for rate in range(2):
        with subtests.test():
            assert rate == 2


class TestTax(unittest.TestCase):
    def test_one(self):
        for rate in range(3):
            with self.subTest(rate=rate):
                self.assertNotEqual(rate, 1)

    def test_some_skipped(self):
        for rate in range(2):
            with self.subTest(rate=rate):
                if rate:
                    self.skipTest("later")
                self.assertEqual(rate, 0)

    @unittest.expectedFailure
    def test_known(self):
        self.assertEqual(1, 2)
