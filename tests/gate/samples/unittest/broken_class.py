import unittest


class Stock(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        raise OSError("no database")

    def test_count(self):
        self.assertEqual(1, 1)
