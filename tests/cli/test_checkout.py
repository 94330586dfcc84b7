"""`patchkiln checkout`, in a real clone, against a queue whose checks are scripted."""

import base64
import os

import pytest
from click.testing import CliRunner

from patchkiln.cli import main
from patchkiln.queue.store import key
from tests.cluster import create, update
from tests.git.helpers import contents, script
from tests.keys import COMMITTER, make_key, signers
from tests.queue.slots import slots
from tests.rig import rig
from tests.support import commit_files, git, until

__all__ = ["rig", "slots"]

BINARY = bytes(range(256)) * 2000
RENAME_MODE_AND_LINK = """\
diff --git a/b.txt b/moved/b.txt
similarity index 100%
rename from b.txt
rename to moved/b.txt
diff --git a/a.txt b/a.txt
old mode 100644
new mode 100755
diff --git a/link b/link
new file mode 120000
--- /dev/null
+++ b/link
@@ -0,0 +1 @@
+a.txt
\\ No newline at end of file
"""


@pytest.fixture
def clone(rig, slots, monkeypatch):
    slots.add()
    git(rig.folder, "clone", "-q", f"file://{rig.repo}", "clone")
    monkeypatch.chdir(rig.folder / "clone")
    monkeypatch.setenv("PATCHKILN_REDIS_URL", rig.store.url)
    monkeypatch.delenv("PATCHKILN_URL", raising=False)
    return rig.folder / "clone"


def red(rig, *calls):
    result = rig.submit(create("bad"), *calls).result(30)
    assert result.reason == "checks_failed"
    return result


def checkout(*args):
    done = CliRunner().invoke(main, ["checkout", *args], catch_exceptions=False)
    return done.exit_code, done.output


def files(clone):
    return {path: data for path, data in contents(clone).items() if ".git" not in path.parts}


def test_a_draft_arrives_whole(rig, clone):
    draft = rig.client.draft("shop")
    assert draft.apply(RENAME_MODE_AND_LINK).ok
    assert draft.apply([{"type": "write_file", "path": "é x.bin", "base64": base64.b64encode(BINARY).decode()}]).ok
    assert checkout(draft.id[:8])[0] == 0
    assert (git(clone, "rev-parse", "HEAD"), git(clone, "status", "--porcelain")) == (draft.head, "")
    assert ((clone / "é x.bin").read_bytes(), os.readlink(clone / "link")) == (BINARY, "a.txt")  # noqa: PTH115
    assert os.access(clone / "a.txt", os.X_OK)
    assert ((clone / "moved/b.txt").read_text(), (clone / "b.txt").exists()) == ("b\n", False)
    git(clone, "fsck", "--strict")


def test_a_candidate_keeps_its_id_in_a_clone_that_is_behind(rig, clone):
    start, tip = rig.tip(), commit_files(rig.repo, {"later": "1"})
    job = red(rig)
    assert checkout(job.job_id)[0] == 0
    assert git(clone, "branch", "--show-current") == f"candidate/{job.job_id}"
    assert git(clone, "rev-parse", "HEAD", "HEAD~1", "main", "origin/main").split() == [
        job.candidate,
        tip,
        start,
        start,
    ]


def test_only_a_commit_that_is_on_a_branch_comes_with_its_signature(rig, clone):
    signing_key = make_key(rig.folder / "key")
    rig.configure(url=f"file://{rig.repo}", committer=COMMITTER, signing_key=signing_key)
    landed = rig.submit(create("x")).result(30)
    assert checkout(landed.job_id)[0] == 0
    assert (git(clone, "rev-parse", "HEAD"), signers(clone, signing_key, "HEAD^!")) == (rig.tip(), [f"G {COMMITTER}"])

    rejected, draft = red(rig), rig.client.draft("shop")
    assert draft.apply([create("bad")]).ok and draft.apply([create("worse")]).ok
    for job_id, last in ((rejected.job_id, "bad"), (draft.id, "worse"), (draft.id, "worse")):
        status, output = checkout(job_id)
        assert (status, "without its signature" in output, (clone / last).exists()) == (0, True, True)
        assert set(signers(clone, signing_key, f"{landed.commit}..HEAD")) == {f"N {COMMITTER}"}
    stored = git(clone, "cat-file", "--batch-all-objects", "--batch-check=%(objectname)").split()
    assert not {rejected.candidate, draft.head} & set(stored)
    git(clone, "fsck", "--strict")


