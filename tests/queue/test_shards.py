import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from patchkiln.errors import Fault
from patchkiln.interrupt import Interrupt, Interrupted
from patchkiln.queue.idle_tasks import IdleTask, RedisShards
from patchkiln.queue.store import key
from tests.cluster import create, toml, update
from tests.git_servers import HttpsRemote
from tests.support import commit_files, git, until


def facts(request):
    names = sorted(request.repository.tree(request.candidate).list(""))
    commits = request.parent, request.candidate, request.tip
    options = list(request.must_pass), list(request.only), list(request.extra_args), request.require_approval
    return repr((commits, names, request.policy.fingerprint, request.repository.tags(), options)).encode()


@pytest.fixture
def echoed(slots):
    """Every check sends out one shard, which answers with what it knows of the request. Holds (sent, received)."""
    pairs = []

    def send_out(request):
        received = []
        request.other_slots.run(b"", received.append, request.interrupt)
        pairs.append(([facts(request)], received))

    slots.checks.before_check = send_out
    slots.checks.run_shard = lambda request, shard, send: send(facts(request))
    return pairs


def assert_same(pairs, count):
    assert len(pairs) == count
    assert [received for _, received in pairs] == [sent for sent, _ in pairs]


@pytest.fixture
def held_job(rig, slots):
    """Gives a job that is held in its checks, and its request."""

    def hold(slot_count):
        requests = []
        slots.add(slot_count)
        slots.checks.before_check = requests.append
        job = rig.submit(create("hold"))
        until(lambda: slots.checks.held)
        return job, requests[0]

    with ThreadPoolExecutor() as hold.threads:
        yield hold
        slots.close()


def test_messages_come_whole_and_in_order(rig, slots, held_job):
    job, request = held_job(2)
    messages, received = [b"", *(b"%d\n" % number for number in range(600)), bytes(range(256)) * 30_000], []
    slots.checks.run_shard = lambda request, shard, send: [send(message) for message in [shard, *messages]]
    assert request.other_slots.run(b"a\nshard", received.append, request.interrupt)
    assert received == [b"a\nshard", *messages]
    assert slots.task_keys() == []
    assert [one.job_id for one in rig.client.jobs()] == [job.id]


def test_a_merged_candidate_behind_another_job_is_rebuilt(rig, slots, echoed):
    slots.add(3)
    base = rig.tip()
    first = rig.submit(create("hold"), update("a.txt", "one", "uno"))
    until(lambda: slots.checks.held)
    second = rig.submit(update("a.txt", "five", "cinco"), base=base, must_pass=["test_x"])
    until(lambda: len(slots.checks.held) == 2)
    assert_same(echoed, 2)
    first.cancel(), second.cancel()


def test_a_draft_is_rebuilt_with_its_options(rig, slots, echoed):
    slots.add(2)
    draft = rig.client.draft("shop")
    draft.apply([create("x")])
    draft.apply([create("y")])
    until(lambda: echoed and not rig.redis.exists(key("working")))  # checked ahead
    assert draft.check("test", args=["-k", "x"], timeout=30).ok
    assert_same(echoed, 2)


@pytest.mark.parametrize("broken", ["run = [", 'run = "missing"'])
def test_a_repaired_policy_is_rebuilt(rig, slots, echoed, broken):
    commit_files(rig.repo, {"patchkiln.toml": f"max_changed_files = 7\n[checks.test]\n{broken}\n"})
    slots.add(2)
    slots.checks.why_unusable = lambda request: "missing: not found"
    job = rig.submit(
        update("patchkiln.toml", f"max_changed_files = 7\n-[checks.test]\n-{broken}", 'checks.test.run = "true"')
    )
    job.approve(until(lambda: job.status().approval).candidate, by="reviewer")
    assert job.result(30).status == "committed"
    assert_same(echoed, 1)


def test_a_mirror_that_is_behind_catches_up(rig, slots, echoed):
    with HttpsRemote(rig.folder) as remote:
        rig.configure(url=remote.url("shop.git", remote.PASSWORD), ca_file=remote.ca_file)
        rig.redis.hdel(key("workers"), "rig")
        slots.add(2)
        changes = [lambda: None, lambda: commit_files(rig.repo, {"theirs": ""}), lambda: git(rig.repo, "tag", "v1")]
        for change in changes:
            change()
            assert rig.submit(create("x"), dry_run=True).result(30).ok
    assert_same(echoed, 3)


