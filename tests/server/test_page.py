"""The page's guards, without a browser."""

import json
import re

import httpx
import pytest

from patchkiln.config.policy import Policy
from patchkiln.queue.store import key
from patchkiln.queue.tokens import LINK_TTL
from patchkiln.server.views import split_diff
from tests.server.support import batch, unique
from tests.support import git


@pytest.fixture
def visitor(service):
    with httpx.Client(base_url=service.url) as visitor:
        visitor.name = unique()
        visitor.token = service.token(visitor.name)
        yield visitor


def sign_in(visitor):
    assert visitor.post("/sign-in", data={"token": visitor.token}).status_code == 303
    return re.search(r'name="csrf" value="(\w+)"', visitor.get("/").text)[1]


def test_a_link_works_once_and_not_for_long(service, visitor):
    link = service.tokens.new_link(visitor.name, service.url)
    assert all(0 < service.store.redis.ttl(name) <= LINK_TTL for name in service.store.redis.keys(key("link", "*")))
    cookie = visitor.get(link).headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie
    assert visitor.get("/").status_code == 200
    assert httpx.get(link).status_code == 401


def test_a_session_ends_with_its_token_and_is_no_use_to_a_namesake(service, visitor):
    sign_in(visitor)
    service.tokens.revoke(visitor.name)
    service.token(visitor.name)
    assert visitor.get("/").status_code == 401


def test_signing_out_ends_the_session_on_the_server(service, visitor):
    csrf, cookies = sign_in(visitor), dict(visitor.cookies)
    visitor.post("/sign-out", data={"csrf": csrf})
    assert httpx.get(service.url, cookies=cookies).status_code == 401


@pytest.mark.parametrize(("goal", "taken"), [("/jobs/abc", "/jobs/abc"), ("//example.com", "/"), ("/\\x", "/")])
def test_signing_in_leads_only_to_a_page_of_ours(visitor, goal, taken):
    assert visitor.post("/sign-in", data={"token": visitor.token, "goal": goal}).headers["location"] == taken


def test_a_forged_request_changes_nothing(service, visitor):
    job, candidate = service.waiting_job()
    earlier, csrf = sign_in(visitor), sign_in(visitor)
    path, form = f"/jobs/{job.id}/approve", {"candidate": candidate}
    for token, headers in (
        ("", {}),
        ("é", {}),
        (earlier, {}),
        (csrf, {"Origin": "http://127.0.0.1:1"}),
        (csrf, {"Sec-Fetch-Site": "same-site"}),
    ):
        assert visitor.post(path, data=form | {"csrf": token}, headers=headers).status_code == 403
    assert visitor.post(f"/v1{path}", json=form).status_code == 401
    assert visitor.post("/sign-in", data={"token": visitor.token}, headers={"Origin": "null"}).status_code == 403
    assert job.status().status == "awaiting_approval"
    assert visitor.post(path, data=form | {"csrf": csrf}, headers={"Origin": service.url}).status_code == 303
    assert job.result(60).approval.by == visitor.name


def test_every_page_has_a_strict_policy(visitor):
    for path in ("/sign-in", "/", "/jobs/none"):
        policy = visitor.get(path).headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy


def test_a_diff_that_is_cut_says_so(service, visitor):
    sign_in(visitor)
    calls = [{"type": "write_file", "path": "long.txt", "content": ("x" * 999 + "\n") * 300}]
    job = service.direct.submit("shop", calls)
    job.result(60)
    assert "too long to show whole" in visitor.get(f"/jobs/{job.id}").text


def test_content_that_looks_like_a_header_stays_in_the_diff():
    diff = "diff --git a/a/b b/a/b\nindex 1..2\n--- a/a/b\n+++ b/a/b\n@@ -7,2 +9,2 @@\n--- x\n+++ y\x0c\n z\n"
    (file,) = split_diff(diff)
    assert file.name == "a/b"
    assert file.lines[1:] == [("del", "--- x", 7, ""), ("add", "+++ y\x0c", "", 9), ("same", " z", 8, 10)]


def test_the_page_offers_a_bundle_that_git_can_fetch(service, visitor, tmp_path):
    sign_in(visitor)
    job, candidate = service.waiting_job()
    page = visitor.get(f"/jobs/{job.id}").text
    assert (f"patchkiln checkout {job.id}" in page, "patchkiln publish" in page) == (True, False)
    link = re.search(r'id="download" href="(.*?)"', page)[1]
    git(tmp_path, "clone", "-q", f"file://{service.repos['shop']}", ".")
    download = visitor.get(link)
    (tmp_path / re.search(r'filename="(.*)"', download.headers["content-disposition"])[1]).write_bytes(download.content)
    git(tmp_path, *re.search(r"<code>git (fetch .*?)</code>", page)[1].split())
    assert git(tmp_path, "rev-parse", f"candidate/{job.id[:8]}") == candidate

    assert service.request("GET", link).status_code == 401
    assert service.request("GET", link, service.token(repos=["vault"])).status_code == 404
    assert service.request("GET", link, service.token(rights=["submit"])).status_code == 403
    job.cancel()


def test_a_shown_policy_holds_nothing_else_of_the_entry(service):
    job, candidate = service.waiting_job()
    body = {"repo": "shop", "step": {"action": "show", "commit": candidate, "form": "policy"}}
    shown = service.request("POST", "/v1/jobs?wait=30", service.token(), json=body).json()["text"]
    assert json.loads(shown).keys() == Policy.model_fields.keys()
    job.cancel()


def test_the_page_shows_what_was_delivered_and_offers_to_publish_red_work(service, visitor):
    def page_with(**fields):
        stored = result.model_dump(mode="json") | fields
        service.store.redis.hset(key("job", result.job_id), "result", json.dumps(stored))
        return visitor.get(f"/jobs/{result.job_id}").text

    sign_in(visitor)
    result = service.direct.submit("shop", batch()).result(60)
    page = page_with(pull_request={"number": 7, "url": "https://git.example.com/pulls/7"}, delivery_error="No label")
    assert '<a href="https://git.example.com/pulls/7" rel="noreferrer">#7</a>' in page
    assert ('class="notice text warn" id="summary"' in page, "patchkiln publish" in page) == (True, False)
    assert "javascript:" not in page_with(pull_request={"number": 7, "url": "javascript:alert(1)"})
    assert f"patchkiln publish {result.job_id}" in page_with(status="rejected", reason="checks_failed")
    assert "patchkiln publish" not in page_with(status="rejected", reason="denied")
