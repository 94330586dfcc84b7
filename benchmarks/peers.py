"""The peers, each driven the fastest way that we found.

They get the edited files ready made, and their teardown is not part of a job's time. The three libraries upload one
tar, nearly all of which is made ahead, and the host commits for them with one git process. Those that take Docker's
options unpack it in memory, so that a slow storage driver does not count against them.
"""

import asyncio
import functools
import io
import logging
import os
import secrets
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import docker

from benchmarks.inputs import IMAGE
from benchmarks.work import Contender, Edit, Work, expect
from tests.support import free_port, git

LABEL, RUN_ID = "patchkiln-benchmark", secrets.token_hex(8)


@contextmanager
def script(work: Work) -> Iterator[Contender]:
    """`git clone`, `docker run --rm`, commit and push."""
    url = work.entry["url"]
    clone = ["--shared"]
    if url != work.repo:
        os.environ.pop("GIT_SSL_CAINFO", None)  # it would win over the setting
        settings = {"http.sslCAInfo": work.entry["ca_file"], "credential.helper": work.entry["credential_helper"]}
        clone = ["--depth=1", *(f"--config={name}={value}" for name, value in settings.items())]
    options = ["--rm", "--network=none", f"--user={os.getuid()}", f"--label={LABEL}={RUN_ID}", "--workdir=/repo"]

    @contextmanager
    def job(edit: Edit) -> Iterator[None]:
        with tempfile.TemporaryDirectory(dir=work.repo.parent) as copy:
            git(copy, "clone", "-q", *clone, url, ".")
            for path, text in edit.files.items():
                Path(copy, path).write_text(text)
            command = ["docker", "run", *options, f"--volume={copy}:/repo", IMAGE, "sh", "-c", work.check]
            done = subprocess.run(command, capture_output=True, text=True)
            expect(done.returncode == 0, done.stdout + done.stderr)
            git(copy, "-c", "maintenance.auto=false", "commit", "-qm", "Edit", "--", *edit.files)
            git(copy, "push", "-q", "origin", f"HEAD:refs/heads/{edit.branch}")
            yield

    yield job


def used_once_pool(image: str, options: dict[str, object]) -> AbstractContextManager[object]:
    """llm-sandbox's pool of containers that are started ahead and used once."""
    from llm_sandbox.pool import PoolConfig
    from llm_sandbox.pool.docker_pool import DockerPoolManager

    config = PoolConfig(min_pool_size=2, max_pool_size=4, max_container_uses=1)
    # Its containers ignore SIGTERM, so each teardown would otherwise take ten seconds.
    runtime = {"stop_signal": "SIGKILL", "labels": {LABEL: RUN_ID}, **options}
    return DockerPoolManager(config, "python", image, runtime_configs=runtime, skip_environment_setup=True)


@contextmanager
def llm_sandbox(work: Work) -> Iterator[Contender]:
    from llm_sandbox.pool.session import PooledSandboxSession

    @contextmanager
    def job(edit: Edit) -> Iterator[None]:
        with PooledSandboxSession(pool) as session:
            # What `copy_to_runtime` does, less a command to make the folder. The engine cannot write to a tmpfs.
            session.container.put_archive("/tmp", _member("repo.tar", _tar(work, edit)))
            done = session.execute_command(["sh", "-c", f"tar xf /tmp/repo.tar && {work.check}"])
            expect(done.exit_code == 0, done.stdout + done.stderr)
            _commit(work, edit)
            yield

    with used_once_pool(IMAGE, {"network_disabled": True, "working_dir": "/repo", "tmpfs": {"/repo": "exec"}}) as pool:
        yield job


@contextmanager
def swe_rex(work: Work) -> Iterator[Contender]:
    """Its server is in the image already, and the host's network saves it the making of one."""
    from swerex.deployment.docker import DockerDeployment
    from swerex.runtime.abstract import Command, UploadRequest

    quiet = logging.getLogger(__name__)

    @contextmanager
    def job(edit: Edit) -> Iterator[None]:
        port = free_port()
        options = ["--network=host", f"--env=SWEREX_PORT={port}", f"--label={LABEL}={RUN_ID}", "--workdir=/repo"]
        options += "--tmpfs=/repo:exec", "--tmpfs=/tmp"
        box = DockerDeployment(image=IMAGE, pull="never", port=port, docker_args=options, logger=quiet)
        with asyncio.Runner() as loop, tempfile.NamedTemporaryFile() as tar:
            try:
                Path(tar.name).write_bytes(_tar(work, edit))
                loop.run(box.start())
                box.runtime.logger = quiet
                loop.run(box.runtime.upload(UploadRequest(source_path=tar.name, target_path="/tmp/repo.tar")))
                command = Command(command=f"tar xf /tmp/repo.tar && {work.check}", shell=True)
                done = loop.run(box.runtime.execute(command))
                expect(done.exit_code == 0, done.stdout + done.stderr)
                _commit(work, edit)
                yield
            finally:
                loop.run(box.stop())

    yield job


@contextmanager
def agents_sdk(work: Work) -> Iterator[Contender]:
    """The OpenAI Agents SDK's Docker sandbox."""
    import agents
    from agents.sandbox.sandboxes.docker import DockerSandboxClient, DockerSandboxClientOptions

    agents.set_tracing_disabled(True)
    client = DockerSandboxClient(docker.from_env())
    options = DockerSandboxClientOptions(IMAGE, network_mode="none", labels={LABEL: RUN_ID})

    @contextmanager
    def job(edit: Edit) -> Iterator[None]:
        with asyncio.Runner() as loop:
            session = loop.run(client.create(options=options))
            try:
                # `start` would only make an empty workspace, which this makes too.
                loop.run(session.hydrate_workspace(io.BytesIO(_tar(work, edit))))
                done = loop.run(session.exec("sh", "-c", f"cd /workspace && {work.check}", shell=False))
                expect(done.ok(), (done.stdout + done.stderr).decode())
                _commit(work, edit)
                yield
            finally:
                loop.run(client.delete(session))

    yield job


PEERS = {"script": script, "llm-sandbox": llm_sandbox, "SWE-ReX": swe_rex, "Agents SDK": agents_sdk}


def remove_leftovers() -> None:
    """This run's containers, if a peer failed or was interrupted."""
    api = docker.from_env().api
    for container in api.containers(all=True, filters={"label": f"{LABEL}={RUN_ID}"}):
        with suppress(docker.errors.APIError):  # it is on its way out already
            api.remove_container(container["Id"], force=True)


def _tar(work: Work, edit: Edit) -> bytes:
    return b"".join([*(_member(path, text.encode()) for path, text in edit.files.items()), _other_files(work)])


def _member(path: str, data: bytes) -> bytes:
    header = tarfile.TarInfo(path)
    header.size = len(data)
    return b"".join([header.tobuf(), data, bytes(-len(data) % tarfile.BLOCKSIZE)])


@functools.lru_cache(maxsize=1)
def _other_files(work: Work) -> bytes:
    return subprocess.check_output(["git", "-C", work.repo, "archive", "main", *(f":!{path}" for path in work.files)])


def _commit(work: Work, edit: Edit) -> None:
    stream = f"commit refs/heads/{edit.branch}\ncommitter Test <test@example.com> now\ndata 4\nEdit\nfrom main\n"
    for path, text in edit.files.items():
        stream += f"M 100644 inline {path}\ndata {len(text.encode())}\n{text}\n"
    git(
        work.repo, "-c", "fastimport.unpackLimit=0", "fast-import", "--quiet", "--date-format=now", data=stream.encode()
    )
