"""Find out whether a fault is an outage of this host, and whether an outage is over."""

import errno
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass

import structlog

from patchkiln.config.operator import OperatorConfig, match_entry
from patchkiln.errors import PatchkilnError, Unavailable
from patchkiln.pipeline.repositories import Repositories
from patchkiln.queue.outages import Outage, current_outages, end_outage, probe_redis
from patchkiln.queue.registry import worker_name
from patchkiln.queue.store import Store
from patchkiln.worker.settings import Settings
from patchkiln.workspace.backends import ping_backend
from patchkiln_sandbox.api import EngineDown, SandboxError

ROOM = 4 << 20  # bytes; a disk that cannot take so many is full
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 8.0  # seconds between two probes
PROBES_PER_ENTRY = 8  # at once, so that a pattern's repositories neither flood their server nor delay another entry's

log = structlog.get_logger()


def probe_disk(start: OperatorConfig) -> None:
    """Raises Unavailable if it is full."""
    try:
        with tempfile.TemporaryFile(dir=start.data_dir) as file:
            file.write(bytes(ROOM))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise Unavailable(f"The worker's data_dir is full: {error.strerror}.", service="disk") from error


def probe_engine(start: OperatorConfig) -> None:
    """Raises Unavailable if it does not answer."""
    with suppress(SandboxError):  # one that refuses this user is not down
        try:
            ping_backend(start.sandbox)
        except EngineDown as error:
            raise Unavailable(str(error), service="engine") from error


@dataclass
class _Probe:
    entry: str | None  # of a remote
    thread: threading.Thread | None = None
    pause: float = FIRST_PAUSE
    due: float = 0

    @property
    def is_running(self) -> bool:
        return bool(self.thread and self.thread.is_alive())


class Probes:
    """Probes the outages that concern this worker. Each probe has a thread, since what is down may also hang."""

    def __init__(self, settings: Settings, start: OperatorConfig, store: Store) -> None:
        self._settings, self._start, self._store = settings, start, store
        self._probes: dict[tuple[str, str], _Probe] = {}  # by service and scope
        self._redis_was_full = False

    def start_due_probes(self) -> None:
        full = probe_redis(self._store)
        if full and not self._redis_was_full:
            log.warning("outage", service="redis", error=str(full))
        self._redis_was_full = bool(full)

        outages = {(str(outage.service), outage.scope): outage for outage in current_outages(self._store)}
        self._probes = {name: probe for name, probe in self._probes.items() if name in outages or probe.is_running}
        entries = self._settings.current().repos
        for name, outage in outages.items():
            entry = match_entry(outage.scope, entries) if outage.service == "remote" else None
            if entry or (outage.service in ("engine", "disk") and outage.scope == worker_name()):
                self._probes.setdefault(name, _Probe(entry))

        running = Counter(probe.entry for probe in self._probes.values() if probe.is_running)
        for name, probe in sorted(self._probes.items(), key=lambda item: item[1].due):
            is_due = name in outages and not probe.is_running and probe.due <= time.monotonic()
            if is_due and running[probe.entry] < PROBES_PER_ENTRY:
                running[probe.entry] += 1
                probe.thread = threading.Thread(target=self._run, args=(probe, outages[name]), daemon=True)
                probe.thread.start()

    def _run(self, probe: _Probe, outage: Outage) -> None:
        try:
            self._reach(outage)
        except Unavailable as error:
            log.warning("outage", service=outage.service, scope=outage.scope, error=str(error))
            probe.due, probe.pause = time.monotonic() + probe.pause, min(2 * probe.pause, LONGEST_PAUSE)
            return
        except (PatchkilnError, OSError):  # such as a wrong password, which the jobs should be told of now
            pass
        log.info("outage over", service=outage.service, scope=outage.scope)
        with suppress(Unavailable):
            end_outage(self._store, outage)

    def _reach(self, outage: Outage) -> None:
        if outage.service == "engine":
            probe_engine(self._start)
        elif outage.service == "disk":
            probe_disk(self._start)
        else:
            config = self._settings.current().repo(outage.scope)
            with closing(Repositories(self._start.data_dir)) as repositories, repositories.open(config) as repository:
                repository.follow([])
                repository.refresh()
