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


NUMBERS = "".join(f"{number}\n" for number in range(1, 10))
HEAD = "--- a/n\n+++ b/n\n"


def applied(files, diff):
    resolution = run(files, diff)
    assert resolution.ok, resolution.reports
    return {path: file and file.data.decode() for path, file in resolution.changes.items()}


@pytest.mark.parametrize(
    ("hunks", "after"),
    [
        ("@@ -1,3 +1,3 @@\n 1\n-2\n+two\n 3\n@@ -5,0 +6 @@\n+new\n", "1 two 3 4 5 new 6 7 8 9"),
        ("@@ -2 +1,0 @@\n-2\n@@ -5,0 +5 @@\n+new\n", "1 3 4 5 new 6 7 8 9"),
        ("@@ -0,0 +1 @@\n+top\n@@ -8,2 +9 @@\n 8\n-9\n", "top 1 2 3 4 5 6 7 8"),
        ("@@ -4 +4,2 @@\n 4\n+new\n", "1 2 3 4 new 5 6 7 8 9"),
        ("@@ -1,2 +1,2 @@\n-6\n+six\n 7\n", "1 2 3 4 5 six 7 8 9"),
        ("@@ -2,7 +2,7 @@\n 2\n-3\n+three\n 4\n", "1 2 three 4 5 6 7 8 9"),
        ("@@ -2,1 +2,1 @@\n 2\n-3\n+a\n+b\n\n", "1 2 a b 4 5 6 7 8 9"),
        ("@@ ... @@\n-7\n+seven\n@@\n-2\n+two\n", "1 two 3 4 5 6 seven 8 9"),
        ("@@ -9 +9 @@\n-9\n+nine\n```\n\nWhat changed:\n- the last line\n", "1 2 3 4 5 6 7 8 nine"),
    ],
)
def test_hunks_go_where_they_say_however_they_are_counted(hunks, after):
    assert applied({"n": NUMBERS}, HEAD + hunks)["n"].split() == after.split()


@pytest.mark.parametrize(
    ("hunks", "cause"),
    [
        ("@@ -2,2 +2,2 @@\n a\n-b\n+c\n", "matches at lines 1, 4"),
        ("@@ @@\n a\n-b\n+c\n", "matches at lines 1, 4"),
        ("@@ @@\n+c\n", "has no context"),
        ("@@ -3,0 +3 @@\n+c\n", "has no context"),
        ("@@ -9,0 +10 @@\n+c\n", "has no context"),
        ("@@ -1 +1 @@\n-x\n+y\n@@ -4,0 +5 @@\n+c\n", "line numbers are not the file's"),
        ("@@ -3 +3 @@\n-x\n+y\n@@ -3 +3 @@\n-x\n+z\n", "overlaps"),
        ("@@ -3,3 +3,9 @@\n x\n+y\n", "cut short"),
        ("@@ -3 +3 @@\n-x\n+y\n\\ No newline at end of file\n", "the file goes on"),
        ("@@ -3 +3 @@\n-  x\n+y\n", "ignoring indentation"),
        ("", "no hunks"),
    ],
)
def test_a_hunk_with_no_one_place_is_explained(hunks, cause):
    (report,) = run({"n": "a\nb\nx\na\nb\n"}, HEAD + hunks).reports
    assert (report.state, cause in report.text) == ("failed", True), report.text


def section(old, new):
    hunk = "@@ -0,0 +1 @@\n+new\n" if old == "/dev/null" else "@@ -1 +1 @@\n-old\n+new\n"
    return f"--- {old}\n+++ {new}\n{hunk}"


@pytest.mark.parametrize(
    ("names", "paths"),
    [
        ("a/x b/x, src/x src/x", "x src/x"),
        ("src/x src/x, /dev/null b/new", "src/x new"),
        ("a/x b/x, /dev/null src/new", "x src/new"),
        ("old/x new/x, /dev/null new/y", "x y"),
        ("a/src/x src/x", "src/x"),
        ("x x.new, /tmp/copy src/x", "x src/x"),
        ("src/x lib/x", ""),
        ("a/x b/y", ""),
    ],
)
def test_each_section_has_its_own_prefixes(names, paths):
    diff = "".join(section(*pair.split()) for pair in names.split(","))
    assert list(run({"x": "old\n", "src/x": "old\n"}, diff).changes) == paths.split()


def test_a_folder_named_like_a_prefix():
    tree, new = {"b/x": "old\n"}, section("/dev/null", "b/new")
    assert "could mean `new` too" in run(tree, new).reports[0].text
    assert list(applied(tree, section("b/x", "b/x") + new)) == ["b/x", "b/new"]
    assert list(applied(tree, section("a/b/x", "b/b/x") + new)) == ["b/x", "new"]
    assert list(applied(tree, f"diff --git b/new b/new\nnew file mode 100644\n{new}")) == ["b/new"]


def test_a_count_that_is_too_high_does_not_swallow_the_next_file():
    diff = section("a/x", "b/x").replace("-1 +1", "-1,2 +1,2") + section("a/y", "b/y")
    assert applied({"x": "old\n", "y": "old\n"}, diff) == {"x": "new\n", "y": "new\n"}


