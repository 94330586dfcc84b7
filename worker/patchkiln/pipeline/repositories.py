"""The repositories that a process keeps open between jobs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from patchkiln import forges
from patchkiln.config.operator import RepoConfig
from patchkiln.git.failures import remote_failures
from patchkiln.git.partial import explaining_missing_objects
from patchkiln.git.repository import Repository
from patchkiln.git.transport import Source, TokenLogin

MAX_IDLE = 8  # each holds a few idle git processes


class Repositories:
    """Safe across threads. With `owns_work_tree`, a branch that is checked out may be moved, along with its files."""

    def __init__(self, data_dir: Path, *, owns_work_tree: bool = False) -> None:
        self._data_dir, self._owns_work_tree = data_dir, owns_work_tree
        self._lock = threading.Lock()
        self._idle: list[Repository] = []  # least recently used first

    @contextmanager
    def open(self, config: RepoConfig) -> Iterator[Repository]:
        forge = forges.connect(config)
        login = TokenLogin(forge.GIT_USER, forge.token, forge.drop_token, config.forge) if forge else None
        source = Source(config.url, config.credential_helper, config.ssh_key, config.known_hosts, config.ca_file, login)
        with self._lock:
            repository = next((idle for idle in reversed(self._idle) if idle.source == source), None)
            if repository:
                self._idle.remove(repository)
        with remote_failures():
            repository = repository or Repository(source, self._data_dir, owns_work_tree=self._owns_work_tree)
        try:
            with remote_failures(), explaining_missing_objects(repository):
                yield repository
        finally:
            with self._lock:
                self._idle.append(repository)
                if len(self._idle) > MAX_IDLE:
                    self._idle.pop(0).close()

    def close(self) -> None:
        for repository in self._idle:
            repository.close()
