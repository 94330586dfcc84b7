import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from patchkiln.errors import BadRequest, Fault
from patchkiln.git.commit import Candidate, Signature
from patchkiln.tree import EXECUTABLE, LINK, REGULAR, SUBMODULE, File
from tests.git.helpers import FILES, candidate, contents, propose
from tests.support import commit_files, git

# Names on both sides of "/" in byte order, where git's sorting of folders matters.
paths = st.lists(st.sampled_from(["a", "a.b", "a0", "a b", "é"]), min_size=1, max_size=3).map("/".join)
files = st.builds(File, st.sampled_from([REGULAR, EXECUTABLE, LINK]), st.sampled_from([b"x", b"y"]))
layouts = st.dictionaries(paths, files | st.just(File(SUBMODULE, b"1" * 40)), max_size=8).map(
    lambda layout: {path: file for path, file in layout.items() if not any(p.startswith(f"{path}/") for p in layout)}
)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(before=layouts, after=layouts)
def test_any_tree_becomes_any_other_as_git_would_write_it(shop, tmp_path, before, after):
    _, old = propose(shop, dict.fromkeys(FILES) | before)
    changes = {path: after.get(path) for path in before | after if before.get(path) != after.get(path)}
    new = shop.write(candidate(old, changes))
    assert shop.changes(old, new) == changes

    def oid(file):
        return file.data if file.mode == SUBMODULE else shop.git("hash-object", "--stdin", input=file.data).strip()

    index = {"GIT_INDEX_FILE": str(tmp_path / "index")}
    listing = b"".join(b"%o %s\t%s\0" % (file.mode, oid(file), path.encode()) for path, file in after.items())
    shop.git("read-tree", "--empty", env=index)
    shop.git("update-index", "-z", "--index-info", input=listing, env=index)
    assert shop.git("write-tree", env=index).decode().strip() == shop.tree_id(new)


def test_a_stored_candidate_gives_the_same_commit_elsewhere_and_touches_nothing(bare, shop, open_repository):
    before = contents(bare)
    proposal = candidate(
        shop.tip("main"), {"lib/a.py": None, "é/\udce9": "1\n2", "empty": "", "x": File(LINK, b"\0\n")}
    )
    restored = Candidate.from_bytes(proposal.to_bytes())
    assert restored == proposal
    assert open_repository(bare, "elsewhere").write(restored) == shop.write(proposal)
    assert contents(bare) == before
    with pytest.raises(Fault, match="format"):
        Candidate.from_bytes(proposal.to_bytes().replace(b'"format": 1', b'"format": 3'))


def test_a_message_and_author_stay_text(shop):
    parent = shop.tip("main")
    author = Signature("Eve> 1 +0000\nparent " + "1" * 40, "<e\0ve@example.com>\n", 5)
    commit = shop.write(candidate(parent, {"x": "1"}, "parent 2\0\n\n$(id) \ud800é", author))
    shown = shop.git("log", "-1", "--format=%P|%an|%ae|%at|%B", commit).decode()
    assert shown == f"{parent}|Eve 1 +0000parent {'1' * 40}|eve@example.com|5|parent 2\n\n$(id) ?é\n\n"
    shop.git("fsck", "--strict")


@pytest.mark.parametrize(
    "files",
    [{path: "x"} for path in (".git/x", "a/.GIT/x", "git~1/x", "../x", "/x", "a//b", "a\0b", "lib", "README.md/x")]
    + [{"lib": "x", "lib/a.py": None}, {"new": "x", "new/a": "x"}, {"x": File(0o644, b"")}],
)
def test_a_harmful_or_impossible_tree_is_refused(shop, files):
    with pytest.raises(BadRequest):
        propose(shop, files)


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(before=st.dictionaries(st.integers(0, 200), st.integers(1, 2), max_size=9), gaps=st.sets(st.integers(0, 200)))
def test_wide_folders_compare_exactly(shop, before, gaps):
    plain = dict.fromkeys(range(200), 1)
    old = {f"f{name}": File(SUBMODULE, b"%d" % version * 40) for name, version in (plain | before).items()}
    new = {f"f{name}": File(SUBMODULE, b"1" * 40) for name in plain if name not in gaps}
    _, first = propose(shop, old)
    _, second = propose(shop, dict.fromkeys(old) | new, first)
    assert shop.changes(first, second) == {path: new.get(path) for path in old | new if old.get(path) != new.get(path)}


def test_no_path_is_taken_for_the_end_of_gits_answer(shop):
    paths = ["a\nend\nb", "end", "end\n", "end\nend\n"]
    assert list(shop.compare(*propose(shop, dict.fromkeys(paths, "x")))) == paths


def test_a_submodule_that_gitmodules_ignores_still_counts_as_changed(bare, shop):
    commit_files(bare, {".gitmodules": '[submodule "m"]\npath = m\nurl = ../m\nignore = all\n'})
    assert list(shop.compare(*propose(shop, {"m": File(SUBMODULE, b"1" * 40)}))) == ["m"]


def test_a_candidates_id_never_changes(shop):
    """Stored jobs and drafts name it."""
    assert propose(shop, {"lib/a.py": None, "new/é": "1"})[1] == "40407a76733f2bc533a4aa814142f18bf710a5d9"


def test_a_very_deep_path_needs_no_recursion(shop):
    path = "d/" * 1500 + "file"
    assert list(shop.compare(*propose(shop, {path: "x"}))) == [path]


def test_only_our_own_commits_count_as_made_by_patchkiln(bare, shop):
    start, first = propose(shop)
    _, second = propose(shop, {"x": "1"}, first)
    assert shop.others_work(second, [start], None) is None
    assert "No trailer" in shop.others_work(shop.write(candidate(second, {"x": "2"}, "No trailer")), [start], None)

    shop.land("bot", None, second)
    amended = commit_files(bare, {"x": "3"}, branch="bot", message="Mine\n\nPatchkiln-Job: job1\n")
    _, above = propose(shop, {"x": "4"}, amended)
    assert git(bare, "rev-list", "--count", "bot") == "4"
    assert amended[:12] in shop.others_work(above, [start], None)
    assert shop.others_work(above, [amended], None) is None
