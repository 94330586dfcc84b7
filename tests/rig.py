"""The queue and the pipeline in this process, on real Redis and git, one attempt at a time.

Only the checks are scripted, so that a test can act at an exact point of a job's life.
"""

from contextlib import nullcontext
from functools import cache

import pytest

from patchkiln import Client
from patchkiln.config.operator import load_config
from patchkiln.config.paths import matcher
from patchkiln.gate.assessing import CheckRun
from patchkiln.gate.verdict import CheckRuns
from patchkiln.pipeline.run import Pipeline
from patchkiln.pipeline.state import Released
from patchkiln.queue import registry
from patchkiln.queue.lease import Lease, RedisJobStore, RedisMergeQueue, write_result
from patchkiln.queue.store import key
from patchkiln.results import CheckResult
from tests.cluster import toml
from tests.support import git, make_repo

FILES = {"a.txt": "one\ntwo\nthree\nfour\nfive\n", "b.txt": "b\n", "patchkiln.toml": '[checks.test]\nrun = "true"\n'}


class ScriptedChecks:
    """Fails a tree that has a file `bad`, or both `left` and `right`."""

    def __init__(self):
        self.seen, self.during = [], []

    def one_job(self):
        return nullcontext()

    def fix(self, request):
        return {}

    def changed_setup_files(self, request):
        return list(filter(matcher(request.policy.setup_files), request.differences))

    def why_unusable(self, request):
        return None

    def check(self, request):
        names = set(request.repository.tree(request.candidate).list(""))
        self.seen.append(request.candidate)
        if self.during:
            self.during.pop(0)()
        failed = "bad" in names or {"left", "right"} <= names
        check = CheckResult(name="test", status="failed" if failed else "passed", exit_code=int(failed))
        return CheckRuns([CheckRun(result=check)])

    def close(self):
        pass


class Rig:
    def __init__(self, folder, redis_server):
        self.folder, self.redis = folder, redis_server.client
        self.repo = make_repo(folder / "shop.git", FILES)
        self.client = Client(redis_server.url)
        self.store = self.client.transport.store
        self.checks, self.pipelines = ScriptedChecks(), {}
        self.job_store = cache(RedisJobStore)  # one for each lease
        self.configure()

    def configure(self, max_queued=100, ttl=600_000, settings=None, **entry):
        entry = {"url": self.repo, "branches": ["main", "bot/*"], **entry}
        (self.folder / "worker.toml").write_text(toml({"repos": {"shop": entry, "other": entry}, **(settings or {})}))
        self.config = load_config(self.folder / "worker.toml")
        terms = registry.Terms(max_queued=max_queued, patience=600_000, ttl=ttl, approval_ttl=600_000)
        registry.publish(self.store, registry.WorkerInfo(name="rig", slots=1, entries=["shop", "other"]), terms)

    def submit(self, *calls, repo="shop", **options):
        return self.client.submit(repo, list(calls), **{"branch": "main", **options})

    def claim(self, lane="checks"):
        return Lease.claim(self.store, lane, ["shop", "other"], 600)

    def run(self, lease, host="first"):
        """Hosts share only Redis and the repository."""
        pipeline = self.pipelines.get(host) or self.pipelines.setdefault(
            host, Pipeline(self.folder / host, self.checks)
        )
        job_store = self.job_store(lease)
        return pipeline.run(lease.job, self.config.repo(lease.job.request.repo), job_store, RedisMergeQueue(job_store))

    def finish(self, lease, outcome):
        return write_result(self.job_store(lease), outcome)

    def work(self, lease, host="first"):
        try:
            return self.finish(lease, self.run(lease, host))
        except Released:
            return None

    def drain(self, host="first"):
        while lease := self.claim("short") or self.claim() or self.claim("deliver"):
            self.work(lease, host)

    def run_out(self, job):
        """Age the job's lease, backoff or deadline, and reap."""
        assert self.redis.zadd(key("timers"), {job.id: 0}, xx=True, ch=True)
        registry.reap(self.store)

    def state(self, job):
        return self.redis.hget(key("job", job.id), "state").decode()

    def tip(self, branch="main"):
        return git(self.repo, "rev-parse", branch)

    def landed(self, branch="main"):
        return git(self.repo, "log", "--reverse", "--format=%(trailers:key=Patchkiln-Job,valueonly)", branch).split()

    def files(self, branch="main"):
        return set(git(self.repo, "ls-tree", "-r", "--name-only", branch).split()) - set(FILES)

    def leftovers(self):
        patterns = ("timers", "held", "ready:*", "turns:*", "line:*", "deliveries:*", "list:*:queued", "list:*:running")
        return [name for pattern in patterns for name in self.redis.keys(key(pattern))]


@pytest.fixture
def rig(tmp_path, redis_server):
    rig = Rig(tmp_path, redis_server)
    yield rig
    for pipeline in rig.pipelines.values():
        pipeline.close()
