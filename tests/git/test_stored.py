import random

import pytest
from hypothesis import HealthCheck, given, settings

from patchkiln.errors import Fault
from patchkiln.git.stored import StoredCandidate
from tests.git.helpers import FILES, candidate, propose
from tests.git.test_writing import layouts

# Random, so that only a delta can make it small.
LINES = [random.Random(number).randbytes(24).hex() + "\n" for number in range(20_000)]
TEXT = "".join(LINES)
EDITED = "".join(["first\n", *LINES[1:9000], "middle\n", *LINES[9000:-1]])


def round_trip(repository, proposal):
    data = StoredCandidate.pack(proposal, repository.tree(proposal.parent)).to_bytes()
    stored = StoredCandidate(data)
    assert (stored.parent, stored.message) == (proposal.parent, proposal.message)
    assert stored.unpack(repository.tree(proposal.parent)) == proposal
    return data


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(before=layouts, after=layouts)
def test_any_change_comes_back_as_it_was(shop, before, after):
    _, old = propose(shop, dict.fromkeys(FILES) | before)
    changes = {path: after.get(path) for path in before | after if before.get(path) != after.get(path)}
    round_trip(shop, candidate(old, changes))


@pytest.mark.parametrize(
    ("old", "changes"),
    [
        (TEXT, {"big": EDITED}),
        (TEXT, {"big": None, "moved/\udce9": EDITED}),
        (TEXT, {"big": "".join(LINES[10_000:] + LINES[:10_000])}),
        (TEXT.replace("\n", ";"), {"big": EDITED.replace("\n", ";")}),
    ],
    ids=["edited", "renamed", "reordered", "one line"],
)
def test_a_small_edit_of_a_large_file_is_small(shop, old, changes):
    _, parent = propose(shop, {"big": old})
    assert len(round_trip(shop, candidate(parent, changes))) < 1000


def test_whole_files_are_still_read_and_a_later_format_is_refused(shop):
    proposal = candidate(shop.tip("main"), {"lib/a.py": "a = 3\n", "README.md": None})
    assert StoredCandidate(proposal.to_bytes()).unpack(shop.tree(proposal.parent)) == proposal
    with pytest.raises(Fault, match="up to format 3, not 4"):
        StoredCandidate(round_trip(shop, proposal).replace(b'"format": 3', b'"format": 4')).unpack(None)
