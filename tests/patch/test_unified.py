import os
import subprocess

import pytest

from patchkiln.tree import EXECUTABLE, LINK, REGULAR, SUBMODULE, File
from tests.patch.support import MemoryTree, run, update
from tests.support import GIT_ENV, commit_files, make_repo

LONG = b"".join(b"line %d\n" % number for number in range(20))
OLD = {
    "src/a.txt": File(REGULAR, b"one\ntwo\n"),
    "crlf.txt": File(REGULAR, b"one\r\ntwo\r\n"),
    "latin.txt": File(REGULAR, b"se\xf1or"),
    "old name": File(REGULAR, LONG),
    "run.sh": File(REGULAR, b"go\n"),
    "pic": File(REGULAR, b"\0\1\2"),
    "link": File(LINK, b"src"),
}
STEP = {
    "src/a.txt": File(REGULAR, b"one\n2 \n"),
    "crlf.txt": File(REGULAR, b"one\r\n2\r\n"),
    "latin.txt": File(REGULAR, b"ni\xf1o"),
    "old name": None,
    "n\u00e9w/name": File(REGULAR, LONG + b"more\n"),
    "run.sh": File(EXECUTABLE, b"go\n"),
    "pic": File(REGULAR, b"\0\xff"),
    "link": File(LINK, b"./src/"),
    ".gitattributes": File(REGULAR, b"* text eol=crlf\n"),
}
HUNK = "@@ -1,2 +1,2 @@\n one\n-two\n+2\n"
PLAIN = "--- a/src/a.txt\n+++ b/src/a.txt\n" + HUNK
EDITED = {"src/a.txt": File(REGULAR, b"one\n2\n")}


def output(repo, *args):
    return subprocess.run(["git", "-C", repo, *args], capture_output=True, check=True, env=os.environ | GIT_ENV).stdout


@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
@pytest.mark.parametrize("options", [[], ["--no-prefix"], ["-U0"]])
def test_git_diff(tmp_path, object_format, options):
    repo = make_repo(tmp_path, OLD, f"--object-format={object_format}")
    commit_files(repo, STEP)
    resolution = run(OLD, output(repo, "diff", "--binary", *options, "main~", "main"))
    assert resolution.changes == STEP, resolution.reports


def test_a_series_of_mails(tmp_path):
    repo = make_repo(tmp_path, OLD)
    commit_files(repo, STEP | {"brief": "x\n"}, message="Quote a diff\n\n" + PLAIN)
    commit_files(repo, {"brief": None, "src/a.txt": None, "src": "file\n"})
    resolution = run(OLD, output(repo, "format-patch", "--stdout", "--cover-letter", "-2", "main"))
    expected = STEP | {"src/a.txt": None, "src": File(REGULAR, b"file\n")}
    assert MemoryTree(OLD).after(resolution.changes) == MemoryTree(OLD).after(expected), resolution.reports


@pytest.mark.parametrize("names", ["a/@ b/@", "old/@ new/@", "@ @", "@.orig @", "./@ ./@"])
def test_diff_u(names):
    old, new = names.replace("@", "src/a.txt").split()
    stamp = "\t2024-05-01 10:00:00.000000000 +0200\n"
    assert run(OLD | {"a.txt": "one\ntwo\n"}, f"--- {old}{stamp}+++ {new}{stamp}{HUNK}").changes == EDITED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [PLAIN.replace("\n", "\r\n"), PLAIN.rstrip()], ids=["crlf", "stripped"])
def test_a_diff_as_people_save_it(text, encoding):
    assert run(OLD, text.encode(encoding)).changes == EDITED


def test_a_diff_sees_earlier_calls():
    batch = [update("run.sh", "-go\n+one\n+two", move_to="src/a.txt"), {"type": "unified_diff", "diff": PLAIN}]
    assert run({"run.sh": "go\n"}, batch).changes == EDITED | {"run.sh": None}


def new_file(path, mode="100644", line="x"):
    return f"diff --git a/{path} b/{path}\nnew file mode {mode}\n--- /dev/null\n+++ b/{path}\n@@ -0,0 +1 @@\n+{line}\n"


@pytest.mark.parametrize(
    ("diff", "cause"),
    [
        (new_file("../x"), "`..`"),
        (new_file(".GIT/x"), "git's own folder"),
        (new_file("link/x"), "a link"),
        (new_file("l", "120000", "src") + new_file("l/x"), "a link"),
        (new_file("vendor/x"), "submodule"),
        (new_file("sub", "160000", "Subproject commit " + "1" * 40), "submodule"),
        (new_file("run.sh"), "already exists"),
        (new_file("src"), "is a folder"),
        (PLAIN.replace("two", "six"), "Line 2 is the first that differs"),
        (PLAIN + "words\n+dropped\n", "outside its hunks"),
        (PLAIN + "Only in new: b.txt\n", "without its content"),
        (PLAIN + "Binary files a/pic and b/pic differ\n", "--binary"),
        ("words", "no file headers"),
    ],
    ids=lambda value: value[:24],
)
def test_refusals(diff, cause):
    (report,) = run(OLD | {"vendor": File(SUBMODULE, b"1" * 40)}, {"type": "unified_diff", "diff": diff}).reports
    assert report.state == "failed"
    assert cause in report.text
