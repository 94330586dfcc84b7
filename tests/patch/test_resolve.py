import pytest

from patchkiln.tree import EXECUTABLE, LINK, REGULAR, SUBMODULE, File
from tests.patch.support import create, delete, envelope, run, update

TWINS = "class A:\n  def f():\n    x\n    y\nclass B:\n  def f():\n    x\n    y\n"
TREE = {
    "src/shop.py": "oak\nelm\nfir\n",
    "twins": TWINS,
    "link": File(LINK, b"src"),
    "vendor": File(SUBMODULE, b"1" * 40),
    "run.sh": File(EXECUTABLE, b"go\n"),
}


def write(path, **more):
    return {"type": "write_file", "path": path, **more}


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        (update("src/shop.py", " oak\n-elk\n fir"), ["src/shop.py: Hunk 1", "> 2 | elm", "`elk`"]),
        (update("twins", "-class B(Base):"), ["Hunk 1 does not match"]),
        (update("src/shop.py", " fir\n-yew"), ["The file ends there", "`yew`"]),
        (update("src/shop.py", "-fir\n@@\n-oak"), ["Hunk 2 matches at line 1", "out of order"]),
        (update("src/shop.py", "@@ fir\n-oak"), ["above its anchor at line 3"]),
        (update("src/shop.py", "-elm\n@@ oak\n+ash"), ["out of order"]),
        (update("twins", "-    x"), ["lines 3, 7", "@@ ANCHOR"]),
        (update("twins", "@@ def f\n-    x\n@@ def f\n-    y"), ["Hunk 2 could go at lines 4, 8"]),
        (update("twins", "@@ class A\n@@ def g\n-    x"), ["`def g` was not found"]),
        (update("twins", "@@ clas\n-    x"), ["`clas` was not found"]),
        (update("twins", "-    x\n*** End of File"), ["do not end the file"]),
        (update("twins", "-x\n\\ No newline at end of file"), ["Leave it out"]),
        (update("src/shops.py", "-oak"), ["Did you mean `src/shop.py`?"]),
        (update("b/src/shop.py", "-oak"), ["Did you mean `src/shop.py`?"]),
        (update("link", "-oak"), ["a link to `src`"]),
        (update("run.sh", "", move_to=""), ["is empty"]),
        (create("vendor/x"), ["a submodule"]),
        (delete("vendor"), ["a submodule"]),
        (create("x", "+\ud800"), ["diff", "lone surrogate"]),
        (write("run.sh", content="x"), ["`base`"]),
        (write("link/x", content="x"), ["a link"]),
        (write("x", content="x", mode="120000"), ["mode"]),
        (write("x", base64="*"), ["base64 is not valid"]),
        (write("x"), ["exactly one of content and base64"]),
        (envelope("*** Delete File: nope\n", "*** Add File: twins\n"), ["nope: There is no", "twins: It already"]),
    ],
)
def test_an_error_names_its_cause(batch, words):
    (report,) = run(TREE, batch).reports
    assert report.state == "failed"
    assert all(word in report.text for word in words), report.text


@pytest.mark.parametrize(
    "path",
    [
        *("", " ", ".", "a/", "C:\\a", "a\\..\\b", "a\nb", "a\x7f", "a" * 256, "a/" * 600 + "a", "\udc80"),
        *("a/.git", ".Git./x", ".git /x", "GIT~1/x", ".g\u200cit/x", ".git::$INDEX_ALLOCATION/x", ".git\\x"),
    ],
    ids=lambda path: ascii(path)[:20],
)
def test_a_bad_path_is_refused_everywhere(path):
    for operation in (create(path), write(path, content=""), update("run.sh", "", move_to=path)):
        assert [report.state for report in run(TREE, operation).reports] == ["failed"]


def test_paths_that_only_resemble_bad_ones_are_taken():
    paths = [".gitignore", ".github/x", "a..b", "git~10", "a" * 255]
    assert list(run({}, map(create, paths)).changes) == paths


