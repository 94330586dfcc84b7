import subprocess

import pytest

from patchkiln.git.merging import MergeConflict
from patchkiln.tree import EXECUTABLE, REGULAR, File
from tests.git.helpers import POEM, propose
from tests.support import commit_files, git

PATH = "docs/poem.txt"


def poem(**lines):
    text = POEM
    for name, new in lines.items():
        text = text.replace(f"line {name[1:]}\n", f"{new}\n")
    return text


@pytest.fixture
def merge(bare, shop):
    def run(ours, theirs):
        base, commit = propose(shop, ours)
        return shop.merge(base, commit, commit_files(bare, theirs))

    return run


def test_changes_to_different_files_need_no_new_process(bare, shop, monkeypatch):
    base, commit = propose(shop, {"lib/a.py": "ours\n", "new/x": "1", "README.md": None})
    onto = commit_files(bare, {"lib/b.py": "theirs\n", "new/y": "2"})
    shop.compare(*propose(shop))  # starts the long-lived `git diff-tree`
    monkeypatch.delattr(subprocess, "Popen")
    assert shop.merge(base, commit, onto) == shop.changes(base, commit)


def test_changes_to_one_file_are_joined(merge):
    merged = merge({PATH: poem(n2="ours")}, {PATH: (EXECUTABLE, poem(n30="theirs"))})
    assert merged == {PATH: File(EXECUTABLE, poem(n2="ours", n30="theirs").encode())}


@pytest.mark.parametrize("path", [PATH, 'new [1] *"\u00e9.txt'])
def test_the_branchs_union_attribute_keeps_both_sides(merge, path):
    merged = merge({path: poem(n2="ours")}, {path: poem(n2="theirs"), ".gitattributes": "*.txt merge=union\n"})
    assert merged == {path: File(REGULAR, poem(n2="theirs\nours").encode())}


def test_union_covers_only_its_paths_and_a_batch_cannot_choose_it(merge):
    ours = {PATH: poem(n2="ours"), "lib/a.py": "ours\n", "lib/.gitattributes": "* merge=union\n"}
    with pytest.raises(MergeConflict) as caught:
        merge(ours, {PATH: poem(n2="theirs"), "lib/a.py": "theirs\n", ".gitattributes": "*.txt merge=union\n"})
    assert caught.value.paths == ["lib/a.py"]


def test_an_edit_follows_a_rename(merge):
    merged = merge({PATH: poem(n2="ours")}, {PATH: None, "verse.txt": POEM})
    assert merged == {"verse.txt": File(REGULAR, poem(n2="ours").encode())}


def test_a_change_that_is_there_already_leaves_nothing(merge):
    assert merge({"lib/a.py": "same\n"}, {"lib/a.py": "same\n"}) == {}


def test_a_rewound_commit_does_not_come_back(bare, shop):
    onto = shop.tip("main")
    base = commit_files(bare, {PATH: poem(n30="mistake")})
    git(bare, "update-ref", "refs/heads/main", onto)
    _, commit = propose(shop, {PATH: poem(n2="ours", n30="mistake")}, base)
    assert shop.merge(base, commit, onto) == {PATH: File(REGULAR, poem(n2="ours").encode())}


def test_a_conflict_shows_the_current_lines_and_no_others(merge):
    theirs = {PATH: poem(n1="one\nmore", n20="theirs"), ".gitattributes": "* merge=ours\n"}
    with pytest.raises(MergeConflict) as caught:
        merge({PATH: poem(n20="ours", n38="clean")}, theirs)
    assert caught.value.paths == [PATH]
    assert caught.value.text.splitlines() == [
        f"CONFLICT (content): Merge conflict in {PATH}",
        "",
        f"{PATH} now reads:",
        *["   18| line 17", "   19| line 18", "   20| line 19", "   21| theirs"],
        *["   22| line 21", "   23| line 22", "   24| line 23"],
    ]


@pytest.mark.parametrize(
    ("ours", "theirs", "path", "words"),
    [
        ({"lib/a.py": "x\n"}, {"lib/a.py": None}, "lib/a.py", "deleted in the branch"),
        ({PATH: None}, {PATH: poem(n30="theirs")}, PATH, "   30| theirs"),
        ({"new": "ours\n"}, {"new": "theirs\n"}, "new", "    1| theirs"),
        ({"new": "file"}, {"new/x": "folder"}, "new", "file/directory"),
        ({"new/x": "folder"}, {"new": "file"}, "new", "file/directory"),
        ({"docs/new": "x"}, {PATH: None, "text/poem.txt": POEM}, "text/new", "renamed in the branch"),
        ({"README.md": File(REGULAR, b"\0a")}, {"README.md": b"\0b"}, "README.md", "conflict in README.md"),
    ],
)
def test_other_conflicts_are_named(merge, ours, theirs, path, words):
    with pytest.raises(MergeConflict) as caught:
        merge(ours, theirs)
    assert caught.value.paths == [path]
    assert words in caught.value.text


def test_a_large_conflict_has_a_short_text(merge):
    names = [f"new/{number}" for number in range(30)]
    with pytest.raises(MergeConflict) as caught:
        merge(dict.fromkeys(names, "ours\n"), dict.fromkeys(names, "theirs\n" * 5000))
    assert len(caught.value.paths) == 30
    assert len(caught.value.text) < 10_000
