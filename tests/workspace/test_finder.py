from unittest import mock

from patchkiln.workspace.finder import Finder


def test_the_tree_is_listed_once_whatever_moves_or_restarts(project):
    shop = project({"deps.txt": "", "a/deps.txt": "", "b.txt": ""})
    finder = Finder(shop.data_dir)
    assert finder.matching(shop.request({"b.txt": "b"}), ["deps.txt"]) == ["a/deps.txt", "deps.txt"]

    shop.land({"a/deps.txt": None, "c/deps.txt": ""})
    batch, plain = shop.request({"d/deps.txt": "", "deps.txt": None}), shop.request({"b.txt": "c"})
    with mock.patch.object(shop.repository, "git", side_effect=AssertionError):
        for asked in (finder, Finder(shop.data_dir)):
            assert asked.matching(batch, ["deps.txt"]) == ["c/deps.txt", "d/deps.txt"]
            assert asked.matching(plain, ["deps.txt"]) == ["c/deps.txt", "deps.txt"]


def test_files_are_found_by_their_text(project):
    shop = project({"a": "a needle", "b": "hay", "c": "needles"})

    assert Finder(shop.data_dir).holding(shop.request({"a": "hay", "b": "needle"}), "needle") == ["b", "c"]
