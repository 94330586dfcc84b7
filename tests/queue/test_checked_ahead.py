import pytest

from patchkiln.errors import Fault
from patchkiln.gate.assessing import CheckRun
from patchkiln.gate.verdict import CheckRuns, Verdict
from patchkiln.queue.store import key
from patchkiln.results import CheckResult, Event
from patchkiln.tree import REGULAR, File
from tests.cluster import create, update
from tests.rig import FILES
from tests.support import commit_files, git, until

POLICY = FILES["patchkiln.toml"]


@pytest.fixture(autouse=True)
def one_slot(slots):
    slots.add()


def edited(rig, *names, **options):
    draft = rig.client.draft("shop", **options)
    assert draft.apply([create(name) for name in names]).status == "staged"
    return draft


def state_of(rig, draft):
    task = rig.redis.hget(key("draft", draft.id), "ahead")
    return task and rig.redis.hget(key("task", task.decode()), "state")


def checked_ahead(rig, *names):
    draft = edited(rig, *names)
    until(lambda: state_of(rig, draft) in (b"passed", b"ended"))
    return draft


def held_ahead(rig, slots, *names, **options):
    draft = edited(rig, "hold", *names, **options)
    until(lambda: slots.checks.held)
    return draft


def logs(rig, job):
    return [event.data["text"] for event in rig.client.transport.events(job.id, "0", 0) if event.type == "log"]


def test_a_pass_serves_check_and_land_while_the_only_slot_is_busy(rig, slots):
    draft = checked_ahead(rig, "x")
    other = rig.submit(create("hold"), branch="bot/other")
    until(lambda: slots.checks.held)
    checked, landed = draft.check(timeout=30), draft.land(branch="main", timeout=30)
    assert (checked.status, landed.status, rig.files()) == ("verified", "committed", {"x"})
    assert [check.reused for check in checked.checks + landed.checks] == [True, True]
    assert len(slots.checks.seen) == 1
    slots.checks.release()
    assert other.result(30).ok
    assert slots.task_keys() == rig.leftovers() == []
    assert len(rig.client.jobs()) == 5  # open, apply, check, land, and the other job


def test_a_failure_is_used_once(rig, slots):
    draft = checked_ahead(rig, "bad")
    first, second = draft.check(timeout=30), draft.check(timeout=30)
    assert [(one.reason, one.checks[0].reused) for one in (first, second)] == [
        ("checks_failed", True),
        ("checks_failed", False),
    ]
    assert (len(slots.checks.seen), slots.task_keys()) == (2, [])


def test_a_result_is_kept_for_ten_minutes_and_no_longer_than_its_draft(rig, slots):
    for ttl, most in [(3600, 600), (30, 30)]:
        draft = edited(rig, "bad", ttl=ttl)
        until(lambda draft=draft: state_of(rig, draft) == b"ended")
        assert [most - 20 < rig.redis.ttl(name) <= most for name in slots.task_keys()] == [True, True]
        draft.undo()


@pytest.mark.parametrize("step", ["check", "land"])
def test_a_run_under_way_is_joined_with_its_events_and_then_keeps_its_slot(rig, slots, step):
    draft = held_ahead(rig, slots)
    job = getattr(draft, step)(wait=False)
    assert until(lambda: logs(rig, job)) == ["begun"]
    other = rig.submit(create("y"), branch="bot/other")
    slots.checks.release()
    result = job.result(30)
    assert (result.ok, result.checks[0].reused, result.attempts, logs(rig, job)) == (True, False, 1, ["begun"])
    assert other.result(30).ok
    assert len(slots.checks.seen) == 2


def test_a_joined_run_outlives_the_next_edit(rig, slots):
    draft = held_ahead(rig, slots)
    job, [run] = draft.check(wait=False), slots.checks.held
    draft.undo()
    run.set()
    assert (job.result(30).status, len(slots.checks.seen), slots.task_keys()) == ("verified", 1, [])


