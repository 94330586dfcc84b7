"""The API as a caller in another language sees it."""

import json
import socket
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from patchkiln import Client, Fault, NotAllowed
from patchkiln.intake import MAX_REQUEST_BYTES
from patchkiln.server import api
from tests.cluster import create, update
from tests.server.support import batch, problem, unique
from tests.support import free_port, git, until

ENVELOPE = "*** Begin Patch\n*** Add File: text.txt\n+text\n*** End Patch\n"
UNIFIED = "--- /dev/null\n+++ b/text.txt\n@@ -0,0 +1 @@\n+text\n"


@pytest.fixture(scope="module")
def token(service):
    return service.token(repos=None)


def test_a_job_with_curl_alone(service, token):
    branch = unique()
    body = json.dumps({"repo": "shop", "calls": [create("curl.txt")], "branch": branch})
    headers = ["-H", f"Authorization: Bearer {token}", "-H", f"Idempotency-Key: {branch} é"]
    command = ["curl", "-sS", "--fail", *headers, "-d", body, f"{service.url}/v1/jobs?wait=60"]
    first, again = (json.loads(subprocess.check_output(command)) for _ in range(2))
    assert first == again
    assert first["commit"] == git(service.repos["shop"], "rev-parse", branch)
    assert service.direct.submit("shop", [create("curl.txt")], branch=branch, key=f"{branch} é").id == first["job_id"]


