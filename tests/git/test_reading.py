import os
import subprocess

import pytest

from patchkiln.errors import BadRequest
from patchkiln.git.transport import Source
from patchkiln.results import DiffStat
from patchkiln.tree import FOLDER, LINK, REGULAR, File, is_branch_name
from tests.git.helpers import FILES, POEM, propose, script
from tests.support import commit_files, git, make_repo


def test_a_tree_gives_entries_files_and_listings(bare, shop):
    odd = os.fsdecode(b"caf\xe9 x.txt")
    tree = shop.tree(commit_files(bare, {odd: "odd", "lib.py": "", "link": (LINK, "lib")}))
    assert tree.read("lib/a.py") == b"a = 1\n"
    assert tree.read(odd) == b"odd"
    assert tree.entry("lib") == (FOLDER, git(bare, "rev-parse", "main:lib"))
    assert set(tree.list("")) == {"README.md", odd, "docs", "lib", "lib.py", "link"}
    assert tree.entry("link/a.py") is tree.entry("lib/a.py/x") is tree.entry("x.txt") is tree.entry("lib/") is None
    assert tree.list("README.md") == tree.list("nowhere") == {}


def test_a_tip_is_live_and_exact(bare, shop):
    first = shop.tip("main")
    git(bare, "tag", "refs/heads/tagged", first)
    git(bare, "pack-refs", "--all")
    assert shop.tip("main") == first
    second = commit_files(bare, {"new": "1"})
    assert shop.tip("main") == second
    git(bare, "pack-refs", "--all")
    assert shop.tip("main") == second
    for name in ("tagged", f"fix-g{first[:7]}", "main~1", "../../HEAD", "main/x", "ain", "", "x" * 300):
        assert shop.tip(name) is None


@pytest.mark.parametrize(
    "name",
    ["a/b", "é", "@", "a.lock", "a.lock/b", ".a", "a/.b", "a..b", "a.", "a/", "/a", "a//b", "a b", "a@{b", "a\n"],
)
def test_branch_names_are_those_that_git_takes(name):
    assert is_branch_name(name) == (subprocess.run(["git", "check-ref-format", f"refs/heads/{name}"]).returncode == 0)


def test_revisions_resolve_and_are_never_options(bare, shop, tmp_path):
    first = shop.tip("main")
    git(bare, "tag", "-a", "-m", "One", "v1")
    second = commit_files(bare, {"new": "1"})
    tag = git(bare, "rev-parse", "v1")
    assert shop.tags() == {"v1": tag}
    assert [shop.resolve(name) for name in ("main", "HEAD", second)] == [second] * 3
    assert [shop.resolve(name) for name in ("main~1", "v1", first[:8], tag)] == [first] * 4
    for bad in ("nope", "--all", f"--output={tmp_path}/x", "^main", "main~1..main", "main:lib", "a\0", "0" * 40, ""):
        assert shop.resolve(bad) is None


def test_the_default_branch_follows_head_and_survives_a_stray_one(bare, shop, tmp_path, open_repository):
    git(bare, "branch", "trunk", "main")
    git(bare, "symbolic-ref", "HEAD", "refs/heads/trunk")
    assert shop.default_branch() == "trunk"
    git(bare, "symbolic-ref", "HEAD", "refs/heads/unborn")
    assert shop.default_branch() == "main"
    git(bare, "branch", "-D", "main")
    assert shop.default_branch() == "trunk"

    work = make_repo(tmp_path / "work", FILES, bare=False)
    git(work, "checkout", "-q", "--detach")
    git(work, "commit", "-q", "--allow-empty", "-m", "Detached")
    by_hand = open_repository(work, owns_work_tree=True)
    assert by_hand.tip(by_hand.default_branch()) == git(work, "rev-parse", "HEAD")
    assert open_repository(work).default_branch() == "main"


def test_what_is_not_a_repository_is_refused(tmp_path, open_repository):
    work = make_repo(tmp_path / "work", FILES, bare=False)
    for path in (tmp_path / "missing", tmp_path, work / "lib", work / "README.md"):
        with pytest.raises(BadRequest, match="not the top of a git repository"):
            open_repository(path)
    git(tmp_path, "init", "-q", "empty")
    with pytest.raises(BadRequest, match="no commits"):
        open_repository(tmp_path / "empty")
    assert open_repository(Source(work.as_uri())).tip("main") == git(work, "rev-parse", "main")