def test_cancelling_a_joined_job_ends_the_run(rig, slots):
    job = held_ahead(rig, slots).check(wait=False)
    assert job.cancel().status == "cancelled"
    until(lambda: not slots.checks.held and not slots.task_keys())


def test_it_yields_to_a_job_only_when_no_other_slot_is_idle(rig, slots):
    slots.add()
    draft = held_ahead(rig, slots)
    assert rig.submit(create("y"), branch="bot/y").result(30).ok
    assert state_of(rig, draft) == b"running"
    first = rig.submit(create("hold"), branch="bot/first")
    until(lambda: len(slots.checks.held) == 2)
    second = rig.submit(create("z"), branch="bot/z")
    assert state_of(rig, draft) is None  # in the same write as the submission
    assert second.result(30).ok
    first.cancel()


def test_it_yields_when_the_slot_that_looked_idle_is_dead(rig, slots):
    slots.count += 1
    slots.publish()
    held_ahead(rig, slots)
    assert rig.submit(create("y")).result(30).ok


@pytest.mark.parametrize("cause", ["an edit", "expiry", "shutdown"])
def test_it_ends_when_it_is_of_no_more_use(rig, slots, cause):
    draft = held_ahead(rig, slots)
    match cause:
        case "an edit":
            draft.undo()
        case "expiry":
            rig.redis.delete(key("draft", draft.id))
        case "shutdown":
            slots.stopping = True
    until(lambda: not slots.checks.held and not slots.task_keys())
    assert slots.checks.seen == []


def test_quick_edits_are_checked_once(rig, slots, monkeypatch):
    monkeypatch.setattr("patchkiln.queue.lease.CHECK_AHEAD_AFTER", 30)
    draft = edited(rig, "x")
    draft.apply([create("y")])
    draft.apply([create("z")])
    [task] = rig.redis.zrange(key("offered", "ahead"), 0, -1)
    rig.redis.zadd(key("offered", "ahead"), {task: 0})
    assert until(lambda: state_of(rig, draft) == b"passed") and draft.check(timeout=30).checks[0].reused
    assert len(slots.checks.seen) == 1


def test_a_check_that_comes_before_the_run_has_begun_replaces_it(rig, slots, monkeypatch):
    monkeypatch.setattr("patchkiln.queue.lease.CHECK_AHEAD_AFTER", 30)
    assert edited(rig, "x").check(timeout=30).ok
    assert slots.task_keys() == []


@pytest.mark.parametrize("step", ["undo", "rebase"])
def test_undo_and_rebase_are_checked_ahead(rig, slots, step):
    draft = edited(rig, "x")
    draft.apply([create("y")])
    commit_files(rig.repo, {"theirs": "1\n"})
    getattr(draft, step)()
    until(lambda: state_of(rig, draft) == b"passed")
    assert draft.check(timeout=30).checks[0].reused


@pytest.mark.parametrize("change", ["policy", "image", "tags", "tip", "must_pass", "approval", "names", "args"])
def test_a_result_answers_only_the_same_question(rig, slots, change):
    draft, options = checked_ahead(rig, "left"), {}
    match change:
        case "policy":
            commit_files(rig.repo, {"patchkiln.toml": POLICY.replace("true", "false")})
        case "image":
            slots.checks.image = "second"
        case "tags":
            git(rig.repo, "tag", "v1", "main")
        case "tip":
            commit_files(rig.repo, {"right": "1\n"})
        case "must_pass":
            options = {"must_pass": ["test_x"]}
        case "approval":
            options = {"require_approval": True}
        case "args":
            options = {"args": ["-k", "x"]}
    if change == "tip":
        result = draft.land(branch="main", timeout=30)
        assert result.reason == "checks_failed"
    else:
        result = draft.check(*["test"] * (change == "names"), timeout=30, **options)
    assert (len(slots.checks.seen), result.checks[0].reused, result.attempts) == (2, False, 1)


