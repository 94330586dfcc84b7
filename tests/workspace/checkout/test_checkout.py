import io
import os
import shutil
import subprocess
import tarfile
import time

import pytest

from patchkiln.errors import Fault
from patchkiln.tree import EXECUTABLE, LINK, REGULAR, File
from patchkiln.workspace.checkout import checked_in, checked_out, delta, write_snapshot
from patchkiln.workspace.checkout.history import DEPTH
from tests.support import commit_files, git, make_repo
from tests.workspace.checkout.copies import Copy, candidate, contents, real_checkout

ATTRIBUTES = """\
[attr]windows text eol=crlf
*.bat windows
*.id ident
*.u16 working-tree-encoding=UTF-16LE
*.txt text=auto
hidden export-ignore
version export-subst
"""
FILES = {
    ".gitattributes": ATTRIBUTES,
    ".gitignore": "*.log\n__pycache__\n",
    "run.bat": "a\nb\n",
    "a.id": "$Id$\n",
    "a.u16": "wide\n",
    "old.txt": "kept\r\n",
    "unix/.gitattributes": "*.bat eol=lf\n",
    "unix/run.bat": "a\nb\n",
    "hidden": "here\n",
    "version": "$Format:%H$\n",
    "tool": (EXECUTABLE, "#!/bin/sh\n"),
    "link": (LINK, "pkg"),
    "far": (LINK, "../" + "x" * 150),
    "pkg/deep/mod.py": "x = 1\n",
    "pkg.py": "",
    "lib/a.py": "a = 1\n",
    "lib/b.py": "b = 1\n",
}
ODD_NAMES = [
    "-rf",
    "sp ace",
    "new\nline",
    "back\\slash",
    "*",
    ":(top)x",
    "é",
    os.fsdecode(b"\xff"),
    "d" * 200 + "/f" * 60,
]


@pytest.fixture
def origin(tmp_path):
    return make_repo(tmp_path / "origin", FILES)


@pytest.fixture
def repository(origin, open_repository):
    return open_repository(origin)


@pytest.fixture
def copy(repository, tmp_path):
    return Copy(repository, repository.tip("main"), tmp_path / "copy")


@pytest.mark.parametrize(("tar", "hashing"), [("tar", "sha1"), ("busybox tar", "sha1"), ("tar", "sha256")])
def test_copy_is_what_git_checks_out(tmp_path, open_repository, tar, hashing):
    if not shutil.which(tar.split()[0]):
        pytest.skip("busybox is not installed")
    repository = open_repository(make_repo(tmp_path / "origin", FILES, f"--object-format={hashing}"))
    base = candidate(repository, repository.tip("main"), dict.fromkeys(ODD_NAMES, b"1\n"))
    copy = Copy(repository, base, tmp_path / "copy", tuple(tar.split()))
    assert contents(copy.repo) == real_checkout(repository, base, tmp_path / "real")
    assert copy.sh("git diff-files lib run.bat; git status --porcelain; git rev-parse HEAD") == base

    batch = {
        **dict.fromkeys(ODD_NAMES, b"2\n"),
        **{f"new/{name}": b"3\n" for name in ODD_NAMES},
        "link": None,
        "link/now_folder": b"x",
        "pkg/deep/mod.py": None,
        "pkg": b"now a file",
        "tool": File(LINK, b"lib/a.py"),
        "far": b"now a file",
        "lib/a.py": File(EXECUTABLE, b"a = 1\n"),
        "run.bat": b"c\n",
        "a.id": b"$Id$ again\n",
        "a.u16": b"wider\n",
        "lib/b.py": None,
    }
    commit = candidate(repository, base, batch)
    copy.advance(base, commit)
    assert contents(copy.repo) == real_checkout(repository, commit, tmp_path / "real")
    assert copy.sh("git diff; git ls-files --others; git write-tree") == repository.tree_id(commit)
    copy.sh("git verify-pack .git/objects/pack/*.idx")


@pytest.mark.parametrize(
    "batch",
    [
        {".gitattributes": None},
        {".gitattributes": b"\xef\xbb\xbf*.py eol=crlf\r\n"},
        {"unix/.gitattributes": None},
        {"lib/.gitattributes": b'"a.py" eol=crlf\n[b].py working-tree-encoding=UTF-16LE\n'},
    ],
)
def test_new_attributes_apply_to_untouched_files(copy, repository, tmp_path, batch):
    before = contents(copy.repo)
    commit = candidate(repository, copy.snapshot, batch)
    copy.advance(copy.snapshot, commit)
    after = contents(copy.repo)
    assert after == real_checkout(repository, commit, tmp_path / "real")
    assert any(after[path] != before[path] for path in after.keys() - batch.keys())