def test_a_worker_with_another_policy_refuses(rig, slots, held_job):
    _, request = held_job(1)
    (rig.folder / "other.toml").write_text(toml({"repos": {"shop": {"url": rig.repo, "env": {"A": "b"}}}}))
    slots.add(file="other.toml")
    ran = []
    slots.checks.run_shard = lambda *given: ran.append(given)
    assert request.other_slots.idle() == 1
    assert (request.other_slots.run(b"", ran.append, request.interrupt), ran, slots.task_keys()) == (False, [], [])


def test_only_idle_slots_are_used_and_queued_jobs_go_first(rig, slots, held_job):
    _, request = held_job(2)
    other_slots = request.other_slots
    slots.checks.run_shard = lambda request, shard, send: slots.checks.hold(request.interrupt)
    assert other_slots.idle() == 1
    shard = held_job.threads.submit(other_slots.run, b"", print, request.interrupt)
    until(lambda: len(slots.checks.held) == 2)
    assert (other_slots.idle(), other_slots.run(b"", print, request.interrupt)) == (0, False)
    queued = rig.submit(create("hold"), branch="bot/queued")
    slots.checks.held[1].set()
    assert shard.result(30)
    assert (other_slots.idle(), other_slots.run(b"", print, request.interrupt)) == (0, False)
    until(lambda: queued.status().status == "running")


def test_a_shard_takes_the_slot_of_a_draft_that_is_checked_ahead(rig, slots, held_job):
    _, request = held_job(2)
    rig.client.draft("shop").apply([create("hold")])
    until(lambda: len(slots.checks.held) == 2)
    slots.checks.run_shard = lambda request, shard, send: None
    assert (request.other_slots.idle(), request.other_slots.run(b"", print, request.interrupt)) == (1, True)
    until(lambda: len(slots.checks.held) == 1 and not slots.task_keys())


def test_a_run_ahead_yields_together_with_its_shard(rig, slots):
    slots.add(2)
    slots.checks.run_shard = lambda request, shard, send: slots.checks.hold(request.interrupt)
    slots.checks.before_check = lambda request: request.other_slots.run(b"", print, request.interrupt)
    rig.client.draft("shop").apply([create("x")])
    until(lambda: slots.checks.held)
    slots.checks.before_check = None
    job = rig.submit(create("y"), branch="bot/y")
    assert rig.redis.keys(key("task", "*")) == []
    assert [job.result(30).commit] == slots.checks.seen
    until(lambda: not slots.checks.held and not slots.task_keys())


@pytest.mark.parametrize("how", ["fault", "lease", "gap", "unclaimed"])
def test_a_shard_that_is_lost_is_reported(rig, slots, held_job, how):
    _, request = held_job(1 if how == "unclaimed" else 2)
    slots.count = 2
    slots.publish()

    def run_shard(request, shard, send):
        if how == "fault":
            raise Fault("the engine is gone")
        [name] = rig.redis.keys(key("task", "*"))
        if how == "lease":
            rig.redis.pexpire(name, 1)
            slots.checks.hold(request.interrupt)
        rig.redis.hset(name, "sent", 1)  # so the first message is never written
        send(b"first")

    slots.checks.run_shard = run_shard
    assert request.other_slots.run(b"", print, request.interrupt) is False
    until(lambda: len(slots.checks.held) == 1 and not slots.task_keys())


@pytest.mark.parametrize("cause", ["interrupt", "cancel"])
def test_a_shard_ends_with_its_work_or_its_job(rig, slots, held_job, cause):
    job, request = held_job(2)
    slots.checks.run_shard = lambda request, shard, send: slots.checks.hold(request.interrupt)
    interrupt = Interrupt()  # not the job's, as if the job's own process were frozen
    shard = held_job.threads.submit(request.other_slots.run, b"", print, interrupt)
    until(lambda: len(slots.checks.held) == 2)
    if cause == "interrupt":
        interrupt.set()
        assert isinstance(shard.exception(30), Interrupted)
    else:
        job.cancel()
        assert shard.result(30) is False
    until(lambda: len(slots.checks.held) == (cause == "interrupt") and not slots.task_keys())


def test_a_call_whose_reply_was_lost_can_be_repeated(rig, monkeypatch):
    rig.configure()
    rig.submit(create("x"))
    lease, call, received = rig.claim(), rig.store.call, []
    monkeypatch.setattr(rig.store, "call", lambda *given, **named: call(*given, **named) and call(*given, **named))

    def serve():
        task = until(lambda: IdleTask.claim(rig.store, ["shard"], ["shop"], 10))
        task.send(b"one")
        with pytest.raises(Interrupted):  # the repeat finds that the task is over
            task.finish(b"two")

    slot = threading.Thread(target=serve)
    slot.start()
    assert RedisShards(rig.store, lease.token, "shop", "shop", {}).run(b"", received.append, Interrupt())
    slot.join()
    assert received == [b"one", b"two"]
