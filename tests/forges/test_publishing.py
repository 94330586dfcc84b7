"""Red work for a person."""

import pytest

from patchkiln import WrongState
from patchkiln.errors import NotAllowed
from patchkiln.intake import read_batch
from patchkiln.jobs.request import JobRequest, PublishOptions
from patchkiln.queue.store import key
from patchkiln.queue.tokens import Tokens
from patchkiln.server.caller import Caller
from tests.cluster import create, update
from tests.forges.conftest import SITE, done, over_https
from tests.rig import FILES
from tests.support import commit_files, git

WORKFLOW = ".github/workflows/ci.yml"
REMOVE_BAD = {"type": "delete_file", "path": "bad"}


def rejected(rig, *calls, **options):
    job = rig.submit(*calls, **options)
    assert done(rig, job).status == "rejected"
    return job


def publish(rig, job, **options):
    return done(rig, job.publish(wait=False, **options))


def failed_branches(rig):
    return git(rig.repo, "for-each-ref", "--format=%(refname:short)", "refs/heads/patchkiln/failed").split()


def test_it_gets_failing_statuses_and_a_draft_pull_request(rig, forge):
    git(rig.repo, "branch", "bot/release", "main")
    job = rejected(rig, create("bad"), branch="bot/release", message="Try it")
    first, again = (publish(rig, job, pull_request={"draft": False}) for _ in range(2))
    [pull], candidate = forge.pulls, job.status().candidate
    for result in (first, again):
        assert (result.status, result.commit, result.pull_request.number) == ("committed", candidate, 1)
    assert (first.branch, rig.tip(first.branch)) == (f"patchkiln/failed/{job.id}", candidate)
    assert (pull.into, pull.title, pull.draft) == ("bot/release", "Try it", True) and "Check test failed" in pull.body
    assert forge.statuses == {candidate: {"patchkiln/test": (False, "Failed", f"{SITE}/jobs/{job.id}")}}
    assert (job.status().status, len(rig.checks.seen), rig.leftovers()) == ("rejected", 1, [])


def test_it_is_red_even_if_no_check_failed(rig, github):
    over_https(rig, github)
    result = publish(rig, rejected(rig, create("x"), must_pass=["test_x"]))
    assert {name: passed for name, (passed, *_) in github.statuses[result.commit].items()} == {
        "patchkiln/test": True,
        "patchkiln": False,
    }
    assert github.pulls == []


def test_only_a_rejected_candidate_can_be_published(rig):
    landed, no_candidate = rig.submit(create("x")), rig.submit(update("a.txt", "absent", "y"))
    denied = rig.submit(create(WORKFLOW))
    rig.drain()
    denied.deny(denied.status().candidate)
    for job, cause in ((landed, "is committed"), (no_candidate, "no candidate"), (denied, "approval")):
        with pytest.raises(WrongState, match=cause):
            job.publish()


def test_the_candidate_is_kept_for_as_long_as_its_job(rig):
    rig.configure(ttl=86_400_000)
    commit = publish(rig, rejected(rig, create("bad"))).commit
    assert rig.redis.ttl(key("candidate", "shop", commit)) > 80_000


def test_no_job_can_make_the_branch_that_would_block_all_publishing(rig):
    assert done(rig, rig.submit(create("x"), branch="patchkiln/failed")).reason == "policy"


def test_path_rules_apply(rig):
    rig.configure(allowed_paths=["*.txt"])
    result = publish(rig, rejected(rig, create("secret")))
    assert (result.reason, failed_branches(rig)) == ("policy", [])


def test_a_dry_run_cannot_choose_laxer_rules(rig):
    git(rig.repo, "branch", "old", "main")
    commit_files(rig.repo, {"patchkiln.toml": f'allowed_paths = ["*.txt"]\n{FILES["patchkiln.toml"]}'})
    job = rejected(rig, create("bad"), branch="old", dry_run=True)
    assert (job.status().reason, publish(rig, job).reason) == ("checks_failed", "policy")


@pytest.mark.parametrize(("calls", "options"), [([create(WORKFLOW)], {}), ([], {"require_approval": True})])
def test_approvals_apply(rig, calls, options):
    job = rejected(rig, create("bad"), *calls, **options)
    publishing = job.publish(wait=False)
    rig.drain()
    assert (publishing.status().status, failed_branches(rig)) == ("awaiting_approval", [])
    rig.redis.delete(key("job", job.id))  # its result expires while the person thinks
    publishing.approve(publishing.status().approval.candidate)
    rig.drain("second")
    assert failed_branches(rig) == [publishing.status().branch]


def test_nobody_approves_the_publishing_of_their_own_work(rig):
    tokens, rights = Tokens(rig.store), ["read", "submit", "approve"]
    writer, publisher, third = (
        Caller(rig.client.transport, tokens.find(tokens.create(name, None, ["*"], rights))) for name in "abc"
    )
    job = writer.submit(JobRequest.of(repo="shop", calls=read_batch([create("bad"), create(WORKFLOW)])))
    rig.drain()
    asking = publisher.publish(job.job_id, PublishOptions()).job_id
    rig.drain()
    candidate = third.look(asking).candidate
    for caller in (writer, publisher):
        with pytest.raises(NotAllowed):
            caller.decide(asking, candidate, True, "")
    third.decide(asking, candidate, True, "")


def test_a_branch_that_holds_other_work_is_left_alone(rig):
    job = rejected(rig, create("bad"))
    git(rig.repo, "branch", f"patchkiln/failed/{job.id}", "main")
    assert (publish(rig, job).reason, rig.tip(f"patchkiln/failed/{job.id}")) == ("conflict", rig.tip())


def test_published_work_still_has_to_pass_the_gate(rig):
    job = rejected(rig, create("bad"), create("kept"))
    branch, start = publish(rig, job).branch, rig.tip()
    assert done(rig, rig.submit(REMOVE_BAD, branch=branch)).reason == "policy"

    commit_files(rig.repo, {"theirs": "1"}, branch)
    for base in (job.status().candidate, branch):
        result = done(rig, rig.submit(REMOVE_BAD, base=base, branch=None))
        assert rig.tip(f"{result.commit}^") == start and "kept" in rig.files(result.commit)
    assert done(rig, rig.submit(REMOVE_BAD, base=branch)).ok and rig.files() == {"kept", "theirs"}