def test_every_bad_call_is_reported_and_dependants_are_skipped():
    batch = [update("twins", "-z"), create("new"), delete("twins"), create("twins/x"), delete("nope")]
    reports = run(TREE, batch).reports
    assert [report.state for report in reports] == ["failed", "applied", "skipped", "skipped", "failed"]
    assert "call_1" in reports[2].text


@pytest.mark.parametrize(
    ("diff", "options", "after", "note"),
    [
        ("-    x\n+    z", {"ambiguous": "first"}, TWINS.replace("x", "z", 1), "also matches at line 7"),
        (" class A:\n@@\n-    x\n+    z", {}, TWINS.replace("x", "z", 1), "also matches at line 7"),
        ("     y\n-class B:  \n+class C:\n  def f():", {}, TWINS.replace("B", "C"), "ignoring indentation"),
        ("@@ def f\n   def f():\n-    x", {}, TWINS.removesuffix("    x\n    y\n") + "    y\n", "anchor, at line 2"),
        ("+top", {}, "top\n" + TWINS, "went to line 1"),
        ("@@ class A\n-    x\n@@ class A\n@@ def f\n-    y\n class B:", {}, TWINS.replace("    x\n    y\n", "", 1), ""),
    ],
)
def test_placement_and_its_note(diff, options, after, note):
    resolution = run(TREE, update("twins", diff), **options)
    assert resolution.changes["twins"].data.decode() == after
    assert note in resolution.reports[0].text


def test_a_bare_addition_in_an_envelope_goes_to_the_end_and_leaves_the_cursor():
    resolution = run({"f": "a\nb"}, envelope("*** Update File: f\n+z\n@@\n-b\n+c\n"))
    assert resolution.changes["f"].data == b"a\nc\nz"


def test_a_bom_sent_back_is_not_doubled():
    assert run({"f": "\ufeffa\n"}, update("f", "-\ufeffa\n+\ufeffb")).changes["f"].data == "\ufeffb\n".encode()


def test_a_batch_with_no_net_effect_applies_and_changes_nothing():
    batch = [create("d/x"), delete("d/x"), update("run.sh", "-go\n+go"), write("twins", content=TWINS)]
    resolution = run(TREE, batch)
    assert (resolution.ok, resolution.changes) == (True, {})
    assert "changes nothing" in resolution.reports[2].text


def test_files_and_folders_trade_places():
    batch = [delete("src/shop.py"), create("src"), update("run.sh", "", move_to="run.sh/main")]
    assert run(TREE, batch).changes == {
        "src/shop.py": None,
        "src": File(REGULAR, b"new\n"),
        "run.sh": None,
        "run.sh/main": TREE["run.sh"],
    }


def test_whole_file_writes():
    batch = [write("run.sh", content="a\r\nb"), write("bin", base64="AP8=\n", mode=0o755)]
    changes = run(TREE, batch, may_overwrite=True).changes
    assert changes == {"run.sh": File(EXECUTABLE, b"a\r\nb"), "bin": File(EXECUTABLE, b"\0\xff")}


def test_thousands_of_hunks_and_operations():
    diff = "".join(f"@@ def f{n}\n-  pass \n+  go\n" for n in range(2000))
    before = "".join(f"def f{n}():\n  pass\n" for n in range(2000))
    resolution = run({"f": before}, [update("f", diff), *(create(f"d/{n}") for n in range(10_000))])
    assert resolution.changes["f"].data.decode() == before.replace("pass", "go")
    assert len(resolution.changes) == 10_001
    assert len(resolution.reports[0].text) < 2000


def test_error_texts_are_bounded():
    patch = envelope(*(f"*** Update File: {n}\n-{'x' * 5000}y\n" for n in range(100)))
    (report,) = run({str(n): "x" * 5000 + "\n" for n in range(100)}, patch).reports
    assert len(report.text) < 10_000
    assert report.text.endswith("and 90 more files.")
