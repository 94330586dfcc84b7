"""The parts that both backends use."""

import shutil

from hypothesis import given
from hypothesis import strategies as st

from patchkiln_sandbox.output import Output
from patchkiln_sandbox.owner import Owner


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


def test_owners_live_until_they_close(tmp_path):
    first, second = Owner(tmp_path), Owner(tmp_path)
    assert first.living() == {first.id, second.id}
    second.close()
    assert first.living() == {first.id}
    first.close()


def test_an_installation_outlives_its_folder(tmp_path):
    before, other = Owner(tmp_path / "data"), Owner(tmp_path / "other")
    shutil.rmtree(tmp_path / "data")
    after = Owner(tmp_path / "data")
    before.renew()
    assert before.installation == after.installation != other.installation
    assert after.living() == {before.id, after.id}
    for owner in (before, other, after):
        owner.close()
