import os
import signal

import pytest

from patchkiln.git.refs import Landed, Refused
from patchkiln.tree import EXECUTABLE, File
from tests.git.helpers import FILES, assert_sound, contents, propose, script
from tests.support import git, make_repo


@pytest.fixture
def work(tmp_path):
    return make_repo(tmp_path / "work", FILES | {".gitignore": "*.env\nbuild\n"}, bare=False)


def state(work):
    files = {path: data for path, data in contents(work).items() if ".git" not in path.parts}
    return files, git(work, "ls-files", "--stage"), git(work, "for-each-ref")


def test_a_worker_never_lands_on_a_checked_out_branch(work, tmp_path, open_repository):
    git(work, "worktree", "add", "-q", "-b", "linked", tmp_path / "linked")
    git(work, "symbolic-ref", "refs/heads/alias", "refs/heads/main")
    for path in (work, work / ".git", tmp_path / "linked"):
        shop = open_repository(path)
        old, commit = propose(shop)
        for branch, tip in [("main", old), ("linked", old), ("alias", old), ("MAIN", None)]:
            assert shop.checked_out(branch)
            assert isinstance(shop.land(branch, tip, commit), Refused)
    assert not shop.checked_out("free")
    assert shop.land("free", None, commit) == Landed()
    assert git(work, "status", "--porcelain") == ""


def test_a_bare_repository_has_only_its_linked_trees(bare, tmp_path, open_repository):
    git(bare, "worktree", "add", "-q", "-b", "linked", tmp_path / "linked")
    for path in (bare, tmp_path / "linked"):
        shop = open_repository(path, owns_work_tree=True)
        assert (shop.checked_out("linked"), shop.checked_out("main")) == (True, False)
    assert shop.default_branch() == "linked"
    assert shop.land("linked", *propose(shop)) == Landed()
    assert (tmp_path / "linked/lib/a.py").read_text() == "a = 2\n"


def test_a_branch_that_is_being_rebased_is_held(work, open_repository):
    git(work, "-c", "sequence.editor=sed -i s/^pick/edit/", "rebase", "-q", "-i", "--root")
    shop = open_repository(work, owns_work_tree=True)
    assert shop.checked_out("main")
    assert isinstance(shop.land("main", *propose(shop)), Refused)


def test_the_users_own_hand_moves_the_files_and_keeps_their_work(work, tmp_path, open_repository):
    trap = f"touch {tmp_path}/sprung"
    (work / "README.md").write_text("unstaged\n")
    (work / "staged").write_text("staged\n")
    git(work, "add", "staged")
    os.utime(work / "lib/a.py", (0, 0))
    git(work, "config", "core.fsmonitor", str(script(tmp_path / "monitor", trap)))
    for hook in ("post-merge", "post-checkout", "post-index-change", "reference-transaction"):
        script(work / ".git/hooks" / hook, trap)

    shop = open_repository(work, owns_work_tree=True)
    files = {"lib/a.py": File(EXECUTABLE, b"new\n"), "docs/poem.txt": None, "docs": "now a file"}
    old, commit = propose(shop, files | {"lib/b.py": None, "lib/b.py/x": "now a folder"})
    assert shop.land("main", old, commit) == Landed()
    assert not (tmp_path / "sprung").exists()
    assert git(work, "rev-parse", "HEAD") == commit
    assert git(work, "status", "--porcelain") == "M README.md\nA  staged"
    assert (work / "lib/a.py").read_text() == "new\n"
    assert_sound(work)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("lib/a.py", {"lib/a.py": "x"}),
        ("lib/a.py", {"lib/a.py": None}),
        ("new", {"new": "x"}),
        ("secret.env", {"secret.env": "x"}),
        ("build", {"build/x": "x"}),
        ("build/x", {"build": "x"}),
        ("docs/secret.env", {"docs/poem.txt": None, "docs": "x"}),
        (".git/index.lock", {}),
        (".git/MERGE_HEAD", {}),
    ],
)
def test_work_that_is_in_the_way_refuses_the_landing(work, open_repository, theirs, ours):
    (work / theirs).parent.mkdir(exist_ok=True)
    (work / theirs).write_text("precious\n")
    before = state(work)
    shop = open_repository(work, owns_work_tree=True)
    assert isinstance(shop.land("main", *propose(shop, ours | {"README.md": "changed"})), Refused)
    assert state(work) == before
    assert (work / theirs).read_text() == "precious\n"


def use_filter(work, command):
    (work / ".git/info").mkdir(exist_ok=True)
    (work / ".git/info/attributes").write_text("z.bin filter=mine\n")
    for key, value in {"smudge": command, "clean": "cat", "required": "true"}.items():
        git(work, "config", f"filter.mine.{key}", value)


def test_a_failure_half_way_puts_the_files_back(work, open_repository):
    use_filter(work, "false")
    before = state(work)
    shop = open_repository(work, owns_work_tree=True)
    files = {"README.md": "changed", "docs/poem.txt": None, "new/x": "1", "z.bin": "1"}
    assert "z.bin" in shop.land("main", *propose(shop, files)).message
    assert state(work) == before
    assert not (work / "new").exists()
    assert_sound(work)


def test_ctrl_c_waits_until_the_branch_and_files_agree(work, open_repository):
    use_filter(work, f"kill -INT {os.getpid()}; cat")
    shop = open_repository(work, owns_work_tree=True)
    old, commit = propose(shop, {"z.bin": "1"})
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        shop.land("main", old, commit)
    signal.signal(signal.SIGINT, handler)
    assert (git(work, "rev-parse", "HEAD"), git(work, "status", "--porcelain")) == (commit, "")
    assert_sound(work)


def test_uncommitted_changes_are_found_without_writing(work, shop, open_repository):
    (work / "lib/a.py").write_text("edited\n")
    (work / "README.md").unlink()
    (work / "build").mkdir()
    for name in ("lib/[new].py", "build/out"):
        (work / name).write_text("1")
    before = contents(work)
    changed = ["lib/a.py", "README.md", "lib/[new].py", "build/out"]
    assert open_repository(work).uncommitted([*changed, "lib/b.py", "lib/*", "../x", "nowhere"]) == changed
    assert contents(work) == before
    assert shop.uncommitted(changed) == []