def test_a_landed_job_in_a_shallow_clone_of_a_shallow_repository(rig, clone, monkeypatch):
    commit_files(rig.repo, {"later": "1"})
    for name, options in (("served.git", ["--bare"]), ("shallow", [])):
        git(rig.folder, "clone", "-q", "--depth=1", *options, f"file://{rig.repo}", name)
    rig.configure(url=rig.folder / "served.git")
    job = rig.submit(create("x")).result(30)
    rig.redis.delete(*rig.redis.keys(key("candidate", "*")))
    monkeypatch.chdir(rig.folder / "shallow")
    assert checkout(job.job_id, "--branch", "mine")[0] == 0
    assert git(".", "rev-parse", "mine") == job.commit


@pytest.mark.parametrize("work", ["edited", "staged", "untracked", "ignored", "detached"])
def test_work_that_is_in_the_way_stays(rig, clone, work):
    job = red(rig, update("a.txt", "one", "uno"))
    (clone / ("bad" if work in ("untracked", "ignored") else "a.txt")).write_text("mine\n")
    if work == "staged":
        git(clone, "add", "a.txt")
    elif work == "ignored":
        (clone / ".git/info/exclude").write_text("bad\n")
    elif work == "detached":
        git(clone, "switch", "-q", "--detach")
        git(clone, "commit", "-qam", "Mine")
    before = files(clone), git(clone, "status", "--porcelain=2", "--branch")
    status, output = checkout(job.job_id)
    assert (status, "Your work tree stays as it was." in output) == (1, True)
    assert (files(clone), git(clone, "status", "--porcelain=2", "--branch")) == before
    assert git(clone, "rev-parse", f"candidate/{job.job_id}") == job.candidate


def test_other_edits_come_along_and_a_branch_is_never_moved(rig, clone):
    job = red(rig)
    (clone / "b.txt").write_text("mine\n")
    assert checkout(job.job_id)[0] == 0
    git(clone, "commit", "-qam", "Mine")
    mine = git(clone, "rev-parse", "HEAD")
    git(clone, "switch", "-q", "main")
    status, output = checkout(job.job_id)
    assert (status, "has later commits" in output, git(clone, "rev-parse", "HEAD")) == (0, True, mine)
    status, output = checkout(job.job_id, "--branch", "main")
    assert (status, "lacks the candidate" in output, git(clone, "rev-parse", "main")) == (2, True, rig.tip())


def test_a_hook_that_the_candidate_brings_is_not_run(rig, clone):
    git(clone, "config", "core.hooksPath", "hooks")
    hook = script(rig.folder / "hook", f"touch {rig.folder}/ran").read_text()
    job = red(rig, {"type": "write_file", "path": "hooks/post-checkout", "content": hook, "mode": "755"})
    assert (checkout(job.job_id)[0], (rig.folder / "ran").exists()) == (0, False)
    git(clone, "checkout", "-q", "HEAD")
    assert (rig.folder / "ran").exists()


def test_what_cannot_be_checked_out_is_refused_with_the_cause(rig, clone, monkeypatch):
    def refusal(*args):
        status, output = checkout(*args)
        assert status == 2
        return output

    job = red(rig)
    assert "there is no job" in refusal("0" * 24)
    assert "its calls did not apply" in refusal(rig.submit(update("a.txt", "none", "x")).result(30).job_id)
    assert "not a valid branch name" in refusal(job.job_id, "--branch=--force")
    monkeypatch.chdir(rig.folder)
    assert "run this in a clone of shop" in refusal(job.job_id)
    git(rig.folder, "init", "-q", "unrelated")
    monkeypatch.chdir(rig.folder / "unrelated")
    assert "Is it a clone of shop?" in refusal(job.job_id)


def test_a_job_still_lands_after_a_review_in_the_clone_that_the_worker_serves(rig, clone):
    rig.configure(url=clone)
    job = rig.submit(create("x"), branch=None, require_approval=True)
    candidate = until(lambda: job.status().approval).candidate
    assert checkout(job.id)[0] == 0
    job.approve(candidate)
    assert job.result(30).commit == git(clone, "rev-parse", f"patchkiln/{job.id}") == candidate
