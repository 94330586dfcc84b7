from hypothesis import given, settings
from hypothesis import strategies as st

from tests.patch.support import MemoryTree, run, update
from tests.patch.v4a_writer import write_batch, write_diff

LINES = ["", " ", "a", "a ", "\ta", "b", "+a", "-b", "@@", "*** End Patch", "\u00e9", "x\ry", "\u2028"]
texts = st.lists(st.sampled_from(LINES), max_size=40).map(lambda lines: "".join(f"{line}\n" for line in lines))
trees = st.dictionaries(st.sampled_from(["a", "b", "d/a", "d/e/f"]), texts.map(str.encode))


@given(trees, trees)
def test_a_batch_made_between_two_trees_gives_the_second(old, new):
    new = new | {"always": b"new\n"}
    resolution = run(old, write_batch(old, new))
    assert MemoryTree(old).after(resolution.changes) == MemoryTree(new).files


@settings(max_examples=200)
@given(texts, texts, st.sampled_from(["\n", "\r\n"]), st.sampled_from(["", "\ufeff"]), st.booleans())
def test_a_diff_keeps_the_habits_of_the_file(old, new, line_end, bom, final_newline):
    def saved(text):
        return (bom + text.replace("\n", line_end)).removesuffix("" if final_newline else line_end).encode()

    old, new = f"{old}was\nold\n", f"{new}new\n"
    assert run({"f": saved(old)}, update("f", write_diff(old, new))).changes["f"].data == saved(new)


@given(trees, trees, st.integers(0, 10))
def test_a_rejected_batch_changes_nothing(old, new, place):
    batch = write_batch(old, new)
    batch.insert(place, update("a", "@@\n-absent\n"))
    resolution = run(old, batch)
    assert (resolution.ok, resolution.changes, len(resolution.reports)) == (False, {}, len(batch))
