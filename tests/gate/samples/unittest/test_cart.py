import unittest


class Cart(unittest.TestCase):
    def test_passes(self):
        """A docstring."""
        self.assertEqual(1, 1)

    @unittest.skip("later")
    def test_skipped(self):
        self.assertEqual(1, 2)

    @unittest.expectedFailure
    def test_known(self):
        self.assertEqual(1, 2)

    @unittest.expectedFailure
    def test_unexpected_success(self):
        self.assertEqual(1, 1)

    def test_rates(self):
        for rate in range(4):
            with self.subTest("tax", rate=rate / 2):
                self.assertEqual(rate % 2, 0)

    def test_some_skipped(self):
        for rate in range(2):
            with self.subTest(rate=rate):
                if rate:
                    self.skipTest("later")
                self.assertEqual(rate, 0)


class Messy(unittest.TestCase):
    def tearDown(self):
        raise OSError("left open")

    def test_fails_twice(self):
        self.assertEqual(1, 2)


class Stock(unittest.TestCase):
    @classmethod
    def tearDownClass(cls):
        raise OSError("left open")

    def test_count(self):
        self.assertEqual(1, 1)
