"""With a signing key, every way to a branch ends in a signed commit, and that commit is the one that was checked."""

import subprocess

import pytest

from patchkiln.cli.diagnosis import diagnose
from patchkiln.errors import ConfigError
from patchkiln.tree import REGULAR, File
from tests.cluster import PATCHKILN, create, update
from tests.keys import COMMITTER, make_key, signers
from tests.rig import FILES
from tests.support import commit_files, git, until

SIGNED = f"G {COMMITTER}"


@pytest.fixture(autouse=True)
def key(rig):
    path = make_key(rig.folder / "key")
    rig.configure(committer=COMMITTER, signing_key="key")
    return path


def test_the_committer_is_the_author_unless_the_caller_names_one(rig, key):
    rig.submit(create("x"))
    rig.submit(create("y"), author="Ada <ada@example.com>")
    rig.drain()
    assert signers(rig.repo, key, "main~2..main") == [SIGNED] * 2
    assert git(rig.repo, "log", "-2", "--format=%ae").split() == ["ada@example.com", "kiln@example.com"]


def test_a_merge_queue_on_several_hosts_lands_what_was_checked_once(rig, key):
    jobs = [rig.submit(create(name)) for name in "xyz"]
    leases = [rig.claim() for _ in jobs]
    rig.checks.during = [lambda: rig.work(leases[1], "second"), lambda: rig.work(leases[2], "third")]
    rig.work(leases[0], "first")
    rig.drain("fourth")
    assert [job.result(0).commit for job in jobs] == rig.checks.seen
    assert signers(rig.repo, key, "main~3..main") == [SIGNED] * 3


def test_a_retry_on_another_host_makes_the_same_commit(rig, key):
    def die():
        raise SystemExit

    job, rig.checks.during = rig.submit(create("x")), [die]
    with pytest.raises(SystemExit):
        rig.work(rig.claim())
    rig.run_out(job)
    until(lambda: rig.drain("second") or job.status().final)
    assert rig.checks.seen == [rig.tip()] * 2
    assert signers(rig.repo, key, "main^!") == [SIGNED]


def test_a_fixed_change_that_is_replayed_on_a_moved_branch(rig, key):
    commit_files(rig.repo, {"patchkiln.toml": 'fix = ["true"]\n' + FILES["patchkiln.toml"]})
    rig.checks.fix = lambda request: {"fixed": File(REGULAR, b"1\n")}
    rig.checks.during = [lambda: commit_files(rig.repo, {"theirs": "1"})]
    job = rig.submit(update("a.txt", "one", "uno"))
    rig.drain()
    assert (job.result(0).commit, rig.files()) == (rig.checks.seen[1], {"fixed", "theirs"})
    assert signers(rig.repo, key, "main^!") == [SIGNED]


def test_a_draft_that_was_checked_ahead_and_in_a_shard(rig, slots, key):
    rebuilt = []
    slots.checks.before_check = lambda request: request.other_slots.run(b"", rebuilt.append, request.interrupt)
    slots.checks.run_shard = lambda request, _, send: send(request.repository.git("rev-parse", request.candidate))
    slots.add(2)
    draft = rig.client.draft("shop")
    draft.apply([create("x"), create("y")])
    until(lambda: slots.checks.seen)
    result = draft.land(branch="main", timeout=30)
    assert (result.commit, len(slots.checks.seen)) == (rig.tip(), 1)
    assert rebuilt == [f"{slots.checks.seen[0]}\n".encode()]
    assert signers(rig.repo, key, "main^!") == [SIGNED]


@pytest.mark.parametrize("before", [{}, {"committer": COMMITTER}, {"committer": COMMITTER, "signing_key": "old"}])
def test_a_job_that_waited_while_the_key_was_set_is_signed_and_checked_again(rig, key, before):
    make_key(rig.folder / "old")
    rig.configure(**before)
    job = rig.submit(create("x"), require_approval=True)
    rig.drain()
    rig.configure(committer=COMMITTER, signing_key="key")
    job.approve(job.status().approval.candidate)
    rig.drain()
    assert rig.checks.seen[0] != rig.checks.seen[1] == job.result(0).commit
    assert signers(rig.repo, key, "main^!") == [SIGNED]


def test_a_key_that_goes_missing_ends_the_job_and_lands_nothing(rig, slots, key):
    start = rig.tip()
    key.unlink()
    slots.add()
    result = rig.submit(create("x")).result(30)
    assert (result.status, result.attempts, rig.tip()) == ("error", 1, start)
    assert f"The signing_key {key} cannot be read" in result.summary


def test_a_worker_does_not_start_with_a_bad_key_and_doctor_says_why(rig, key):
    def finding():
        config = rig.config.model_copy(update={"redis_url": rig.store.url})
        return next(found for what, *found in diagnose(config, ["shop"]) if what == "shop: signing")

    assert finding()[0]
    assert finding()[1].endswith(", for kiln@example.com")
    key.with_suffix(".pub").replace(key)
    assert finding() == [
        False,
        f"The signing_key {key} is a public key. Name the private one, which has no .pub at the end.",
    ]
    file = rig.folder / "worker.toml"
    file.write_text(f'redis_url = "{rig.store.url}"\n{file.read_text()}')
    done = subprocess.run([*PATCHKILN, "worker", "--config", file], capture_output=True, text=True, timeout=60)
    assert (done.returncode, f"repos.shop: {finding()[1]}" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    "committer", ["Kiln", "<a@b>", "Kiln <>", "Kiln\nparent x <a@b>", "A <a@b> <c@d>", ["A", "a@b"]]
)
def test_a_committer_is_a_name_and_an_email(rig, committer):
    with pytest.raises(ConfigError, match=r'committer.*should look like "Name <email>"'):
        rig.configure(committer=committer)
