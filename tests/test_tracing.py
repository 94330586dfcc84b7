"""Traces from a caller's span to the landing, as a collector on loopback receives them."""

import asyncio
import json
import os
import secrets
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from celery import Celery
from opentelemetry.propagate import inject
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider

from patchkiln import AsyncClient, Client, tracing
from tests.cluster import Worker, create
from tests.forges.stand_ins import GitHub
from tests.server.support import Server
from tests.support import RedisServer, free_port, git, make_repo, until

PRIVATE = "private-4f1c"  # is in the source, a check's command, its output and its environment
POLICY = f"""
prepare = ["true"]
build = ["true"]
env.SECRET = "{PRIVATE}"
checks.lint.run = "echo {PRIVATE}"
checks.test.run = "cat *.txt; test ! -e bad.txt"
"""
PARENT = f"00-{'a' * 32}-{'b' * 16}-01"
ERROR = 2  # OTLP's status code

tracer = TracerProvider().get_tracer("caller")


class Collector(ThreadingHTTPServer):
    def __init__(self):
        self.bodies = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(handler):
                self.bodies.append(handler.rfile.read(int(handler.headers["Content-Length"])))
                handler.send_response(200)
                handler.end_headers()

            def log_message(*_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        threading.Thread(target=self.serve_forever, daemon=True).start()
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "no_proxy": "127.0.0.1"}

    def spans(self, trace_id=None):
        """In the order in which they began."""
        batches = [one for body in self.bodies for one in ExportTraceServiceRequest.FromString(body).resource_spans]
        found = [
            SimpleNamespace(
                name=span.name,
                trace_id=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                state=span.trace_state,
                start=span.start_time_unix_nano,
                failed=span.status.code == ERROR,
                facts=attributes(span),
                service=attributes(batch.resource)["service.name"],
            )
            for batch in batches
            for scope in batch.scope_spans
            for span in scope.spans
        ]
        return sorted((span for span in found if trace_id in (None, span.trace_id)), key=lambda span: span.start)

    def answered(self, job_id, status):
        """The span of the attempt that gave this status."""
        wanted = {"job_id": job_id, "status": status}.items()
        return until(lambda: next((span for span in self.spans() if wanted <= span.facts.items()), None))


def attributes(holder):
    values = {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in holder.attributes}
    return {key.removeprefix("patchkiln."): value for key, value in values.items()}


def ids(span):
    context = span.get_span_context()
    return f"{context.trace_id:032x}", f"{context.span_id:016x}"


def batch(name=None):
    return [create(name or f"{secrets.token_hex(4)}.txt", f"{PRIVATE}\n")]


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector
        collector.shutdown()


@pytest.fixture(scope="module")
def site(tmp_path_factory, collector):
    """`shop` has checks and a forge, and `plain` neither."""
    folder = tmp_path_factory.mktemp("traced")
    redis = RedisServer(folder / "redis").start()
    shop, plain = make_repo(folder / "shop.git", {"patchkiln.toml": POLICY}), make_repo(folder / "plain.git", {"a": ""})
    try:
        with GitHub(folder / "forge", shop) as forge:
            entries = {
                "shop": {"branches": ["*"], **forge.entry_of_folder},
                "plain": {"branches": ["*"], "url": plain, "allow_no_checks": True},
                "missing": {"url": folder / f"{PRIVATE}.git"},
            }
            worker = Worker(folder / "worker", redis.url, entries, concurrency=1, pool_size=0, check_ahead=False)
            with pytest.MonkeyPatch.context() as patch:
                # A worker's own $TRACEPARENT is not its jobs'.
                for name, value in {**collector.env, "OTEL_BSP_SCHEDULE_DELAY": "50", "TRACEPARENT": PARENT}.items():
                    patch.setenv(name, value)
                server = Server(folder, redis.url).start()
                worker.start()
            with Client(redis.url) as kiln:
                yield SimpleNamespace(kiln=kiln, worker=worker, server=server, forge=forge, url=redis.url)
            server.stop()
            worker.__exit__()
    finally:
        redis.kill()


