"""What is stored is what `git add` would store. Git itself, in a real work tree, gives the expected values."""

import subprocess
from base64 import b64encode

import pytest

from tests.patch.support import create, delete, run, update
from tests.support import git, make_repo

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 3\n"
ATTRIBUTES = """\
*.bat text eol=crlf
*.auto text=auto
*.sh eol=lf
*.id ident
*.u16 working-tree-encoding=UTF-16 eol=crlf
*.l1 working-tree-encoding=ISO-8859-1
*.csv filter=lfs -text
raw/** -text !eol
"""
TREE = {
    ".gitattributes": ATTRIBUTES,
    "go.bat": "one\ntwo\n",
    "crlf.auto": "one\r\n",
    "crlf.bat": "one\r\ntwo\r\n",
    "a.l1": "se\u00f1or\none\n",
    "a.u16": "one\n",
    "big.csv": POINTER,
    "small.txt": "a,b\n",
}


def write(path, data):
    given = {"content": data} if isinstance(data, str) else {"base64": b64encode(data).decode()}
    return {"type": "write_file", "path": path, **given}


def stored(batch, path, tree=TREE):
    resolution = run(tree, batch, may_overwrite=True)
    assert resolution.ok, resolution.reports
    return resolution.changes[path].data


def test_whole_files_are_stored_as_git_add_stores_them(tmp_path):
    files = dict.fromkeys(
        ["go.bat", "crlf.bat", "crlf.auto", "d/new.auto", "a.sh", "raw/a.bat", "plain"], b"a\r\nb\r\n"
    )
    files |= {
        "binary.auto": b"\0\r\n",
        "a.id": b"$Id: 12 $\n",
        "a.l1": b"ni\xf1o\n",
        "a.u16": "\u00e9\r\n".encode("utf-16"),
    }
    repo = make_repo(tmp_path, TREE, bare=False)
    for path, data in files.items():
        (repo / path).parent.mkdir(exist_ok=True)
        (repo / path).write_bytes(data)
    git(repo, "add", *files)

    changes = run(TREE, [write(*file) for file in files.items()], may_overwrite=True).changes
    added = {path: subprocess.check_output(["git", "-C", repo, "cat-file", "blob", f":{path}"]) for path in files}
    assert {path: file.data for path, file in changes.items()} == added


@pytest.mark.parametrize(
    ("batch", "path", "blob"),
    [
        (write("a.u16", "\ufeff\u00e9\r\n"), "a.u16", "\u00e9\n"),
        (write("a.l1", "ni\u00f1o\n"), "a.l1", "ni\u00f1o\n"),
        ([write("a.new", "a\r\n"), write(".gitattributes", "*.new text\n")], "a.new", "a\n"),
        ([write("a.txt", "a\r\n"), update("a.txt", "", move_to="a.bat")], "a.bat", "a\n"),
        ({"type": "replace", "path": "go.bat", "old": "two", "new": "2\r\n3"}, "go.bat", "one\n2\n3\n"),
        (update("crlf.bat", "-two\n+2\n"), "crlf.bat", "one\r\n2\r\n"),
        ("--- a/go.bat\n+++ b/go.bat\n@@ -1,2 +1,2 @@\n one\r\n-two\r\n+2\r\n", "go.bat", "one\n2\n"),
        ("--- a/go.bat\n+++ b/go.bat\n@@ -2,0 +3 @@\n+3\r\n", "go.bat", "one\ntwo\n3\n"),
        ("--- /dev/null\n+++ b/new.bat\n@@ -0,0 +1 @@\n+a\r\n", "new.bat", "a\n"),
        (b"--- a/a.l1\n+++ b/a.l1\n@@ -2 +2 @@\n-one\n+ni\xf1o\n", "a.l1", "se\u00f1or\nni\u00f1o\n"),
        ("--- a/a.l1\n+++ b/a.l1\n@@ -2 +2 @@\n-one\n+ni\u00f1o\n", "a.l1", "se\u00f1or\nni\u00f1o\n"),
        (update("big.csv", "", move_to="d/big.csv"), "d/big.csv", POINTER),
        (write("new.csv", POINTER), "new.csv", POINTER),
    ],
    ids=lambda value: ascii(value)[-24:],
)
def test_text_and_diffs_obey_attributes(batch, path, blob):
    assert stored(batch, path) == blob.encode()


@pytest.mark.parametrize(
    ("operation", "cause"),
    [
        (write("new.csv", b"a,b"), "Git LFS"),
        (create("new.csv"), "Git LFS"),
        (update("big.csv", "-a,b\n+c,d\n"), "Git LFS"),
        (update("small.txt", "", move_to="small.csv"), "Git LFS"),
        (update("big.csv", "", move_to="big.txt"), "only the pointer"),
        ({"type": "unified_diff", "diff": "--- /dev/null\n+++ b/new.csv\n@@ -0,0 +1 @@\n+a\n"}, "Git LFS"),
        (write("a.u16", "no BOM".encode("utf-16-le")), "BOM is required"),
        (update("a.l1", "-one\n+\u20ac\n"), "working-tree-encoding"),
    ],
)
def test_what_git_could_not_store_or_check_out_is_refused(operation, cause):
    fine, refused = run(TREE, [write("fine.l1", b"\xf1"), operation], may_overwrite=True).reports
    assert (fine.state, refused.state) == ("applied", "failed")
    assert cause in refused.text


IGNORES = {
    ".gitignore": ".env\r\n*.py[cod]\nbuild/\n!build/keep\n/top\n*.log\n!keep.log\n:x\n",
    "docs/.gitignore": "**/draft?\n\\#notes \nout/**\n",
    "sub/.gitignore": "!*.log\n[!a]ocal\n",
    "old.log": "a\n",
}
NAMES = ".env d/.env .envy a.py a.pyc build/keep d/build/x build.rs top d/top a.log keep.log sub/a.log sub/local local"
NAMES += " docs/a/b/draft1 draft1 docs/#notes :x :y.log docs/out/a/b"


def test_new_files_are_ignored_as_git_ignores_them(tmp_path):
    repo = make_repo(tmp_path, IGNORES, bare=False)
    for name in NAMES.split():
        (repo / name).parent.mkdir(parents=True, exist_ok=True)
        (repo / name).touch()
    reports = run(IGNORES, list(map(create, NAMES.split()))).reports
    accepted = {report.paths[0] for report in reports if report.state == "applied"}
    assert accepted == set(git(repo, "ls-files", "--others", "--exclude-standard").split())
    assert "Git ignores this path (`.env` in .gitignore, line 1)" in reports[0].text


def test_the_batchs_own_gitignore_counts_and_tracked_files_are_free():
    assert run(IGNORES, [create(".env"), update(".gitignore", "-.env\n")]).ok
    assert not run({}, [create(".env"), create(".gitignore", "+.env\n")]).ok
    assert run(IGNORES, [delete("old.log"), create("old.log")]).ok
    assert not run(IGNORES, update("old.log", "", move_to="new.log")).ok
