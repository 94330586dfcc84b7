"""Who may do what."""

import re

import pytest

from patchkiln import BadRequest, Client, Fault, NotAllowed
from patchkiln.client.candidates import fetch_bundle, fetch_policy
from patchkiln.queue.store import key
from patchkiln.server import api, page
from tests.server.support import batch, patchkiln, problem, reach, unique
from tests.support import make_repo

ROUTES = [
    (method, route.path.replace("{answer}", "approve"))
    for route in (*api.router.routes, *page.router.routes)
    for method in route.methods
    if route.path != "/sign-in"
] + [("GET", "/metrics"), ("GET", "/openapi.json"), ("GET", "/docs"), ("PUT", "/nothing")]


@pytest.fixture(scope="module")
def things(service):
    job, candidate = service.waiting_job()
    return {"job_id": job.id, "draft_id": service.direct.draft("shop").id, "candidate": candidate}


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_no_route_is_served_without_a_good_token(service, things, method, path):
    name = unique()
    revoked = service.token(name)
    service.tokens.revoke(name)
    good = service.token(name)
    for token in (None, "wrong", revoked, good[:-1], good + "0", service.tokens.named(name).digest):
        response = service.request(method, path.format(**things), token)
        assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")


@pytest.mark.parametrize(("method", "path"), [route for route in ROUTES if "{" in route[1]])
def test_another_repositorys_things_answer_as_if_they_did_not_exist(service, things, method, path):
    token, absent = service.token(repos=["vault"]), "f" * 24
    fields = {"step": {"action": "ls"}} if "draft" in path else {"candidate": things["candidate"]}
    fields = {} if path.endswith("/publish") else fields
    csrf = re.search(r'name="csrf" value="(\w+)"', service.request("GET", "/", token).text)[1]
    body = {"json": fields} if path.startswith("/v1") else {"data": fields | {"csrf": csrf}}
    real = service.request(method, path.format(**things), token, **body)
    unreal = service.request(method, path.format(job_id=absent, draft_id=absent), token, **body)
    assert real.status_code == unreal.status_code == 404
    assert re.sub(f"{things['job_id']}|{things['draft_id']}", absent, real.text) == unreal.text
    assert service.direct.job(things["job_id"]).status().status == "awaiting_approval"


def test_another_repository_shows_in_no_list_and_gives_away_no_key(service, things):
    token, calls = service.token(repos=["vault"]), batch()
    service.direct.submit("shop", calls, key="taken")
    answers = {
        service.request("POST", path, token, json={"repo": repo, "key": name, **more}).text.replace(repo, "")
        for path, more in (("/v1/jobs", {"calls": calls}), ("/v1/drafts", {}))
        for repo, name in (("shop", "taken"), ("shop", "free"), ("nowhere", "free"))
    }
    assert len(answers) == 1 and "NotAllowed" in answers.pop()
    assert service.request("GET", "/v1/jobs?repo=shop", token).json() == []
    assert "shop" not in service.request("GET", "/v1/jobs", token).text + service.request("GET", "/", token).text
    assert problem(service.request("GET", "/metrics", token)) == (403, "NotAllowed")


def test_the_probes_need_no_token_and_say_nothing(service):
    assert [service.request("GET", path).text for path in ("/healthz", "/readyz")] == ["ok\n", "ok\n"]


def test_the_sender_comes_from_the_token(service):
    name = unique()
    token = service.token(name)
    assert Client(service.url, token=token).submit("shop", batch()).status().submitted_by == name
    forged = service.request("POST", "/v1/jobs", token, json={"repo": "shop", "calls": batch(), "by": "boss"})
    assert forged.json()["detail"] == "by: unknown key"
    job, candidate = service.waiting_job()
    Client(service.url, token=token).job(job.id).approve(candidate, by="boss")
    assert job.result(60).approval.by == name


def test_each_right_is_needed(service, things):
    reader, sender = service.client(rights=["read"]), service.client(rights=["submit"])
    assert "+new" in reader.job(things["job_id"]).diff()
    assert reader.resume_draft(things["draft_id"]).ls() == "a.txt\n"
    own = sender.submit("shop", batch())
    assert own.result(60).ok
    for refused in (
        lambda: reader.submit("shop", batch()),
        lambda: reader.draft("shop"),
        lambda: reader.resume_draft(things["draft_id"]).apply(batch()),
        lambda: reader.resume_draft(things["draft_id"]).exec("true"),
        lambda: reader.job(things["job_id"]).cancel(),
        lambda: reader.job(things["job_id"]).approve(things["candidate"]),
        lambda: reader.job(things["job_id"]).deny(things["candidate"]),
        lambda: sender.job(things["job_id"]),
        lambda: sender.jobs(),
        lambda: sender.resume_draft(things["draft_id"]).read("a.txt"),
        own.diff,
    ):
        with pytest.raises(NotAllowed, match="lacks the right"):
            refused()