def test_one_trace_runs_from_the_callers_span_to_the_landing_and_the_forge(site, collector):
    with tracer.start_as_current_span("agent turn") as turn:
        result = site.kiln.submit("shop", batch(), branch="topic", pull_request=True, message=PRIVATE).result(120)
    trace_id, turn_id = ids(turn)
    assert (result.status, result.pull_request.number) == ("committed", 1), result.summary
    last = collector.answered(result.job_id, "committed")
    until(lambda: [span.name for span in collector.spans(trace_id)].count("job") == 2)

    spans = collector.spans(trace_id)

    def below(parent):
        return [(span.name, below(span.id)) for span in spans if span.parent == parent]

    checks = [("prepare", []), ("build", []), ("check lint", []), ("check test", [])]
    stages = [("fetch", []), ("resolve", []), ("merge", []), ("check", checks), ("land", [])]
    assert below(turn_id) == [("job", stages), ("job", [("deliver", [])])]
    assert (last.facts["commit"], last.facts["repo"], last.facts["branch"]) == (result.commit, "shop", "topic")
    assert {(span.service, span.failed) for span in spans} == {("patchkiln", False)}
    lines = until(lambda: [line for line in site.worker.log.read_text().splitlines() if result.job_id in line])
    assert {json.loads(line)["trace_id"] for line in lines} == {trace_id}
    assert not any(word.encode() in body for body in collector.bodies for word in (PRIVATE, site.forge.PASSWORD))


def test_a_failed_check_and_a_fault_are_marked_and_not_quoted(site, collector):
    with tracer.start_as_current_span("agent turn") as turn:
        rejected = site.kiln.submit("shop", batch("bad.txt")).result(120)
        broken = site.kiln.submit("missing", batch()).result(120)
    assert PRIVATE in rejected.summary and PRIVATE in broken.summary
    job = collector.answered(rejected.job_id, "rejected")
    assert (job.failed, job.facts["reason"]) == (False, "checks_failed")
    until(lambda: any(span.facts.get("job_id") == broken.job_id for span in collector.spans()))
    failed = {(span.name, span.facts["error.type"]) for span in collector.spans(ids(turn)[0]) if span.failed}
    assert failed == {("check test", "failed"), ("job", "BadRequest")}
    assert not any(PRIVATE.encode() in body for body in collector.bodies)


def by_async_client(site):
    async def submit():
        async with AsyncClient(site.url) as kiln:
            return (await kiln.submit("plain", batch())).id

    return asyncio.run(submit())


def by_http(site):
    with site.server.client(repos=["plain"]) as kiln:
        return kiln.submit("plain", batch()).id


def by_http_with_a_large_body(site):
    """The server reads it in another process."""
    with site.server.client(repos=["plain"]) as kiln:
        return kiln.submit("plain", [create("large.txt", f"{'x' * 99}\n" * 11_000)]).id


def by_draft(site):
    draft = site.kiln.draft("plain")
    draft.apply(batch())
    return draft.land().job_id


def by_celery(site):
    """With the headers that OpenTelemetry's instrumentation of Celery adds. The chain's next task gets them too."""
    inject(headers := {})
    with Celery("backend", broker=site.url, set_as_current=False) as app:
        then = app.signature("backend.next", queue="backend")
        app.send_task("patchkiln.submit", ("plain", batch()), queue="patchkiln", headers=headers, chain=[then])
        with app.connection_for_read() as connection, connection.SimpleQueue("backend", no_ack=True) as tasks:
            message = tasks.get(timeout=60)
    assert message.headers["traceparent"] == headers["traceparent"]
    return message.payload[0][0]["job_id"]


@pytest.mark.parametrize("submit", [by_async_client, by_http, by_http_with_a_large_body, by_draft, by_celery])
def test_every_way_in_continues_the_trace(site, collector, submit):
    with tracer.start_as_current_span("agent turn") as turn:
        job_id = submit(site)
    span = collector.answered(job_id, "committed")
    assert (span.trace_id, span.parent) == ids(turn)


def test_a_job_without_a_callers_trace_keeps_one_of_its_own_across_attempts(site, collector):
    with site.server.client(repos=["plain"]) as kiln:
        job = kiln.submit("plain", batch(), require_approval=True)
        asked = collector.answered(job.id, "awaiting_approval")
    site.kiln.job(job.id).approve(until(lambda: site.kiln.job(job.id).status().approval).candidate, by="reviewer")
    landed = collector.answered(job.id, "committed")
    assert (asked.parent, landed.parent, asked.trace_id) == ("", "", landed.trace_id)
    assert landed.trace_id not in PARENT


