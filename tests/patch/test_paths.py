"""Roots, new names, and envelopes as models wrap them."""

import pytest

from patchkiln.errors import BadRequest
from patchkiln.jobs.request import Options
from patchkiln.tree import EXECUTABLE, REGULAR, File
from tests.patch.support import MemoryTree, create, delete, envelope, run, update

TREE = {"src/shop/cart.py": "a\n", "README.md": "a\n", "run.sh": File(EXECUTABLE, b"a\n")}
EDIT = "@@\n-a\n+b\n"
EDITED = {"src/shop/cart.py": File(REGULAR, b"b\n")}


def every_way_to_edit(path):
    return [
        update(path, EDIT),
        update(path, envelope(f"*** Update File: src/shop/cart.py\n{EDIT}")),
        update(path, f"--- {path}\n+++ b/src/shop/cart.py\n@@ -1 +1 @@\n-a\n+b\n"),
        envelope(f"*** Update File: {path}\n{EDIT}"),
        {"type": "replace", "path": path, "old": "a", "new": "b"},
        {"type": "write_file", "path": path, "content": "b\n"},
        f"--- {path}\n+++ {path}\n@@ -1 +1 @@\n-a\n+b\n",
    ]


@pytest.mark.parametrize(
    ("root", "path"),
    [
        ("/home/dev/shop", "/home/dev/shop/src/shop/cart.py"),
        ("/home/dev//shop/.", "/home//dev/./shop/./src/shop/cart.py"),
        ("/", "/src/shop/cart.py"),
        ("/kiln", "/kiln/repo/src/shop/cart.py"),
        ("C:\\Users\\dev\\shop\\", "c:\\users\\dev\\shop\\src\\shop\\cart.py"),
        ("C:/shop", "src\\shop\\cart.py"),
        ("\\\\host\\share", "\\\\host\\share\\src\\shop\\cart.py"),
    ],
)
def test_a_path_below_a_root_is_the_repositorys(root, path):
    for batch in every_way_to_edit(path):
        resolution = run(TREE, batch, roots=[Options.of(root=root).root, "/kiln/repo"], may_overwrite=True)
        assert resolution.changes == EDITED, resolution.reports


@pytest.mark.parametrize(
    ("path", "meant"),
    [
        ("/home/dev/shop2/src/shop/cart.py", "src/shop/cart.py"),
        ("/src/work/src/shop/new/more.py", "src/shop/new/more.py"),
        ("/elsewhere/x/NOTES.md", "NOTES.md"),
        ("/README.md", "README.md"),
        ("D:\\work\\src\\shop\\cart.py", "src/shop/cart.py"),
    ],
)
def test_a_path_outside_is_refused_with_the_one_that_was_probably_meant(path, meant):
    for batch in [*every_way_to_edit(path), create(path), delete(path), update("README.md", "", move_to=path)]:
        (report,) = run(TREE, batch, roots=["/home/dev/shop"]).reports
        assert report.state == "failed"
        assert "not below `/home/dev/shop`" in report.text and f"Did you mean `{meant}`?" in report.text


@pytest.mark.parametrize("path", ["/r/../r/a", "/r/.git/config", "/r", "/r/", "src\\a.py", "~/a", "readme.md", "SRC/a"])
def test_names_that_nobody_means(path):
    diff = f"--- /dev/null\n+++ {path}\n@@ -0,0 +1 @@\n+a\n"
    whole = {"type": "write_file", "path": path, "content": ""}
    for batch in (create(path), whole, diff, update("run.sh", "", move_to=path)):
        assert not run(TREE, batch, roots=["/r"]).ok


@pytest.mark.parametrize("root", ["shop", "~/shop", "/a/../b", ""])
def test_a_root_is_absolute(root):
    with pytest.raises(BadRequest, match="root"):
        Options.of(root=root)


def test_case_is_judged_in_the_tree_that_the_batch_makes():
    assert run(TREE, [create("readme.md"), delete("README.md")]).ok
    assert run(TREE, update("README.md", "", move_to="Readme.md")).ok
    assert run({"a/x": "", "A/x": "", "b\\c": "a\n"}, [create("a/y"), update("b\\c", EDIT)]).ok
    assert [report.state for report in run({}, [create("a"), create("b"), create("A")]).reports] == [
        "failed",
        "applied",
        "failed",
    ]


def test_a_file_that_is_deleted_and_created_keeps_its_mode():
    assert run(TREE, [delete("run.sh"), create("run.sh")]).changes["run.sh"].mode == EXECUTABLE
    assert run({}, create("run.sh"), published=MemoryTree(TREE)).changes["run.sh"].mode == EXECUTABLE


PATCH = envelope(f"*** Update File: src/shop/cart.py\n{EDIT}*** End of File\n")


@pytest.mark.parametrize(
    "text",
    [
        f"```\n{PATCH}```",
        f"~~~~patch\n{PATCH}~~~~\n",
        f"```sh\napply_patch <<'THE END'\n{PATCH}THE END\n```\n",
        f"<<\\EOF.1\n{PATCH}EOF.1",
        "".join(f"{line} ***\n" if line.startswith("***") else f"{line}\n" for line in PATCH.splitlines()),
    ],
)
def test_wrapped_envelopes(text):
    assert run(TREE, text).changes == run(TREE, update("src/shop/cart.py", text)).changes == EDITED


def test_lines_that_look_like_unified_headers():
    assert run({"q": "-- old\n"}, update("q", "--- old\n+++ new\n")).changes["q"].data == b"++ new\n"
    assert run({}, create("q", "--- /dev/null\n+++ b/q\n@@ -0,0 +1 @@\n+a\n")).changes["q"].data == b"a\n"
    (report,) = run(TREE, update("README.md", "--- a/run.sh\n+++ b/run.sh\n@@ -1 +1 @@\n-a\n+b\n")).reports
    assert "name another file" in report.text


def test_text_that_was_escaped_twice_is_refused():
    for operation in (create("k", r"+a\n+b\n"), update("README.md", r"+a\n+b")):
        assert "escaped twice" in run(TREE, operation).reports[0].text
    assert run({}, [create("k", r'+print("a\n")'), create("l", '+re.split("\\n+", a)\n+b\n')]).ok


@pytest.mark.parametrize(
    ("diff", "after"),
    [
        ("     log()\n-    grant()\n+    grant(all)\n", None),
        ("     log()\n+    audit()\n", None),
        ("     grant()\n \n+    audit()\n", None),
        ("     log()\n-        grant()\n+        grant(all)\n", "        log()\n        grant(all)\n\n"),
        ("-    log()\n     grant()\n", "        grant()\n\n"),
    ],
)
def test_additions_do_not_land_beside_lines_at_another_indentation(diff, after):
    resolution = run({"f": "        log()\n        grant()\n\n"}, update("f", diff))
    assert resolution.changes == ({"f": File(REGULAR, after.encode())} if after else {})
    assert after or "indented by 8 spaces, not by 4 spaces" in resolution.reports[0].text
