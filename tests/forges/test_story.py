"""A team's protected repository on a real Gitea, with a real worker, sandbox and server."""

import asyncio
import gc
import json
import subprocess
import sys

import pytest
from celery import Celery

from patchkiln import AsyncClient, Client
from tests.cluster import Worker, create, toml
from tests.docs.pages import ROOT, blocks
from tests.forges.stand_ins import Answer
from tests.keys import make_key
from tests.server.support import Server, patchkiln
from tests.support import commit_files, git, until

pytestmark = pytest.mark.slow

# The test `old` fails until there is a file `fixed`, and `new` fails if there is a file `bad`.
SUITE = """
env; cat /proc/*/environ /proc/*/cmdline 2> /dev/null | tr '\\0' ' '
status=0
run() {
    printf '<testcase name="%s">' $1
    $2 || { status=1; printf '<failure message="@alice closes #1"/>'; }
    echo '</testcase>'
}
{ echo '<testsuite>'; run old 'test -e fixed'; run new 'test ! -e bad'; echo '</testsuite>'; } > "$PATCHKILN_REPORT"
exit $status
"""
POLICY = """
gate = "no_new_failures"
checks.tests = { run = "sh suite.sh", report = "junit" }
checks.docs = { run = "true", paths = ["docs/"] }
"""


@pytest.fixture
def repo(gitea, tmp_path):
    repo = gitea.repo(tmp_path / "clone", {"suite.sh": SUITE, "patchkiln.toml": POLICY})
    required = {"enable_status_check": True, "status_check_contexts": ["patchkiln/tests", "patchkiln/docs"]}
    repo.api("POST", "/branch_protections", rule_name="main", require_signed_commits=True, **required)
    repo.api(
        "POST",
        "/branch_protections",
        rule_name="bot/*",
        require_signed_commits=True,
        enable_push=True,
        enable_force_push=True,
    )
    repo.api("POST", "/issues", user="kiln", title="An issue that must stay open")
    return repo


@pytest.fixture
def entry(gitea, repo, tmp_path, monkeypatch):
    monkeypatch.setenv("FORGE_TOKEN", gitea.tokens["kiln"])
    forge = {"kind": "gitea", "token": {"env": "FORGE_TOKEN"}}
    key = make_key(tmp_path / "key")
    gitea.trust("kiln", key)
    return {"url": repo.url, "branches": ["*"], "forge": forge, "committer": gitea.BOT, "signing_key": key}


def states(repo, commit):
    return {name: (one["status"], one["description"]) for name, one in repo.statuses(commit).items()}


def merge(repo, number):
    """Gitea answers 405 until it has worked out, in the background, whether the pull request can be merged."""

    def try_to_merge():
        answer = repo.gitea.request("POST", f"/repos/{repo.name}/pulls/{number}/merge", Do="fast-forward-only")
        return "try again later" not in answer.text and answer

    return until(try_to_merge)


def test_the_story(gitea, repo, entry, redis_server, tmp_path, monkeypatch):
    server = Server(tmp_path, redis_server.url).start()
    with Worker(tmp_path / "worker", redis_server.url, {"shop": entry}, public_url=server.url) as worker:
        monkeypatch.setenv("PATCHKILN_URL", server.url)
        monkeypatch.setenv("PATCHKILN_TOKEN", server.token())
        try:
            with Client() as kiln:
                a_bot_opens_and_updates_its_pull_request(repo, kiln, tmp_path)
                a_fix_lands_on_a_persons_pull_request(repo, kiln, redis_server.url)
                red_work_is_published(repo, kiln)
                results = [kiln.job(job.job_id).status().model_dump_json() for job in kiln.jobs()]
        finally:
            server.stop()
    assert "PATCHKILN_REPORT=" in str(results)  # the checks have printed all that they can see
    assert gitea.tokens["kiln"] not in f"{results} {worker.log.read_text()} {server.log.read_text()}"
    assert repo.api("GET", "/issues/1")["state"] == "open"
    referring = [event["ref_issue"]["title"] for event in repo.api("GET", "/issues/1/timeline") if event["ref_issue"]]
    assert referring == ["My feature"]


