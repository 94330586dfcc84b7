"""Keeping a command's output within a limit."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchkiln_sandbox.api import Messages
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


@pytest.mark.parametrize("seed", range(50))
def test_messages_leave_the_log_wherever_the_chunks_end(seed):
    rng, mark = random.Random(seed), b"\x1emark "
    texts = [rng.choice([b"..", b"\x1e", b"\x1emar", b"line\n", b""]) + b"." for _ in range(20)]
    sent = [b"message %d" % number for number in range(20)]
    stream = b"".join(text + mark + message + b"\n" for text, message in zip(texts, sent, strict=True))
    received, live = [], []
    output = Output(1 << 20, live.append, Messages(mark, received.append))
    while stream:
        size = rng.randint(1, 30)
        output.add(stream[:size])
        stream = stream[size:]

    assert received == sent
    assert output.text().encode() == b"".join(live) == b"".join(texts)