def test_a_models_diff_keeps_the_habits_of_the_file():
    assert applied({"src/a.txt": "\ufeffone\r\ntwo"}, PLAIN) == {"src/a.txt": "\ufeffone\r\n2"}


def test_a_diff_from_git_that_was_cut_short_is_refused():
    diff = f"diff --git a/n b/n\nindex 1234567..89abcde 100644\n{HEAD}@@ -2,7 +2,7 @@\n 2\n-3\n+three\n 4\n"
    assert "cut short" in run({"n": NUMBERS}, diff).reports[0].text


@pytest.mark.parametrize("hunk", ["@@ -0,0 +1,3 @@\n+one\n", "@@ -0,0 +1,4 @@\n+one\n\n", "@@\n+one\n"])
@pytest.mark.parametrize("rest", ["", PLAIN])
def test_added_lines_that_lost_their_prefix_are_not_dropped(hunk, rest):
    (report,) = run(OLD, f"--- /dev/null\n+++ b/new\n{hunk}two\nthree\n{rest}").reports
    assert (report.state, "`two` may lack" in report.text) == ("failed", True), report.text


@pytest.mark.parametrize("rest", ["```\nDone.\n", "\n" + PLAIN, "diff --git a/src/a.txt b/src/a.txt\n" + PLAIN])
def test_a_short_hunk_with_a_clear_end_is_recounted(rest):
    assert run(OLD, f"--- /dev/null\n+++ b/new\n@@ -0,0 +1,3 @@\n+one\n{rest}").changes["new"].data == b"one\n"


def test_a_hunk_with_no_context_needs_the_version_that_git_named(tmp_path):
    repo = make_repo(tmp_path, {"n": NUMBERS})
    commit_files(repo, {"n": NUMBERS.replace("5\n", "5\nnew\n")})
    diff = output(repo, "diff", "-U0", "main~", "main")
    assert "went to line 6" in run({"n": NUMBERS}, diff).reports[0].text
    assert "another version" in run({"n": f"0\n{NUMBERS}"}, diff).reports[0].text


def test_files_swap_names_and_a_copy_is_of_the_old_text(tmp_path):
    first, second = ("".join(f"{word} {number}\n" for number in range(99)) for word in ("first", "the other one"))
    old = {"a": first, "b": second, "c": LONG}
    repo = make_repo(tmp_path, old)
    commit_files(repo, new := {"a": second, "b": first, "c": LONG + b"more\n", "d": LONG})
    diff = output(repo, "diff", "-B", "-C", "main~", "main")
    assert b"rename from a" in diff and b"copy from c" in diff
    assert run(old, diff).changes == MemoryTree(new).files


def test_diff_of_two_folders(tmp_path):
    sides = {"old": {"a b": "1\n", "gone": "1\n"}, "new": {"a b": "2", "made": "1\n"}}
    for side, files in sides.items():
        (tmp_path / side).mkdir()
        for name, text in files.items():
            (tmp_path / side / name).write_text(text)
    diff = subprocess.run(["diff", "-ruN", *sides], cwd=tmp_path, capture_output=True).stdout
    assert applied(sides["old"], diff) == sides["new"] | {"gone": None}
    assert "already exists" in run(sides["old"] | {"made": "0\n"}, diff).reports[0].text


def test_a_new_folder_that_is_named_like_the_root_is_not_taken_for_the_root():
    added = "--- /dev/null\n+++ {}\n@@ -0,0 +1 @@\n+x\n"
    by_git = "diff --git a/app/x b/app/x\nnew file mode 100644\nindex 0000000..587be6b\n" + added.format("b/app/x")
    by_diff = added.format("b/app/x").replace("/dev/null", "a/app/x\t1970-01-01 00:00:00.000000000 +0000")
    for diff in (by_git, by_diff, added.format("app/x"), added.format("/app/app/x")):
        assert list(run({}, diff, roots=["/app"]).changes) == ["app/x"]
    assert "could mean `app/x` or `x`" in run({}, added.format("b/app/x"), roots=["/app"]).reports[0].text
    assert list(run({}, added.format("b/home/app/x"), roots=["/home/app"]).changes) == ["x"]
    assert list(run({"x": "a\n"}, "--- a/app/x\n+++ b/app/x\n@@ -1 +1 @@\n-a\n+b\n", roots=["/app"]).changes) == ["x"]


@pytest.mark.parametrize("header", ["@@ -0,0 +1,3 @@", "@@ -0,0 +1,2 @@", "@@"])
def test_an_empty_line_of_a_new_file_needs_no_plus(header):
    assert run({}, f"--- /dev/null\n+++ b/x\n{header}\n+a\n\n+b\n\n").changes["x"].data == b"a\n\nb\n"


@pytest.mark.parametrize("new", ["x.jsx", "x.js.map", "x.js.example"])
@pytest.mark.parametrize("both_exist", [False, True])
def test_a_name_that_only_starts_like_the_other_is_no_copy_of_it(new, both_exist):
    files = dict.fromkeys(["x.js", *[new] * both_exist], "a\n")
    (report,) = run(files, f"--- a/x.js\n+++ b/{new}\n@@ -1 +1 @@\n-a\n+b\n").reports
    assert (report.state, "name two files" in report.text) == ("failed", True)