def test_a_repeat_in_another_trace_is_the_same_job(site, collector):
    calls, sent = batch(), []
    for _ in range(2):
        with tracer.start_as_current_span("try") as one:
            sent.append((site.kiln.submit("plain", calls, key="once").id, ids(one)[0]))
    (job_id, first), (again, _) = sent
    assert (again, collector.answered(job_id, "committed").trace_id) == (job_id, first)


def run(tmp_path, env, before=""):
    """`patchkiln run`. Its last line on standard error lists the modules that it loaded."""
    repo = make_repo(tmp_path / "shop", {"a": ""}, bare=False)
    report = "atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    code = f"import atexit, sys; {report}; {before or 'pass'}; from patchkiln.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "run", repo, "--no-checks", "--json", "--branch", "main"],
        input=json.dumps(batch()),
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path), "TRACEPARENT": PARENT} | env,
        capture_output=True,
        text=True,
    )
    assert json.loads(done.stdout)["commit"] == git(repo, "rev-parse", "main"), done.stderr
    return json.loads(done.stdout), done.stderr


def test_run_continues_the_trace_of_its_environment(tmp_path, collector):
    result, _ = run(tmp_path, collector.env | {"TRACESTATE": "vendor=1", "OTEL_SERVICE_NAME": "kiln-eu"})
    span = collector.answered(result["job_id"], "committed")
    assert (f"00-{span.trace_id}-{span.parent}-01", span.state, span.service) == (PARENT, "vendor=1", "kiln-eu")


@pytest.mark.parametrize("switch", [None, {"OTEL_SDK_DISABLED": "TRUE"}, {"OTEL_TRACES_EXPORTER": "none"}])
def test_nothing_is_imported_while_it_is_off(tmp_path, collector, switch):
    _, loaded = run(tmp_path, collector.env | switch if switch else {})
    assert "patchkiln.tracing" in loaded and "opentelemetry" not in loaded


def test_a_client_imports_nothing_for_it(site):
    """redis-py itself imports OpenTelemetry wherever that is installed."""
    submit = f"import patchkiln; patchkiln.Client(sys.argv[1]).submit('plain', {batch()})"
    code = f"import sys, redis.asyncio; before = set(sys.modules); {submit}; print(*sys.modules.keys() - before)"
    loaded = subprocess.check_output([sys.executable, "-c", code, site.url], text=True)
    assert "patchkiln.tracing" in loaded and "opentelemetry" not in loaded


@pytest.mark.parametrize(
    ("env", "before", "said"),
    [
        ({"OTEL_TRACES_EXPORTER": "otlp"}, "sys.modules['opentelemetry'] = None", "pip install 'patchkiln[otel]'"),
        ({"OTEL_TRACES_EXPORTER": "zipkin_json"}, "", "opentelemetry-exporter-zipkin-json"),
        ({"OTEL_TRACES_EXPORTER": "console"}, "", '"name": "land"'),
        ({"OTEL_EXPORTER_OTLP_TIMEOUT": "0.1"}, "", "Failed to export"),
    ],
)
def test_a_job_lands_whatever_becomes_of_its_spans(tmp_path, env, before, said):
    nobody = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}", "no_proxy": "127.0.0.1"}
    assert said in run(tmp_path, nobody | env, before)[1]


@pytest.mark.parametrize(
    ("headers", "kept"),
    [
        ({"traceparent": f" {PARENT}\n", "tracestate": "a=1", "baggage": "user=ada"}, ["traceparent", "tracestate"]),
        ({"traceparent": PARENT, "tracestate": "a=1\r\nHost: x"}, ["traceparent"]),
        ({"traceparent": PARENT, "tracestate": "a=" + "1" * 600}, ["traceparent"]),
        ({"traceparent": PARENT.replace("a", "0"), "tracestate": "a=1"}, []),
        ({"traceparent": PARENT.upper()}, []),
        ({"traceparent": ["not", "text"]}, []),
    ],
)
def test_only_valid_headers_are_kept(headers, kept):
    assert list(tracing.read_context(headers)) == kept
