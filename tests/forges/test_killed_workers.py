"""Real workers are killed at each step of a delivery to a real Gitea, which is itself killed in the middle."""

import threading
from http.server import ThreadingHTTPServer

import httpx
import pytest

from patchkiln import Client
from tests.cluster import Worker, create
from tests.git_servers import SmartHttp
from tests.gitea import Gitea
from tests.keys import make_key
from tests.support import git, until

pytestmark = pytest.mark.slow

POLICY = 'checks.one.run = "true"\nchecks.two.run = "true"\n'


class Relay(SmartHttp):
    """Passes a request on to Gitea, and then calls `server.answered`. If that says so, the answer is lost."""

    def do_GET(self):
        headers = {name: value for name, value in self.headers.items() if name not in ("Host", "Transfer-Encoding")}
        body = self._body()
        try:
            answer = self.server.gitea.request(self.command, self.path, headers=headers, content=body)
        except httpx.TransportError:
            return self._reply(502, {})
        # Git first asks without a password. A push that only packs receipts is no step of a job.
        is_upkeep = self.path.endswith("/git-receive-pack") and b" refs/heads/" not in body
        if self.path.endswith("/git-receive-pack") and not is_upkeep:
            self.server.pushers.append(self.headers["User-Agent"])
        if answer.status_code != 401 and not is_upkeep and self.server.answered(f"{self.command} {self.path}"):
            return self._reply(502, {})
        kept = {name: answer.headers[name] for name in ("Content-Type", "WWW-Authenticate") if name in answer.headers}
        return self._reply(answer.status_code, kept, answer.content)

    do_POST = do_PATCH = do_GET


class Scene:
    def __init__(self, gitea, relay, folder, redis_url):
        self.gitea, self.relay, self.kiln = gitea, relay, Client(redis_url)
        self.repo = gitea.repo(folder / "clone", {"patchkiln.toml": POLICY})
        self.repo.api("POST", "/labels", name="bot", color="#000000")
        gitea.trust("kiln", key := make_key(folder / "key"))
        url = f"http://127.0.0.1:{relay.server_port}/{self.repo.name}.git"
        entry = self.repo.entry | {"url": url, "branches": ["bot/*"], "committer": gitea.BOT, "signing_key": key}
        self.worker = Worker(folder / "worker", redis_url, {"shop": entry}, lease=1, concurrency=1, pool_size=0)

    def submit(self, branch, name, step, disturb):
        """Start a job, and call `disturb` at that request, counting from its push. Gives the job and the request."""
        seen, disturbed = [], []

        def answered(request):
            if request.endswith("/git-receive-pack") or (seen and "/api/" in request):
                seen.append(request)
                if len(seen) == step:
                    disturb()
                    disturbed.append(request)
                    return True
            return False

        self.relay.answered = answered
        job = self.kiln.submit("shop", create(name), branch=branch, pull_request={"labels": ["bot"]})
        until(lambda: disturbed or job.status().final)
        return job, next(iter(disturbed), None)

    def assert_delivered(self, job, commits):
        result = job.result(120)
        assert (result.status, result.delivery_error) == ("committed", None), result.summary
        [pull] = [pull for pull in self.repo.pulls() if pull["head"]["ref"] == result.branch]
        assert (pull["number"], [label["name"] for label in pull["labels"]]) == (result.pull_request.number, ["bot"])
        assert pull["body"].count("| Check |") == 1 and job.id in pull["body"]
        assert self.repo.statuses(result.commit).keys() == {"patchkiln/one", "patchkiln/two"}
        self.repo.fetch()
        landed = git(self.repo.clone, "rev-list", f"main..{result.branch}").split()
        assert (landed[0], len(landed)) == (result.commit, commits)


@pytest.fixture
def scene(tmp_path, redis_server):
    with Gitea() as gitea, ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        relay.gitea = httpx.Client(base_url=gitea.url, timeout=60, trust_env=False)
        relay.answered, relay.handle_error = lambda request: None, lambda *_: None  # killed workers hang up
        relay.pushers = []
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        scene = Scene(gitea, relay, tmp_path, redis_server.url)
        with scene.worker:
            yield scene
        relay.shutdown()


@pytest.mark.parametrize(("is_update", "steps"), [(False, 7), (True, 5)])
def test_a_worker_is_killed_at_each_step(scene, is_update, steps):
    for step in range(1, steps + 2):
        branch = f"bot/{step}"
        if is_update:
            scene.submit(branch, "first", 0, None)
        job, request = scene.submit(branch, "x", step, scene.worker.kill)
        assert (request is None) == (step > steps), request
        if request:
            scene.worker.start()
        scene.assert_delivered(job, commits=1 + is_update)


@pytest.mark.parametrize("step", [1, 2, 6], ids=["push", "status", "pull request"])
def test_gitea_is_restarted_in_the_middle(scene, step):
    job, request = scene.submit("bot/a", "x", step, scene.gitea.kill)
    # It has tried in vain either to learn whether its push landed, or to deliver.
    until(lambda: "job waits" in scene.worker.log.read_text())
    assert request and job.status().status == "running"
    scene.gitea.start()
    scene.assert_delivered(job, commits=1)
