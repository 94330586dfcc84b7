"""The same job through each interface."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

from anyio.from_thread import start_blocking_portal
from celery import Celery

from benchmarks.inputs import image
from benchmarks.kiln import TIMEOUT
from benchmarks.lab import Lab, time_job
from benchmarks.report import Series
from benchmarks.work import Contender, Edit, Work, expect
from patchkiln.workspace.backends import make_backend
from tests.cluster import PATCHKILN, toml
from tests.server.support import Server


def interfaces(lab: Lab) -> None:
    """A job through each interface, on itsdangerous and on 70,000 files."""
    ways = {"HTTP": _http, "Celery task": _celery, "patchkiln submit": _submit, "patchkiln run": _run}
    for name in "small", "large":
        direct, work, others = lab.ours(name), lab.works[name], []
        for who, way in ways.items():
            with lab.report.noting_failure(f"{who} on {name}"), way(lab, work) as job:
                once = partial(time_job, work, job)
                others.append(lab.series(name, who, once, first=once()))
        with lab.report.noting_failure(f"MCP on {name}"):
            others.append(_mcp(lab, work))
        lab.report.finish(direct, others)


@contextmanager
def _http(lab: Lab, work: Work) -> Iterator[Contender]:
    server = Server(lab.folder, lab.kiln.redis.url).start()
    try:
        with server.client(repos=[work.name]) as client:
            yield partial(lab.kiln.job, work, client=client)
    finally:
        server.stop()


@contextmanager
def _celery(lab: Lab, work: Work) -> Iterator[Contender]:
    @contextmanager
    def job(edit: Edit) -> Iterator[None]:
        task = app.send_task("patchkiln.submit", (work.name, edit.calls), {"branch": edit.branch}, queue="patchkiln")
        result = task.get(TIMEOUT)
        yield
        _expect_committed(result)

    with Celery(broker=lab.kiln.redis.url, backend=lab.kiln.redis.url, set_as_current=False) as app:
        yield job


@contextmanager
def _submit(lab: Lab, work: Work) -> Iterator[Contender]:
    yield partial(_command, lab, ["submit", work.name, "--wait"])


@contextmanager
def _run(lab: Lab, work: Work) -> Iterator[Contender]:
    config, data_dir = lab.folder / "run.toml", lab.folder / "run"
    config.write_text(toml({"data_dir": data_dir}))
    try:
        yield partial(_command, lab, ["run", work.repo, "--check", work.check, "--image", image(), "--config", config])
    finally:
        with closing(make_backend("docker", data_dir)) as backend:
            backend.sweep(0)


@contextmanager
def _command(lab: Lab, arguments: list[object], edit: Edit) -> Iterator[None]:
    """From the start of the process to its exit."""
    command = [*PATCHKILN, *arguments, "--json", "--branch", edit.branch]
    done = subprocess.run(command, input=json.dumps(edit.calls), capture_output=True, text=True, env=_env(lab))
    yield
    expect(done.returncode == 0, done.stdout + done.stderr)
    _expect_committed(json.loads(done.stdout))


def _mcp(lab: Lab, work: Work) -> Series:
    """The tools `apply_patch` and `land` of a running server, whose edits follow each other on its one branch."""
    import mcp

    branch, files = "bench/mcp", work.files
    command, *args = *PATCHKILN, "mcp", work.name, "--branch", branch

    async def call(tool: str, **arguments: str) -> None:
        reply = await session.call_tool(tool, arguments)
        expect(not reply.is_error, reply.content[0].text)

    @contextmanager
    def job(edit: Edit) -> Iterator[None]:
        updates = "".join(f"*** Update File: {one['path']}\n{one['diff']}" for one in edit.calls)
        portal.call(partial(call, "apply_patch", patch=f"*** Begin Patch\n{updates}*** End Patch\n"))
        portal.call(partial(call, "land", message="Edit"))
        yield

    def once() -> float:
        nonlocal files
        edit = work.edit(files, branch)
        files = edit.files
        return time_job(work, job, edit)

    client = mcp.Client(mcp.StdioServerParameters(command=command, args=args, env=_env(lab)))
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(client) as session:
        return lab.series(work.name, "MCP", once, first=once())


def _env(lab: Lab) -> dict[str, str]:
    return os.environ | {"PATCHKILN_REDIS_URL": lab.kiln.redis.url}


def _expect_committed(result: dict) -> None:
    expect((result["status"], result["sandbox"]) == ("committed", "docker"), result["summary"])
