"""Real worker processes on a real Redis, for tests that go through the whole product."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import docker
import psutil

from patchkiln.queue import registry
from patchkiln.queue.store import Store
from patchkiln.workspace.backends import make_backend
from patchkiln_sandbox.docker.engine import INSTALLATION
from patchkiln_sandbox.docker.volumes import ENTRY
from patchkiln_sandbox.owner import installation_id
from tests.conftest import engine_answers
from tests.support import until

PATCHKILN = [sys.executable, "-m", "patchkiln"]


def sandbox_kind():
    return "docker" if engine_answers() else "bubblewrap"


def toml(table):
    """A dict as TOML, with inline tables."""

    def value(item):
        if isinstance(item, dict):
            return "{" + ", ".join(f"{json.dumps(name)} = {value(inner)}" for name, inner in item.items()) + "}"
        if isinstance(item, list):
            return "[" + ", ".join(map(value, item)) + "]"
        return json.dumps(os.fspath(item) if isinstance(item, os.PathLike) else item)

    return "".join(f"{name} = {value(item)}\n" for name, item in table.items())


def create(path, text="new\n", call_id=None):
    return _call(
        {"type": "create_file", "path": path, "diff": "".join(f"+{line}\n" for line in text.splitlines())}, call_id
    )


def update(path, old, new, call_id=None):
    return _call({"type": "update_file", "path": path, "diff": f"@@\n-{old}\n+{new}\n"}, call_id)


def _call(operation, call_id):
    call_id = call_id or f"call_{operation['path']}"
    return {"type": "apply_patch_call", "call_id": call_id, "status": "completed", "operation": operation}


def send(number, processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Worker:
    """`patchkiln worker` in a process group of its own. Use it as a context manager."""

    def __init__(self, folder, redis_url, repos, **settings):
        folder.mkdir(parents=True, exist_ok=True)
        self.config, self.log, self.data_dir = folder / "worker.toml", folder / "worker.log", folder / "data"
        self.redis_url = redis_url
        self.settings = {"redis_url": redis_url, "data_dir": self.data_dir, "sandbox": sandbox_kind(), **settings}
        self.configure(repos)

    def configure(self, repos):
        self.config.write_text(toml({**self.settings, "repos": repos}))

    def start(self):
        with self.log.open("a") as log:
            command = [*PATCHKILN, "worker", "--config", self.config]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        until(self._is_published)
        return self

    def family(self):
        """The worker and every process below it."""
        try:
            leader = psutil.Process(self.process.pid)
            return [leader, *leader.children(recursive=True)] if self.process.returncode is None else []
        except psutil.NoSuchProcess:
            return []

    def pool(self):
        family = self.family()
        with suppress(psutil.NoSuchProcess):
            return [one for one in family[1:] if one.ppid() == family[0].pid and "worker" in one.cmdline()]
        return []

    def things(self):
        """The ids of the containers and volumes that its data folder owns, but for cached layers."""
        api, label = docker.from_env().api, f"{INSTALLATION}={installation_id(self.data_dir)}"
        volumes = api.volumes(filters={"label": label})["Volumes"] or []
        containers = api.containers(all=True, filters={"label": label})
        return [one["Id"] for one in containers], [one["Name"] for one in volumes if ENTRY not in one["Labels"]]

    def kill(self):
        send(signal.SIGKILL, self.family())
        self.process.wait()

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.kill()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
        backend = make_backend(self.settings["sandbox"], self.settings["data_dir"])
        backend.sweep(0)
        backend.close()

    def _is_published(self):
        assert self.process.poll() is None, self.log.read_text()
        return any(worker.name.endswith(f":{self.process.pid}") for worker in registry.workers(Store(self.redis_url)))
