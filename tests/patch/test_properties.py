from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from patchkiln.patch import levels, search, sieve
from patchkiln.patch.levels import Level
from patchkiln.patch.lines import Lines
from patchkiln.patch.occurrences import NOWHERE, first_and_last
from tests.patch.support import MemoryTree, run, update
from tests.patch.v4a_writer import write_batch, write_diff

LINES = ["", " ", "a", "a ", "\ta", "b", "+a", "-b", "@@", "*** End Patch", "\u00e9", "x\ry", "\u2028"]
texts = st.lists(st.sampled_from(LINES), max_size=40).map(lambda lines: "".join(f"{line}\n" for line in lines))
trees = st.dictionaries(st.sampled_from(["a", "b", "d/a", "d/e/f"]), texts.map(str.encode))
DIFF_LINES = ["@@", "@@ a", "@@ b", " a", " b", "-a", "-b", "+c", "", "*** End of File"]
blocks = st.lists(st.sampled_from([b"a\n", b"b\n", b"\n"]), min_size=1, max_size=30).map(b"".join)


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


@settings(max_examples=300)
@given(texts, st.lists(st.sampled_from(DIFF_LINES), max_size=10))
def test_the_index_and_the_scan_agree(text, lines):
    batch = update("f", "\n".join(lines))
    with mock.patch.object(search, "_FEW", 0):
        indexed = run({"f": text}, batch)
    assert indexed == run({"f": text}, batch)


@settings(max_examples=200)
@given(texts, st.lists(st.sampled_from([*DIFF_LINES, "-  a", " e\u0301", "-x\ry!", "-*** End"]), max_size=6))
def test_the_sieve_and_the_folded_file_agree(text, lines):
    batch = update("f", "\n".join(lines))
    with mock.patch.object(sieve, "_MAX_CLUES", 0):
        folded = run({"f": text}, batch)
    assert folded == run({"f": text}, batch)


def test_a_miss_is_explained_without_folding_the_file():
    text = "".join(f"    total = \u201cstep {number}\u201d\n" for number in range(1000))
    with mock.patch.object(Level, "fold", autospec=True, side_effect=Level.fold) as fold:
        (report,) = run({"f": text}, update("f", '@@\n total = "step 500"\n-absent\n')).reports
    assert "Line 502 is the first that differs" in report.text
    assert max(len(call.args[1]) for call in fold.call_args_list) < 1000


@given(st.lists(st.sampled_from([b"a", b"\n", b"\xff", "\u0301".encode(), "\u2014".encode()])).map(b"".join))
def test_folding_by_blocks_is_folding_the_whole(data):
    with mock.patch.object(levels, "_BLOCK", 2):
        by_blocks = levels.plain(data)
    assert by_blocks == levels.plain(data)


@given(st.lists(blocks, max_size=6), blocks)
def test_first_and_last_occurrences(wanted, text):
    lines = text.splitlines(keepends=True)
    for block, span in first_and_last(wanted, text).items():
        starts = [index for index in range(len(lines)) if b"".join(lines[index:]).startswith(block)]
        assert span == ((starts[0], starts[-1]) if starts else NOWHERE)


@given(st.lists(st.sampled_from([0, 1, 1022, 1023, 1024, 3000]), max_size=20))
def test_positions_and_indexes_agree_across_chunks(lengths):
    lines = Lines(b"\n" + b"".join(b"x" * length + b"\n" for length in lengths))
    positions = [sum(lengths[:index]) + index for index in range(len(lengths) + 1)]
    assert [lines.position(index) for index in range(len(positions))] == positions
    assert [lines.index(position) for position in positions] == list(range(len(positions)))
