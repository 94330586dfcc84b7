"""Keeping a command's output within a limit."""

from hypothesis import given
from hypothesis import strategies as st

from patchkiln_sandbox.output import Output


@given(st.lists(st.text("abc\n", max_size=30)), st.integers(0, 50))
def test_output_does_not_depend_on_how_it_arrives(chunks, limit):
    live = []
    output = Output(limit, live.append)
    for chunk in chunks:
        output.add(chunk.encode())
    whole = "".join(chunks)
    cut = len(whole) - limit
    head, tail = whole[: limit // 2], whole[limit // 2 + cut :]
    assert output.text() == (f"{head}\n[... {cut:,} bytes cut ...]\n{tail}" if cut > 0 else whole)
    assert b"".join(live).decode() == whole[:limit]