def test_git_shows_the_batch_to_checks_side_by_side(copy, repository):
    commit = candidate(repository, copy.snapshot, {"lib/a.py": b"a = 2\n", "lib/b.py": None, "ignored.log": b"new\n"})
    copy.advance(copy.snapshot, commit)
    checks = [copy.start("cd lib; git status --porcelain") for _ in range(6)]
    assert {check.communicate() for check in checks} == {("A  ignored.log\nM  lib/a.py\nD  lib/b.py\n", "")}
    assert {"+new", "-a = 1", "+a = 2", "-b = 1"} <= set(copy.sh("git diff HEAD").splitlines())


def test_first_use_may_be_on_another_repository(copy, repository, tmp_path):
    copy.advance(copy.snapshot, candidate(repository, copy.snapshot, {"new.py": b""}))
    other = make_repo(tmp_path / "other", {"only": ""})
    assert copy.sh(f"PATH=$PATH:$PATH GIT_DIR={other} git ls-tree --name-only main") == "only"
    assert copy.sh("git status --porcelain") == "A  new.py"


@pytest.mark.parametrize("where", ["ahead", "behind", "side", "merged"])
def test_head_is_the_parent_wherever_the_snapshot_is(origin, repository, tmp_path, where):
    git(origin, "tag", "-am", "First", "v1", "main")
    behind = commit_files(origin, {"lib/a.py": "behind\n", "gone/x": "x"})
    git(origin, "branch", "side", "main")
    snapshot = commit_files(origin, {"lib/a.py": "snapshot\n", "gone/x": None})
    git(origin, "tag", "-am", "Moved later", "v2", "main")
    copy = Copy(repository, snapshot, tmp_path / "copy")

    for number in range(12):
        ahead = commit_files(origin, {f"many/{number}/f": f"{number}\n"})
        if number == 5:
            git(origin, "tag", "-fam", "Moved", "v2", "main")
    side = commit_files(origin, {"lib/b.py": "side\n"}, branch="side")
    git(origin, "tag", "-am", "New, on an old commit", "inner", behind)
    git(origin, "tag", "-am", "A tag of a tag", "v1.5", "inner")
    git(origin, "tag", "-d", "inner")
    git(origin, "tag", "light", side)
    git(origin, "branch", "merged", git(origin, "commit-tree", "-m", "Merge", "-p", side, "-p", ahead, "main^{tree}"))
    repository.refresh()
    parent = {"ahead": ahead, "behind": behind, "side": side, "merged": repository.tip("merged")}[where]
    commit = candidate(repository, parent, {"lib/a.py": b"snapshot\n", "new": b"new\n"})
    copy.advance(parent, commit)

    assert contents(copy.repo) == real_checkout(repository, commit, tmp_path / "real")
    for question in ("describe --tags --long --abbrev=9", "rev-list", "tag --merged", "ls-tree -rl"):
        assert copy.sh(f"git {question} HEAD 2>/dev/null") == git(origin, *question.split(), parent)
    assert (
        copy.sh("git diff --full-index HEAD") == repository.git("diff", "--full-index", parent, commit).decode().strip()
    )


def test_copy_holds_nothing_else(origin, repository, tmp_path):
    old_blob = git(origin, "rev-parse", "main:lib/a.py")
    for number in range(DEPTH + 1):
        base = commit_files(origin, {"lib/a.py": f"b = {number}\n"})
    secret = commit_files(origin, {"secret": "s"}, branch="other")
    git(origin, "tag", "-am", "Elsewhere", "elsewhere", secret)
    repository.refresh()
    rival = candidate(repository, base, {"rival": b"r"})
    copy = Copy(repository, base, tmp_path / "copy")
    copy.advance(base, candidate(repository, base, {"mine": b"m"}))

    objects = set(copy.sh("git cat-file --batch-all-objects --batch-check='%(objectname)'").split())
    assert base in objects
    assert not objects & {old_blob, secret, rival, git(origin, "rev-parse", "elsewhere")}
    assert copy.sh("git remote; git for-each-ref --format='%(refname:short)'").split() == ["main", "origin/main"]
    assert not any(bytes(tmp_path) in file.read_bytes() for file in copy.repo.rglob("*") if file.is_file())


def test_shallow_repository(origin, open_repository, tmp_path):
    git(origin, "branch", "side", "main")
    for number in range(3):
        commit_files(origin, {"n": f"main {number}"})
        commit_files(origin, {"n": f"side {number}"}, branch="side")
    git(tmp_path, "clone", "-q", "--bare", "--depth=2", "--no-single-branch", f"file://{origin}", "shallow")
    repository = open_repository(tmp_path / "shallow")
    copy = Copy(repository, repository.tip("main"), tmp_path / "copy")
    assert copy.sh("git rev-list --count HEAD; git rev-parse --is-shallow-repository") == "2\ntrue"
    side = repository.tip("side")
    copy.advance(side, candidate(repository, side, {"new": b""}))
    assert copy.sh("git rev-list --count HEAD; git status --porcelain") == "2\nA  new"


