"""`patchkiln up`: a private Redis, a worker and the server, which start and stop as one."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from patchkiln.config.operator import OperatorConfig, load_config
from patchkiln.errors import BadRequest, Fault, PatchkilnError
from patchkiln.git.repository import Repository
from patchkiln.git.transport import Source
from patchkiln.interrupt import Interrupt, Interrupted
from patchkiln.queue import registry
from patchkiln.queue.store import Store
from patchkiln.queue.tokens import Tokens
from patchkiln.server import state_folder
from patchkiln.server.app import listen, make_server, url_of
from patchkiln.text import tail
from patchkiln.workspace.backends import make_backend
from patchkiln.workspace.environment import waiting
from patchkiln_sandbox.api import Backend, SandboxError, SandboxUnavailable

AGENT, REVIEWER = "up-agent", "up-reviewer"  # two tokens, since none may approve its own job
START_WAIT = 120.0
STOP_WAIT = 10.0


@dataclass(frozen=True)
class Ready:
    url: str
    link: str
    reviewer: str  # the name of the token that the link stands for
    token: str
    repos: list[str]
    folder: Path
    token_config: Path  # what `patchkiln token --config` needs to find the Redis


@dataclass(frozen=True)
class _Child:
    name: str
    process: subprocess.Popen[bytes]
    log: Path

    def check(self) -> None:
        if self.process.poll() is not None:
            end = tail(self.log.read_text(errors="replace"))
            raise Fault(f"The {self.name} stopped. The end of {self.log}:\n{end}")

    def wait_until(self, is_ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + START_WAIT
        while time.monotonic() < deadline:
            self.check()
            with suppress(Fault):
                if is_ready():
                    return
            time.sleep(0.02)
        raise Fault(f"The {self.name} was not ready after {START_WAIT:.0f} s. See {self.log}.")


def _state_folder(config: OperatorConfig, subject: Path) -> Path:
    folder = state_folder.folder_for(config.state_dir, subject)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def config_for(repo: Path, sandbox: str) -> Path:
    """Write an operator's file that serves one local repository, under its folder's name."""
    repo, config = repo.resolve(), OperatorConfig()
    with closing(Repository(Source(str(repo)), config.data_dir)):  # refuses what is not a repository
        name = re.sub(r"[^\w.-]+", "-", repo.name.removesuffix(".git"), flags=re.ASCII).strip(".-") or "repo"
    path = _state_folder(config, repo) / "worker.toml"
    url = json.dumps(str(repo), ensure_ascii=False)
    path.write_text(f'sandbox = "{sandbox}"\n\n[repos."{name}"]\nurl = {url}\nbranches = ["agent/*"]\n', "utf-8")
    return path


def run_stack(
    config_path: Path, subject: Path, port: int, stop: threading.Event, announce: Callable[[Ready], None]
) -> None:
    """Serve until `stop` is set, or a part dies. `subject` is what the user named: a repository, or that file."""
    config = load_config(config_path)
    try:
        backend = make_backend(config.sandbox, config.data_dir)  # else the worker would start, and fail every job
    except SandboxUnavailable as error:
        hint = "\nWith no engine, use `--sandbox bubblewrap`." if config.sandbox == "docker" else ""
        raise Fault(f"{error}{hint}") from None
    with closing(backend), suppress(Interrupted):
        if backend.name == "docker":
            _build_images(backend, config, stop)
    if stop.is_set():
        return
    folder = _state_folder(config, subject)
    with ExitStack() as stack:
        stack.enter_context(state_folder.locked(folder))
        listener = stack.enter_context(listen("127.0.0.1", port))
        children, redis_url, token_config = [], config.redis_url, config_path.absolute()
        if "redis_url" not in config.model_fields_set:  # a Redis that the file names is used as it is
            state_folder.carry_over(state_folder.cached_folder(config.data_dir, subject), folder)
            redis, redis_url = stack.enter_context(_private_redis(folder))
            children.append(redis)
            token_config = folder / "redis.toml"
            token_config.write_text(f'redis_url = "{redis_url}"\n')
        store = Store(redis_url)
        tokens, repos = Tokens(store), list(config.repos)
        command = [sys.executable, "-P", "-m", "patchkiln", "worker", "--config", str(config_path)]
        worker = stack.enter_context(_run("worker", command, folder, PATCHKILN_REDIS_URL=redis_url))
        children.append(worker)
        server = make_server(redis_url)
        worker.wait_until(lambda: any(w.name.endswith(f":{worker.process.pid}") for w in registry.workers(store)))

        for name in (AGENT, REVIEWER):
            tokens.revoke(name)
        token = tokens.create(AGENT, repos, ["*"], ["read", "submit"])
        tokens.create(REVIEWER, repos, ["*"], ["read", "submit", "approve"])
        url = url_of(listener)
        announce(Ready(url, tokens.new_link(REVIEWER, url), REVIEWER, token, repos, folder, token_config))

        def watch() -> None:
            while not stop.wait(0.2) and all(child.process.poll() is None for child in children):
                pass
            server.should_exit = True

        threading.Thread(target=watch, daemon=True).start()
        server.run([listener])
        for child in children:
            child.check()


def _build_images(backend: Backend, config: OperatorConfig, stop: threading.Event) -> None:
    """The worker would build them too, but with its progress in a log, and while the first job waits."""
    interrupt = Interrupt()

    def interrupt_when_stopped() -> None:
        stop.wait()
        interrupt.set()

    threading.Thread(target=interrupt_when_stopped, daemon=True).start()
    for image in dict.fromkeys(_own_images(config)):
        try:
            waiting(interrupt, partial(backend.pin, image))
        except SandboxError as error:
            raise Fault(str(error)) from None


def _own_images(config: OperatorConfig) -> Iterator[str]:
    """Those that the policies need, as far as they can be read with no network. A job reports a faulty one."""
    from patchkiln_sandbox.docker.backend import DEFAULT_IMAGE
    from patchkiln_sandbox.docker.recipes import RECIPES

    for name in config.repos:
        with suppress(PatchkilnError):
            repo = config.repo(name.replace("*", "any"))
            policy, source = repo.policy(None), Source(repo.url)
            if source.path and "*" not in name:
                with closing(Repository(source, config.data_dir)) as repository:
                    if tip := repository.tip(repository.default_branch()):
                        policy = repo.policy_in(repository.tree(tip))
            for one in policy.by_environment():
                if policy.projects and not (one.checks or one.build or one.fix or one.lock):
                    continue
                if RECIPES.named(image := one.image or DEFAULT_IMAGE):
                    yield image
                if one.setup or one.lock or one.system_packages:
                    yield "patchkiln/proxy"


@contextmanager
def _private_redis(folder: Path) -> Iterator[tuple[_Child, str]]:
    if not shutil.which("redis-server"):
        raise BadRequest("`patchkiln up` needs redis-server. On Debian: apt-get install redis-server")
    # A port, not a socket in the folder, whose path may be too long for one.
    with listen("127.0.0.1", 0) as probe:
        port, password = probe.getsockname()[1], secrets.token_hex(24)
    durable = 'appendonly yes\nappendfsync always\nsave ""\n'
    (folder / "redis.conf").write_text(f"bind 127.0.0.1\nport {port}\nrequirepass {password}\n{durable}")
    url = f"redis://:{password}@127.0.0.1:{port}/0"
    files = folder / state_folder.REDIS
    files.mkdir(exist_ok=True)
    with _run("Redis", ["redis-server", str(folder / "redis.conf"), "--dir", str(files)], folder) as redis:
        with closing(Store(url, retries=0)) as store:
            redis.wait_until(store.ping)
        yield redis, url


@contextmanager
def _run(name: str, command: list[str], folder: Path, **env: str) -> Iterator[_Child]:
    log = folder / f"{name.lower()}.log"
    with log.open("wb") as out:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=out, env=os.environ | env)
    try:
        yield _Child(name, process, log)
    finally:
        # At SIGTERM a worker lets its jobs finish, and at SIGQUIT it hands them back.
        for how in (signal.SIGTERM, signal.SIGQUIT, signal.SIGKILL):
            process.send_signal(how)
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_WAIT)