def test_ancestry_and_publication(bare, shop):
    first = shop.tip("main")
    git(bare, "branch", "side")
    side = commit_files(bare, {"side": "1"}, branch="side")
    chain = [first]
    for number in range(60):  # past the short walk
        chain.append(propose(shop, {"n": str(number)}, chain[-1])[1])
    assert shop.is_ancestor(first, chain[-1])
    assert shop.is_ancestor(chain[-3], chain[-1])
    assert not shop.is_ancestor(chain[-1], first)
    assert not shop.is_ancestor(side, chain[-1])
    assert not shop.is_ancestor("1" * 40, first)
    assert (shop.parent(chain[1]), shop.parent(first)) == (first, None)

    assert [shop.is_published(commit) for commit in (first, side, chain[1], "1" * 40)] == [True, True, False, False]
    git(bare, "branch", "-D", "side")
    assert shop.has(side)
    assert not shop.is_published(side)


def test_the_users_settings_do_not_change_what_is_read(bare, tmp_path, open_repository, monkeypatch):
    first = git(bare, "rev-parse", "main")
    second = commit_files(bare, {"lib/a.py": "a = 9\n", ".gitattributes": "* -diff merge=ours\n"})
    git(bare, "replace", second, first)
    trap = script(tmp_path / "trap", f"touch {tmp_path}/sprung")
    git(bare, "config", "diff.external", str(trap))
    (tmp_path / ".gitconfig").write_text("[color]\nui = always\n[grep]\ncolumn = true\n")
    for name, value in {"HOME": tmp_path, "GIT_EXTERNAL_DIFF": trap, "GIT_OBJECT_DIRECTORY": tmp_path}.items():
        monkeypatch.setenv(name, str(value))

    shop = open_repository(bare)
    assert shop.tree(second).read("lib/a.py") == b"a = 9\n"
    assert "-a = 1\n+a = 9\n" in shop.diff(first, second, limit=1000)
    assert shop.diffstat(first, second) == DiffStat(files=2, insertions=2, deletions=1)
    assert shop.grep(second, "a = ", limit=100) == "lib/a.py:1:a = 9\n"
    assert not (tmp_path / "sprung").exists()


def test_diffstat_and_diff(shop):
    files = {"docs/poem.txt": POEM.replace("line 7\n", "x\ny\n"), "lib/b.py": None, "a\nb": File(REGULAR, b"\0")}
    old, new = propose(shop, files)
    assert shop.diffstat(old, new) == DiffStat(files=3, insertions=2, deletions=2)
    assert shop.diffstat(old, old) == DiffStat()
    assert shop.diff(old, new, paths=["lib"], limit=1000).count("diff --git") == 1
    whole, cut = shop.diff(old, new, limit=10_000), shop.diff(old, new, limit=200)
    kept, _, note = cut.rpartition("[")
    assert whole.startswith(kept)
    assert 100 < len(kept) <= 200
    assert note.startswith("cut at 200 bytes")


def test_grep(shop):
    _, commit = propose(shop, {"-x.py": "-e A.B\n", "min.js": "A" * 100_000 + "\nA2\n", "bin": File(REGULAR, b"A\0")})
    assert shop.grep(commit, r"^\w = \d", limit=1000) == "lib/a.py:1:a = 1\nlib/b.py:1:b = 2\n"
    assert shop.grep(commit, "-e a.b", fixed=True, ignore_case=True, limit=1000) == "-x.py:1:-e A.B\n"
    assert shop.grep(commit, "line 1$", paths=["lib"], limit=1000) == ""
    long, short = shop.grep(commit, "^A", limit=5000).splitlines()
    assert long.endswith("A [line cut]")
    assert short == "min.js:2:A2"
    assert shop.grep(commit, "line", limit=50).splitlines()[-1].startswith("[cut at 50 bytes")
    for pattern, paths in [
        ("(", []),
        ("a\0", []),
        ("a", ["../x"]),
        ("a", ["/etc"]),
        ("a", [":(x)y"]),
        ("a" * 200_000, []),
    ]:
        with pytest.raises(BadRequest):
            shop.grep(commit, pattern, paths=paths, limit=100)