@pytest.mark.parametrize("calls", [ENVELOPE, UNIFIED, create("text.txt"), {"output": [create("text.txt")]}])
def test_calls_are_whatever_intake_takes(service, token, calls):
    body = json.dumps({"repo": "shop", "calls": calls}, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    response = service.request("POST", "/v1/jobs?wait=60", token, content=body)
    assert (response.status_code, response.json()["calls"][0]["paths"]) == (200, ["text.txt"])


def test_a_job_that_is_still_open_is_no_success(service, token):
    body = {"repo": "shop", "calls": batch(), "require_approval": True}
    response = service.request("POST", "/v1/jobs?wait=0.05", token, json=body)
    assert (response.status_code, response.json()["outputs"]) == (202, [])
    assert service.request("GET", response.headers["location"], token).json()["job_id"] == response.json()["job_id"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"calls": []}', "repo: Field required"),
        (b'{"repo": "shop"}', "batch is empty"),
        (b'{"repo": "shop", "calls": "hello"}', "not JSON"),
        (b'{"repo": "shop", "brnach": "x"}', "brnach: unknown key"),
        (b'{"repo": "\\ud800"}', "repo"),
        (b'{"repo": "shop", "metadata": {"a": NaN}}', "metadata"),
        (b'{"repo": "shop", "metadata": {"a": "\\ud800"}}', "metadata"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_told_its_fault(service, token, body, cause):
    response = service.request("POST", "/v1/jobs", token, content=body)
    assert problem(response) == (400, "BadRequest")
    assert cause in response.json()["detail"]


def test_every_error_is_a_problem(service, token):
    assert problem(service.request("GET", "/v1/nothing", token)) == (404, "BadRequest")
    assert problem(service.request("DELETE", "/v1/jobs", token)) == (405, "BadRequest")
    assert problem(service.request("GET", "/v1/jobs?before=nan", token)) == (400, "BadRequest")
    assert problem(service.request("GET", "/v1/jobs")) == (401, "NotAllowed")
    with pytest.raises(NotAllowed, match="PATCHKILN_TOKEN"):
        Client(service.url, token="")


@pytest.mark.parametrize(
    ("path", "framing", "start"),
    [
        ("/v1/jobs", f"Content-Length: {MAX_REQUEST_BYTES + 1}", b"{"),
        ("/v1/jobs/x/approve", "Transfer-Encoding: chunked", b"ffffffff\r\n" + b" " * (api.SMALL_BODY + 1)),
        ("/sign-in", "Transfer-Encoding: chunked", b"ffffffff\r\n" + b" " * (api.SMALL_BODY + 1)),
    ],
    ids=["declared", "chunked", "form"],
)
def test_a_body_past_the_limit_is_refused_before_its_end(service, token, path, framing, start):
    with socket.create_connection(("127.0.0.1", int(service.port)), timeout=30) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n{framing}\r\n\r\n"
        connection.sendall(head.encode() + start)
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_large_body_is_taken_and_refused_like_a_small_one(service):
    kiln, text = service.client(branches=[]), "a line of a large file\n" * 60_000
    result = kiln.submit("shop", [create("large.txt", text)]).result(60)
    assert git(service.repos["shop"], "cat-file", "-s", f"{result.commit}:large.txt") == str(len(text))
    with pytest.raises(NotAllowed, match="branch main"):
        kiln.submit("shop", [create("large.txt", text)], branch="main")


def stream(service, token, job, **headers):
    headers |= {"Authorization": f"Bearer {token}"}
    with httpx.stream("GET", f"{service.url}/v1/jobs/{job.id}/events", headers=headers, timeout=60) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        fields = {}
        for line in response.iter_lines():
            if line:
                fields.update([line.split(": ", 1)])
            elif "data" in fields:
                yield fields["id"], fields["event"], json.loads(fields.pop("data"))


def test_a_stream_is_live_and_resumes(service, token):
    job, candidate = service.waiting_job()
    live = stream(service, token, job)
    last_seen = next(event_id for event_id, _, data in live if data == {"status": "awaiting_approval"})
    job.approve(candidate, by="ann")
    rest = list(live)
    assert rest == [(event.id, event.type, event.data) for event in job.events(after=last_seen)]
    assert rest[-1][1:] == ("status", {"status": "committed"})
    assert list(stream(service, token, job, **{"Last-Event-ID": last_seen})) == rest


def test_a_stream_ends_with_its_token(service):
    name = unique()
    job, _ = service.waiting_job()
    live = stream(service, service.token(name), job)
    next(event for event in live if event[2] == {"status": "awaiting_approval"})
    service.tokens.revoke(name)
    threading.Timer(api.TRUSTED_FOR, job.cancel).start()
    assert list(live) == []


def test_streams_hold_no_threads_and_let_go_when_closed(service, token):
    def blocked():
        return service.store.redis.info("clients")["blocked_clients"]

    job, _ = service.waiting_job()
    request = f"GET /v1/jobs/{job.id}/events HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n\r\n".encode()
    connections = [socket.create_connection(("127.0.0.1", int(service.port))) for _ in range(200)]
    for connection in connections:
        connection.sendall(request)
    until(lambda: blocked() >= 200)
    assert Client(service.url, token=token).submit("shop", batch()).result(60).ok
    assert len(list(Path(f"/proc/{service.process.pid}/task").iterdir())) < 100
    for connection in connections:
        connection.close()
    until(lambda: blocked() < 20)


def test_a_job_takes_two_requests_on_one_connection(service, token):
    kiln, seen = Client(service.url, token=token), []
    kiln.transport._http.event_hooks["response"] = [lambda response: seen.append(response.extensions["network_stream"])]
    assert kiln.submit("shop", batch()).result(60).ok
    assert len(seen) == 2 and seen[0] is seen[1]


def test_a_submission_whose_answer_was_lost_is_one_job(service, token):
    kiln, answers = Client(service.url, token=token), []

    def lose_the_first(response):
        answers.append(response.headers["location"])
        if len(answers) == 1:
            raise httpx.ReadError("lost")

    kiln.transport._http.event_hooks["response"] = [lose_the_first]
    job = kiln.submit("shop", batch())
    assert answers == [f"/v1/jobs/{job.id}"] * 2


@pytest.mark.extended
def test_a_wait_outlasts_the_server_and_readiness_follows_redis(lone_server, redis_server):
    job, results = lone_server.client().submit("shop", batch()), []
    waiter = threading.Thread(target=lambda: results.append(job.result(60)))
    waiter.start()
    until(lambda: redis_server.client.info("clients")["blocked_clients"])
    lone_server.stop()
    assert "Traceback" not in lone_server.log.read_text()
    lone_server.start().direct.job(job.id).cancel()
    waiter.join()
    assert results[0].status == "cancelled"

    redis_server.kill()
    unready = lone_server.request("GET", "/readyz")
    assert problem(unready) == (503, "Fault") and str(redis_server.port) not in unready.text
    assert lone_server.request("GET", "/healthz").is_success
    redis_server.start()
    assert lone_server.request("GET", "/readyz").is_success


def test_a_server_that_is_not_there_is_a_fault(monkeypatch):
    monkeypatch.setattr("patchkiln.client.http._PAUSES", [0])
    with pytest.raises(Fault, match="no answer from 127"):
        Client(f"http://127.0.0.1:{free_port()}", token="x").jobs()


def test_metrics_count_what_happened(service, token):
    def scrape():
        families = text_string_to_metric_families(service.request("GET", "/metrics", token).text)
        return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}

    before = scrape()
    service.direct.submit("vault", batch()).result(60)
    service.direct.submit("vault", [update("a.txt", "absent", "x")]).result(60)
    service.waiting_job()
    after = scrape()
    grown = {name: value - before.get(name, 0) for name, value in after.items()}
    assert grown["patchkiln_jobs_total", "", "committed", "vault"] == 1
    assert grown["patchkiln_jobs_total", "patch_failed", "rejected", "vault"] == 1
    assert grown["patchkiln_stage_seconds_count", "land"] >= 1
    assert grown["patchkiln_queue_depth", "awaiting_approval"] >= 1
    assert after["patchkiln_queue_oldest_age_seconds", "awaiting_approval"] > 0
    assert after[("patchkiln_workers",)] == 1


@pytest.mark.extended
def test_schemathesis_finds_no_fault(service, token, tmp_path):
    job, _ = service.waiting_job()
    known = {"job_id": job.id, "draft_id": service.direct.draft("shop").id, "wait": 0}
    job.cancel()  # so that its stream ends
    (tmp_path / "schemathesis.toml").write_text("[parameters]\n" + "".join(f"{k} = {v!r}\n" for k, v in known.items()))
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = ["--seed=1", "--max-examples=5", "--phases=fuzzing", "--checks", checks, "--suppress-health-check=all"]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json", *options]
    done = subprocess.run(
        [*command, "-H", f"Authorization: Bearer {token}"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Tested: 18" in done.stdout, done.stdout + done.stderr