def a_bot_opens_and_updates_its_pull_request(repo, kiln, tmp_path):
    direct = kiln.submit("shop", create("x"), branch="main").result(60)
    assert direct.reason == "push_refused", direct.summary

    git(tmp_path, "clone", "-q", repo.clone, "checkout")
    (tmp_path / "checkout/logo.png").write_bytes(b"\x89PNG\0")
    bot = [sys.executable, ROOT / "examples/ci_bot.py", "shop", "bot/format", "Draw the logo"]
    printed = subprocess.run(bot, cwd=tmp_path / "checkout", capture_output=True, text=True, check=True).stdout
    [pull] = repo.pulls()
    assert pull["html_url"] in printed and (pull["title"], pull["user"]["login"]) == ("Draw the logo", "kiln")
    assert repo.gitea.request("GET", f"/repos/{repo.name}/raw/logo.png?ref=bot/format").content == b"\x89PNG\0"

    repo.api("PATCH", f"/pulls/{pull['number']}", body=f"{pull['body']}\n\nLooks good to me.")
    exec(blocks("README.md", "python")[1], names := {"Client": Client, "diff": create("tests/test_closes #1.py")})
    [pull], result = repo.pulls(), names["job"].result()
    assert (result.pull_request.number, pull["head"]["sha"]) == (pull["number"], result.commit)
    assert f"/jobs/{result.job_id}" in pull["body"] and pull["body"].endswith("Looks good to me.")
    assert states(repo, result.commit) == {
        "patchkiln/tests": ("success", "Passed, with 1 old failure excused"),
        "patchkiln/docs": ("success", "Skipped, since the commit changes none of its paths"),
    }
    assert repo.api("GET", f"/git/commits/{result.commit}")["commit"]["verification"]["verified"]
    merged = merge(repo, pull["number"])
    assert repo.tip() == result.commit, merged.text


def a_fix_lands_on_a_persons_pull_request(repo, kiln, redis_url):
    repo.commit({"feature": "1"}, "feature")
    number = repo.api("POST", "/pulls", head="feature", base="main", title="My feature", body="My words on #1")[
        "number"
    ]
    options = {"branch": "feature", "base": f"refs/pull/{number}/head", "all_pass": True, "pull_request": True}
    assert kiln.submit("shop", create("no-fix"), **options).result(60).reason == "checks_failed"

    with Celery(broker=redis_url, backend=redis_url, set_as_current=False) as backend:
        task = backend.send_task("patchkiln.submit", ["shop", [create("fixed")]], options, queue="patchkiln")
        result = task.get(60)
        del task
        gc.collect()  # a Celery result talks to Redis as it is freed, so that must be before Redis stops
    pull = repo.api("GET", f"/pulls/{number}")
    assert (result["pull_request"]["number"], repo.tip("feature"), pull["title"]) == (
        number,
        result["commit"],
        "My feature",
    )
    assert pull["body"].startswith("My words") and result["job_id"] in pull["body"]
    assert set(states(repo, result["commit"]).values()) == {("success", "Passed")}


def red_work_is_published(repo, kiln):
    landing, publishing = blocks("docs/delivery.md", "python")
    exec(landing, names := {"kiln": kiln, "diff": create("later")})
    assert names["result"].pull_request.number == 4  # the branch's first one was merged

    red = kiln.submit("shop", create("bad"), branch="bot/red", message="Closes #1").result(60)
    exec(publishing, names := {"kiln": kiln, "result": red})
    pull = repo.api("GET", f"/pulls/{names['published'].pull_request.number}")
    assert (pull["draft"], pull["head"]["ref"], pull["head"]["sha"]) == (
        True,
        f"patchkiln/failed/{red.job_id}",
        red.candidate,
    )
    assert states(repo, red.candidate) == {"patchkiln/tests": ("failure", "Failed, with 1 failure")}
    assert "@alice closes #1" in pull["body"].replace("\u200b", "")
    repo.api("PATCH", f"/pulls/{pull['number']}", title="Not a draft")
    assert "status checks" in merge(repo, pull["number"]).text

    done = patchkiln("publish", red.job_id, "--pr-label", "red", "--json")
    assert (done.returncode, json.loads(done.stdout)["pull_request"]["number"]) == (0, pull["number"])

    async def publish_again():
        async with AsyncClient() as client:
            return await (await client.job(red.job_id)).publish()

    assert asyncio.run(publish_again()).commit == red.candidate


def test_run_delivers_with_no_server(rig, github, tmp_path):
    config = tmp_path / "run.toml"
    entry = github.entry | {"branches": ["bot/*"], "allow_no_checks": True}
    config.write_text(toml({"redis_url": rig.store.url, "data_dir": tmp_path / "run", "repos": {"shop": entry}}))
    commit_files(rig.repo, {"patchkiln.toml": None})
    github.fail_once("POST .*/pulls", Answer(502), when="after")

    def run(repo, *options):
        return patchkiln(
            "run", repo, "--config", config, "--pr-title", "Hello", *options, stdin=json.dumps(create("x"))
        )

    done = run("shop", "--branch", "bot/a", "--json")
    assert (done.returncode, json.loads(done.stdout)["pull_request"]["number"]) == (0, 1), done.stderr
    assert [pull.title for pull in github.pulls] == ["Hello"]
    assert "ok    shop: forge" in patchkiln("doctor", "--config", config).stdout
    done = run(rig.repo)
    assert done.returncode == 2 and "needs a forge" in done.stderr