def test_a_token_keeps_to_its_branches(service):
    bot = service.client(repos=None, branches=["bot/*"])
    assert bot.submit("shop", batch(), branch=f"bot/{unique()}").result(60).ok
    job, candidate = service.waiting_job(branch="main")
    failed = service.direct.submit("missing", batch(), branch="main")
    failed.result(60)
    for refused in (
        lambda: bot.submit("shop", batch(), branch="refs/heads/main"),
        lambda: bot.draft("shop").land(branch="main"),
        lambda: bot.job(job.id).cancel(),
        lambda: bot.job(job.id).approve(candidate),
        lambda: bot.job(job.id).deny(candidate),
        lambda: bot.job(failed.id).retry(),
    ):
        with pytest.raises(NotAllowed, match="not for the branch main"):
            refused()


def assert_barred(service, job, *clients):
    candidate = reach(job, "awaiting_approval").approval.candidate
    for client in clients:
        with pytest.raises(NotAllowed, match="another must approve"):
            client.job(job.id).approve(candidate)
    service.client(repos=None).job(job.id).approve(candidate)
    assert job.result(60).status == "committed"


def test_no_token_approves_its_own_job_even_when_made_anew(service):
    name = unique()
    job, _ = service.waiting_job(service.client(name))
    service.tokens.revoke(name)
    assert_barred(service, service.direct.job(job.id), service.client(name))


def test_no_token_approves_a_draft_that_it_wrote_to(service):
    writer, lander = service.client(), service.client()
    draft = lander.draft("shop")
    step = writer.resume_draft(draft.id).apply(batch())
    service.store.redis.delete(key("job", step.job_id))  # as if it had expired
    assert_barred(service, lander.resume_draft(draft.id).land(require_approval=True, wait=False), writer, lander)


def test_no_token_approves_what_was_built_on_its_candidate(service):
    first, second, third = (service.client() for _ in range(3))
    unlanded = first.submit("shop", batch(), dry_run=True).result(60).candidate
    draft = second.draft("shop", base=unlanded)
    draft.apply(batch())
    assert_barred(service, third.submit("shop", batch(), base=draft.head, require_approval=True), first, second)


def test_a_token_may_approve_what_follows_its_landed_work(service):
    earlier, branch = service.client(), unique()
    earlier.submit("shop", batch(), branch=branch).result(60)
    job, candidate = service.waiting_job(branch=branch)
    earlier.job(job.id).approve(candidate)
    assert job.result(60).commit == candidate


def test_no_token_approves_a_retry_of_its_job(service):
    sender, retrier = service.client(repos=["late"]), service.client(repos=["late"])
    job = sender.submit("late", batch(), require_approval=True)
    assert job.result(60).status == "error"
    make_repo(service.repos["late"], {"a.txt": "a\n"})
    assert_barred(service, retrier.job(job.id).retry(), sender, retrier)


def test_no_secret_is_stored_or_logged(service):
    name = unique()
    token = service.token(name)
    used, unused = (service.tokens.new_link(name, service.url) for _ in range(2))
    (session,) = service.request("GET", used).cookies.values()
    service.request("GET", f"/v1/jobs?token={token}", token)
    service.request("GET", "/healthz")  # the last request is logged by now
    stored = b"".join(path.read_bytes() for path in service.log.parent.glob("redis/**/*.aof")).decode(errors="replace")
    assert name in stored and name in service.log.read_text()
    for secret in (token, used, unused, session):
        assert secret[-40:] not in stored + service.log.read_text()


def test_a_name_is_taken_once_and_a_later_format_is_refused(service):
    name = unique()
    token = service.token(name)
    with pytest.raises(BadRequest, match="already"):
        service.token(name)
    service.store.redis.hset(key("tokens"), name, '{"format": 2}')
    with pytest.raises(Fault, match="format 2"):
        Client(service.url, token=token).jobs()
    service.tokens.revoke(name)


def test_the_token_commands(service):
    name, env = unique(), {"PATCHKILN_REDIS_URL": service.redis_url}
    token = patchkiln("token", "create", name, "--repo", "shop", "--branch", "bot/*", **env).stdout
    kiln = Client(service.url, token=token)
    assert kiln.submit("shop", batch()).result(60).ok
    listed = patchkiln("token", "list", **env).stdout
    assert re.search(rf"{name} +read,submit +shop +patchkiln/\*,bot/\*", listed)
    assert patchkiln("token", "revoke", name, **env).returncode == 0
    with pytest.raises(NotAllowed, match="revoked"):
        kiln.jobs()


def test_only_a_token_that_may_submit_gets_the_operators_rules(service, things):
    wanted = "shop", things["candidate"]
    reviewer = service.client(rights=["read", "approve"]).transport
    assert fetch_bundle(reviewer, *wanted)
    with pytest.raises(NotAllowed, match="lacks the right to submit"):
        fetch_policy(reviewer, *wanted, None)
    assert fetch_policy(service.client(rights=["read", "submit"]).transport, *wanted, None).allow_no_checks
