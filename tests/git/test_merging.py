import os
import random
import subprocess
from collections import Counter

import pytest

from patchkiln.git.merging import MergeConflict
from patchkiln.tree import EXECUTABLE, LINK, REGULAR, SUBMODULE, File
from tests.git.helpers import POEM, candidate, propose
from tests.support import GIT_ENV, commit_files, git, make_repo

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
    ("ours", "theirs", "paths", "words"),
    [
        ({"lib/a.py": "x\n"}, {"lib/a.py": None}, "lib/a.py", "deleted in the branch"),
        ({PATH: None}, {PATH: poem(n30="theirs")}, PATH, "   30| theirs"),
        ({"new": "ours\n"}, {"new": "theirs\n"}, "new", "    1| theirs"),
        ({"new": "file"}, {"new/x": "folder"}, "new new/x", "file/directory"),
        ({"new/x": "folder"}, {"new": "file"}, "new new/x", "file/directory"),
        ({"docs/new": "x"}, {PATH: None, "text/poem.txt": POEM}, "docs/new", "the branch: docs is now text"),
        ({PATH: None, "text/poem.txt": POEM}, {"docs/a/new": "x"}, "docs/a/new", "the batch: docs is now text"),
        ({PATH: None, "ours": POEM}, {PATH: None, "theirs": POEM}, f"{PATH} ours", "to theirs in the branch"),
        ({PATH: None}, {PATH: None, "verse": POEM}, PATH, "deleted in the batch and renamed to verse"),
        ({PATH: poem(n2="ours")}, {PATH: None, "verse": poem(n2="x")}, PATH, "verse now reads:\n    1| line 1"),
        ({PATH: None, "verse": POEM}, {PATH: poem(n2="x"), "verse": "other\n"}, f"{PATH} verse", "    1| other"),
        ({"lib/a.py": File(LINK, b"b.py")}, {"lib/a.py": "a = 3\n"}, "lib/a.py", "    1| a = 3"),
        ({"lib/a.py": File(SUBMODULE, b"1" * 40)}, {"lib/a.py": (LINK, "b.py")}, "lib/a.py", "conflict in lib/a.py"),
        ({"README.md": File(REGULAR, b"\0a")}, {"README.md": b"\0b"}, "README.md", "conflict in README.md"),
    ],
)
def test_other_conflicts_are_named(merge, ours, theirs, paths, words):
    with pytest.raises(MergeConflict) as caught:
        merge(ours, theirs)
    assert caught.value.paths == paths.split()
    assert words in caught.value.text


def test_a_large_conflict_has_a_short_text(merge):
    names = [f"new/{number}" for number in range(30)]
    with pytest.raises(MergeConflict) as caught:
        merge(dict.fromkeys(names, "ours\n"), dict.fromkeys(names, "theirs\n" * 5000))
    assert len(caught.value.paths) == 30
    assert len(caught.value.text) < 10_000


def random_change(files, chance):
    """Edits, renames, removals and changes of mode, among so few paths that two changes often meet."""
    files = dict(files)
    for _ in range(chance.randint(1, 3)):
        path, other = chance.choice(sorted(files)), chance.choice(["new", "a/new", "b/new", "c/one", "top/x", "b"])
        mode, text = files[path]
        kind = chance.choice(["edit"] * 4 + ["rename", "rename", "remove", "mode", "link", "add", "folder"])
        if kind == "edit":
            lines = text.splitlines(keepends=True)
            lines[chance.randrange(len(lines))] = f"edit {chance.randrange(3)}\n"
            files[path] = mode, "".join(lines)
        elif kind in ("mode", "link"):
            files[path] = (EXECUTABLE, text) if kind == "mode" else (LINK, "elsewhere")
        elif kind == "folder":
            files = {f"moved/{name[2:]}" if name.startswith("a/") else name: file for name, file in files.items()}
        else:
            if kind != "add":
                del files[path]
            if kind != "remove":
                files = {name: file for name, file in files.items() if name.split("/")[0] != other}
                files.pop(other.partition("/")[0], None)
                files[other] = (REGULAR, f"added {chance.randrange(2)}\n") if kind == "add" else (mode, text)
    return files


@pytest.mark.parametrize("rounds", [40, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.extended
def test_random_changes_merge_as_git_merges_them(tmp_path, open_repository, rounds):
    names = ["a/one", "a/two", "b/three", "top"]
    files = {name: (REGULAR, POEM.replace("line", name * 3)) for name in names}
    clone = make_repo(tmp_path / "clone", files, bare=False)
    repository, base, outcomes = open_repository(clone), git(clone, "rev-parse", "main"), Counter()
    for seed in range(rounds):
        chance, commits = random.Random(seed), []
        for side in ("ours", "theirs"):
            git(clone, "branch", "--force", side, base)
            changed = random_change(files, chance)
            commits.append(commit_files(clone, dict.fromkeys(files.keys() - changed.keys()) | changed, side, side))
        ours, theirs = commits
        git(clone, "checkout", "--quiet", "--force", "--detach", theirs)
        done = subprocess.run(["git", "merge", ours], cwd=clone, env=os.environ | GIT_ENV, capture_output=True)
        expected = None if done.returncode else git(clone, "rev-parse", "HEAD^{tree}")
        try:
            merged = repository.tree_id(repository.write(candidate(theirs, repository.merge(base, ours, theirs))))
        except MergeConflict:
            merged = None
        assert merged in (expected, None), f"seed {seed}: {done.stdout.decode()}"
        outcomes["merged" if merged else "conflict" if done.returncode else "only git merged"] += 1
    # When two files are renamed to one path and a link takes the place of one, git may drop a file without a word.
    assert outcomes["only git merged"] <= rounds // 200
    assert min(outcomes["merged"], outcomes["conflict"]) > rounds // 5