def test_litter_neither_keeps_a_package_alive_nor_blocks_a_file(copy, repository):
    for litter in ("pkg/__pycache__", "lib/__pycache__", "built/output"):
        (copy.repo / litter).mkdir(parents=True)
    batch = {"pkg/deep/mod.py": None, "lib/a.py": None, "built": b"a file"}
    copy.advance(copy.snapshot, candidate(repository, copy.snapshot, batch))
    assert not (copy.repo / "pkg").exists()
    assert (copy.repo / "lib/__pycache__").exists()
    assert (copy.repo / "built").read_bytes() == b"a file"


def test_times(repository):
    def times(tar):
        return {member.mtime for member in tarfile.open(fileobj=io.BytesIO(tar)) if member.name == "repo/lib/a.py"}

    base, out, started = repository.tip("main"), io.BytesIO(), int(time.time())
    commit = candidate(repository, base, {"lib/a.py": b"a = 2\n"})
    write_snapshot(repository, base, out)
    assert max(times(out.getvalue())) < started
    assert times(delta(repository, base, base, commit, newer_than=started + 100.5).tar) == {started + 101}
    assert started <= min(times(delta(repository, base, base, commit, newer_than=0).tar)) <= time.time()


def test_delta_starts_no_process_and_ignores_the_size_of_the_repository(tmp_path, open_repository, monkeypatch):
    files = {f"{n % 30}/{n}.py": f"{n}\n" for n in range(900)} | {".gitattributes": "* text=auto\n*.bat eol=crlf\n"}
    origin = make_repo(tmp_path / "origin", files)
    git(origin, "tag", "-am", "Release", "v1", "main")
    repository = open_repository(origin)
    base = repository.tip("main")
    write_snapshot(repository, base, io.BytesIO())
    delta(repository, base, base, candidate(repository, base, {"0/0.py": b"first"}), newer_than=0)
    parent = commit_files(origin, {"1/1.py": "moved\n"})
    commit = candidate(repository, parent, {"2/2.py": b"second"})

    started, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda args, **options: started.append(args[1]) or popen(args, **options))
    change = delta(repository, base, parent, commit, newer_than=0)
    assert started == []
    assert (change.files, change.delete) == (2, [])
    assert len(change.tar) < 20_000


@pytest.mark.parametrize("names", [[".."], [".GIT"], ["twice", "twice"]])
def test_tree_that_git_would_not_check_out_is_refused(origin, repository, names):
    link, folder = git(origin, "rev-parse", "main:link", "main:lib").split()
    raw = b"".join(
        mode + b" " + name.encode() + b"\0" + bytes.fromhex(oid)
        for name, (mode, oid) in zip(names, [(b"40000", folder), (b"120000", link)], strict=False)
    )
    tree = git(origin, "hash-object", "-w", "--literally", "-t", "tree", "--stdin", data=raw)
    with pytest.raises(Fault, match=names[0]):
        write_snapshot(repository, git(origin, "commit-tree", "-m", "Bad", tree), io.BytesIO())


def test_checked_out_and_in_are_opposites(copy, repository):
    tree = repository.tree(copy.snapshot)
    for path in ("run.bat", "a.id", "a.u16", "old.txt", "tool"):
        file = checked_out(repository, copy.snapshot, path)
        assert file.data == (copy.repo / path).read_bytes()
        assert checked_in(repository, copy.snapshot, path, file) == File(file.mode, tree.read(path))
    assert checked_out(repository, copy.snapshot, "link") == File(LINK, b"pkg")
    assert checked_out(repository, copy.snapshot, "lib") is checked_out(repository, copy.snapshot, "absent") is None


@pytest.mark.parametrize(
    ("path", "written", "stored"),
    [
        ("run.bat", b"c\r\n", b"c\n"),
        ("a.id", b"$Id: 123 $ x\n", b"$Id$ x\n"),
        ("a.u16", "new\n".encode("utf-16-le"), b"new\n"),
        ("deep/new.txt", b"c\r\n", b"c\n"),
        ("old.txt", b"still\r\n", b"still\r\n"),
        ("lib/a.py", b"c\r\n", b"c\r\n"),
    ],
)
def test_checked_in_stores_what_git_add_would(repository, path, written, stored):
    assert checked_in(repository, repository.tip("main"), path, File(REGULAR, written)) == File(REGULAR, stored)
