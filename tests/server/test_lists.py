"""Lists, short ids and query parameters, over HTTP."""

import html
import re

import pytest

from patchkiln import BadRequest, NotAllowed, UnknownDraft, UnknownJob
from patchkiln.queue import transport
from patchkiln.server import api, page
from tests.server.support import batch, problem, unique


def test_every_route_refuses_an_unknown_parameter(service):
    token, job = service.token(), service.direct.submit("shop", batch())
    routes = [(method, route.path) for route in [*api.router.routes, *page.router.routes] for method in route.methods]
    for method, path in [*routes, *(("GET", path) for path in ("/healthz", "/readyz", "/metrics", "/openapi.json"))]:
        path = path.format(job_id=job.id, draft_id=job.id, answer="cancel")
        response = service.request(method, path, token, params={"stauts": "queued"})
        assert (response.status_code, "stauts" in response.text) == (400, True), path
    assert job.result(60).status == "committed"


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("reop=shop", "It takes repo, branch, status, draft, since, until, fold, limit, before."),
        ("status=queued&status=error", "status is given more than once"),
        ("since=soon", "since: 'soon' is not a date"),
        ("branch=a:b", "not a valid branch name"),
        ("limit=501", "limit: "),
    ],
)
def test_a_bad_filter_names_its_cause(service, query, cause):
    response = service.request("GET", f"/v1/jobs?{query}", service.token())
    assert (problem(response), cause in response.json()["detail"]) == ((400, "BadRequest"), True), response.text


def test_filters_and_folding_are_the_same_over_http(service):
    kiln, branch = service.client(), unique()
    draft = kiln.draft("shop")
    draft.apply(batch())
    landed = draft.land(branch=branch, message="Two steps")
    for filters in ({"branch": branch, "since": "yesterday", "until": "today"}, {"draft": draft.id[:8]}, {"since": 0}):
        assert kiln.jobs("shop", **filters, limit=3) == service.direct.jobs("shop", **filters, limit=3) != []
    [row] = kiln.jobs(draft=draft.id, fold=True)
    assert (row.job_id, row.subject, row.step, row.steps) == (landed.job_id, "Two steps", "land", 3)
    assert service.request("GET", "/v1/jobs?repo=&status=&limit=&before=", service.token()).json()
    assert service.client(repos=["vault"]).jobs(draft=draft.id) == []


def test_a_short_id_is_looked_for_only_in_the_tokens_repositories(service, monkeypatch):
    short = "0123abcd"
    with monkeypatch.context() as patched:
        given = (short + digit * 16 for digit in "123")
        patched.setattr(transport, "job_id_for", lambda _: next(given))
        mine, _ = service.waiting_job()
        drafts = [service.direct.draft("vault") for _ in range(2)]
    shop, both = service.client(), service.client(repos=["shop", "vault"])
    assert shop.job(short).id == mine.id
    with pytest.raises(BadRequest, match="ambiguous"):
        both.job(short)
    with pytest.raises(UnknownJob, match="no job or draft whose id starts with"):
        shop.job(short + "2")
    with pytest.raises(UnknownDraft, match="no job or draft whose id starts with"):
        service.client(repos=["late"]).resume_draft(short)
    with pytest.raises(NotAllowed, match="read"):
        service.client(rights=["submit"]).job(short)

    token, body = service.token(repos=["shop", "vault"]), {"step": {"action": "ls"}}
    listed = service.request("POST", f"/v1/drafts/{short}2/steps?wait=60", token, json=body).json()
    assert (listed["draft"], "a.txt" in listed["text"]) == (drafts[0].id, True)
    assert mine.id in service.request("GET", f"/jobs/{short}1", token).text
    assert service.request("POST", f"/v1/jobs/{short}1/cancel?wait=60", token).json()["status"] == "cancelled"


def test_a_token_sees_only_its_own_part_of_a_worker(service):
    [worker] = service.client().workers()
    assert (worker.repos, worker.slots, worker.draining) == (["shop"], 2, False)
    assert service.client(repos=["elsewhere"]).workers() == []
    with pytest.raises(NotAllowed):
        service.client(rights=["submit"]).workers()


def test_the_pages_link_to_older_jobs_keeps_the_filters(service):
    token, branch = service.token(), unique()
    jobs = [service.direct.submit("shop", batch(), branch=name).result(60) for name in (branch, unique(), branch)]
    shown, path = [], f"/?repo=&branch={branch}&since=yesterday&limit=1"
    while path:
        text = service.request("GET", path, token).text
        shown += re.findall(r'<td><a class="mono" href="/jobs/(\w+)"', text)
        path = (link := re.search(r'href="([^"]*)">Older', text)) and html.unescape(link[1])
    assert shown == [jobs[2].job_id, jobs[0].job_id]
