"""The queue and the pipeline in this process, on real Redis and git, one attempt at a time.

Only the checks are scripted, so that a test can act at an exact point of a job's life.
"""

import pytest

from patchkiln import Client
from patchkiln.config.operator import load_config
from patchkiln.config.paths import matcher
from patchkiln.gate.verdict import Verdict
from patchkiln.pipeline.kiln import Kiln
from patchkiln.pipeline.ledger import Released
from patchkiln.queue import registry
from patchkiln.queue.lease import Lease
from patchkiln.queue.store import key
from patchkiln.results import CheckResult
from tests.cluster import toml
from tests.support import git, make_repo

FILES = {"a.txt": "one\ntwo\nthree\nfour\nfive\n", "b.txt": "b\n", "patchkiln.toml": '[checks.test]\nrun = "true"\n'}


class ScriptedJudge:
    """Fails a tree that has a file `bad`, or both `left` and `right`."""

    def __init__(self):
        self.seen, self.during = [], []

    def amend(self, trial):
        return {}

    def changed_setup_files(self, trial):
        return list(filter(matcher(trial.policy.setup_files), trial.differences))

    def why_unusable(self, trial):
        return None

    def judge(self, trial):
        names = set(trial.repository.tree(trial.commit).list(""))
        self.seen.append(trial.commit)
        if self.during:
            self.during.pop(0)()
        failed = "bad" in names or {"left", "right"} <= names
        check = CheckResult(name="test", status="failed" if failed else "passed")
        return Verdict(reason="checks_failed" if failed else None, summary=f"test {check.status}", checks=[check])

    def close(self):
        pass


class Rig:
    def __init__(self, folder, redis_server):
        self.folder, self.redis = folder, redis_server.client
        self.repo = make_repo(folder / "shop.git", FILES)
        self.client = Client(redis_server.url)
        self.store = self.client.transport.store
        self.judge, self.kilns = ScriptedJudge(), {}
        self.configure()

    def configure(self, max_queued=100, ttl=600_000, **entry):
        entry = {"url": self.repo, "branches": ["main", "bot/*"], **entry}
        (self.folder / "worker.toml").write_text(toml({"repos": {"shop": entry, "other": entry}}))
        self.config = load_config(self.folder / "worker.toml")
        terms = registry.Terms(max_queued=max_queued, patience=600_000, ttl=ttl, approval_ttl=600_000)
        registry.publish(self.store, registry.WorkerInfo(name="rig", slots=1, entries=["shop", "other"]), terms)

    def submit(self, *calls, repo="shop", **options):
        return self.client.submit(repo, list(calls), **{"branch": "main", **options})

    def claim(self, lane="checks"):
        return Lease.claim(self.store, lane, ["shop", "other"], 600)

    def fire(self, lease, host="first"):
        """Hosts share only Redis and the repository."""
        kiln = self.kilns.get(host) or self.kilns.setdefault(host, Kiln(self.folder / host, self.judge))
        return kiln.fire(lease.job, self.config.repo(lease.job.request.repo), lease)

    def work(self, lease, host="first"):
        try:
            return lease.conclude(self.fire(lease, host))
        except Released:
            return None

    def drain(self, host="first"):
        while lease := self.claim("short") or self.claim():
            self.work(lease, host)

    def run_out(self, job):
        """Age the job's lease, backoff or deadline, and reap."""
        assert self.redis.zadd(key("timers"), {job.id: 0}, xx=True, ch=True)
        self.store.call("reap")

    def state(self, job):
        return self.redis.hget(key("job", job.id), "state").decode()

    def tip(self, branch="main"):
        return git(self.repo, "rev-parse", branch)

    def landed(self, branch="main"):
        return git(self.repo, "log", "--reverse", "--format=%(trailers:key=Patchkiln-Job,valueonly)", branch).split()

    def files(self, branch="main"):
        return set(git(self.repo, "ls-tree", "-r", "--name-only", branch).split()) - set(FILES)

    def leftovers(self):
        patterns = ("timers", "held", "ready:*", "turns:*", "line:*", "index:queued", "index:running")
        return [name for pattern in patterns for name in self.redis.keys(key(pattern))]


@pytest.fixture
def rig(tmp_path, redis_server):
    rig = Rig(tmp_path, redis_server)
    yield rig
    for kiln in rig.kilns.values():
        kiln.close()