def test_the_fixers_run_once_and_their_changes_land(rig, slots):
    commit_files(rig.repo, {"patchkiln.toml": f'fix = ["format"]\n{POLICY}'})
    slots.checks.fixes = {"x": File(REGULAR, b"formatted\n")}
    result = checked_ahead(rig, "x").land(branch="main", timeout=30)
    assert (git(rig.repo, "show", "main:x"), "+formatted" in result.summary) == ("formatted", True)
    assert (slots.checks.fixed, len(slots.checks.seen)) == (1, 1)


def test_a_fixer_that_fails_is_reported_once(rig, slots):
    commit_files(rig.repo, {"patchkiln.toml": f'fix = ["format"]\n{POLICY}'})
    slots.checks.fixes = Verdict(reason="checks_failed", summary="It cannot be formatted.")
    draft = checked_ahead(rig, "x")
    for runs in (1, 2):
        assert (draft.check(timeout=30).summary, slots.checks.fixed) == ("It cannot be formatted.", runs)


@pytest.mark.parametrize("path", ["outside", "src/needs.txt", "patchkiln.toml"])
def test_nothing_runs_that_is_refused_or_needs_approval(rig, slots, path):
    rules = 'allowed_paths = ["src/**", "*.toml"]\nsetup = ["true"]\nsetup_files = ["src/needs.txt"]\n'
    commit_files(rig.repo, {"patchkiln.toml": rules + POLICY})
    rig.configure(setup_secrets={"TOKEN": "secret"})
    begun = []
    slots.checks.before_check = slots.checks.why_unusable = begun.append
    call = update(path, 'run = "true"', 'run = "false"') if path == "patchkiln.toml" else create(path)
    assert rig.client.draft("shop").apply([call]).ok
    until(lambda: not slots.task_keys())
    assert begun == []


def test_a_land_still_asks_for_approval(rig, slots):
    rig.configure(require_approval=True)
    job = checked_ahead(rig, "x").land(branch="main", wait=False)
    asked = until(lambda: job.status().approval)
    assert rig.files() == set()
    job.approve(asked.candidate, by="reviewer")
    assert (job.result(30).status, len(slots.checks.seen)) == ("committed", 1)


@pytest.mark.parametrize("how", ["fault", "lost"])
def test_a_run_that_breaks_is_made_again_and_costs_no_attempt(rig, slots, how):
    def first_run(request):
        slots.checks.before_check = None
        slots.checks.hold(request.interrupt)
        raise Fault("the engine is gone", lasting=True)

    slots.checks.before_check = first_run
    draft = edited(rig, "x")
    until(lambda: slots.checks.held)
    job = draft.check(wait=False)
    until(lambda: logs(rig, job))
    if how == "fault":
        slots.checks.release()
    else:  # as when its lease runs out
        rig.redis.delete(*rig.redis.keys(key("task", "*")), *rig.redis.keys(key("messages", "*")))
    assert (job.result(30).status, job.result(30).attempts) == ("verified", 1)
    until(lambda: not slots.task_keys())


def test_an_operator_can_turn_it_off(rig, slots):
    file = rig.folder / "worker.toml"
    file.write_text("check_ahead = false\n" + file.read_text())
    edited(rig, "x")
    assert slots.task_keys() == []


@pytest.mark.parametrize("ahead", [False, True])
def test_failure_events_and_stopped_checks_reach_the_caller(rig, slots, ahead):
    failure = Event(type="failure", data={"check": "test", "id": "test_x", "message": "no"})

    def check(request):
        request.emit(failure)
        results = [CheckResult(name="test", status="failed", exit_code=1), CheckResult(name="slow", status="stopped")]
        return CheckRuns([CheckRun(result=result) for result in results])

    commit_files(rig.repo, {"patchkiln.toml": POLICY + '[checks.slow]\nrun = "true"\n'})
    slots.checks.check = check
    job = checked_ahead(rig, "x").check(wait=False) if ahead else rig.submit(create("x"))
    assert [check.status for check in job.result(30).checks] == ["failed", "stopped"]
    assert [event.data for event in job.events() if event.type == "failure"] == [failure.data]
