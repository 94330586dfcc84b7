"""What scenarios share: the repositories, one worker, and the way that a job is timed."""

import functools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.kiln import Kiln, stage_medians
from benchmarks.peers import PEERS
from benchmarks.report import OURS, Report, Series, since
from benchmarks.work import Contender, Edit, Work
from tests.git_servers import HttpsRemote, SshRemote

PAUSE = 0.4  # seconds before every timed job, for everyone
PEER_SECONDS, PEER_RUNS = 10, 5  # a slow peer stops early, once it has had both
WORKS = {
    "small": {"source": "small"},
    "django": {"source": "django"},
    "large": {"source": "large"},
    "django-moving": {"source": "django"},
    "small-https": {"source": "small"},
    "django-https": {"source": "django"},
    "small-ssh": {"source": "small"},
    "small-tags": {"source": "small"},
    "unchecked": {"source": "small", "checks": {}, "allow_no_checks": True},
}


class Lab:
    def __init__(self, folder: Path, stack: ExitStack, report: Report, runs: int, peers: bool, quick: bool) -> None:
        self.folder, self.stack, self.report, self.runs = folder, stack, report, runs
        self.peer_names = list(PEERS) if peers else []
        self._quick = quick
        self._first: dict[str, float] = {}
        self._ours: dict[str, Series] = {}
        self._peers: dict[tuple[str, str], Series | None] = {}

    def count(self, full: int) -> int:
        return max(full // 10, 1) if self._quick else full

    @functools.cached_property
    def works(self) -> dict[str, Work]:
        works = {name: Work(name, self.folder, **options) for name, options in WORKS.items()}
        remote = self.stack.enter_context(HttpsRemote(self.folder))
        for work in works["small-https"], works["django-https"]:
            login = {"ca_file": remote.ca_file, "credential_helper": remote.credential_helper}
            work.entry |= {"url": remote.url(work.repo.name), **login}
        sshd, work = self.stack.enter_context(SshRemote(self.folder)), works["small-ssh"]
        work.entry |= {"url": sshd.url(work.repo.name), "ssh_key": sshd.ssh_key, "known_hosts": sshd.known_hosts}
        return works

    @functools.cached_property
    def kiln(self) -> Kiln:
        kiln = Kiln(self.folder / "kiln", self.stack)
        kiln.start_worker(*self.works.values())
        return kiln

    @contextmanager
    def new_kiln(self) -> Iterator[Kiln]:
        """A Redis with no worker yet, for a scenario that must not share one."""
        with ExitStack() as stack:
            yield Kiln(Path(tempfile.mkdtemp(dir=self.folder)), stack)

    def warmed(self, name: str) -> Work:
        work = self.works[name]
        if name not in self._first:
            self._first[name] = time_job(work, functools.partial(self.kiln.job, work))
        self.kiln.warm_up(work)
        return work

    def series(self, work: str, who: str, once: Callable[[], float], first: float | None = None) -> Series:
        """Call `once`, which gives milliseconds, with the same pause before each run."""
        series, deadline = Series(work, who, first=first), time.monotonic() + PEER_SECONDS
        while len(series.samples) < self.runs:
            time.sleep(PAUSE)
            series.samples.append(once())
            if who != OURS and len(series.samples) >= PEER_RUNS and time.monotonic() > deadline:
                break
        return series

    def our_series(self, work: str, once: Callable[[], float], first: float | None = None) -> Series:
        """Also keeps the stages of the results that `once` adds to the kiln's."""
        self.kiln.results.clear()
        series = self.series(work, OURS, once, first)
        series.stages = stage_medians(self.kiln.results)
        if starts := [result.warm for result in self.kiln.results if result.warm is not None]:
            series.warm_starts = sum(starts)
        return series

    def ours(self, name: str) -> Series:
        """Our warm job on that work. It is measured once, however many scenarios ask."""
        if name not in self._ours:
            work = self.warmed(name)
            job = functools.partial(self.kiln.job, work)
            self._ours[name] = self.our_series(name, lambda: time_job(work, job), self._first[name])
        return self._ours[name]

    def peers(self, name: str, among: Sequence[str] = tuple(PEERS)) -> list[Series]:
        work, peers = self.works[name], [who for who in self.peer_names if who in among]
        for who in peers:
            if (name, who) not in self._peers:
                self._peers[name, who] = None
                with self.report.noting_failure(f"{who} on {name}"), PEERS[who](work) as job:
                    once = functools.partial(time_job, work, job)
                    self._peers[name, who] = self.series(name, who, once, first=once())
        return [series for who in peers if (series := self._peers[name, who])]


def time_job(work: Work, job: Contender, edit: Edit | None = None) -> float:
    """Milliseconds until the commit is on its branch, which is then verified."""
    edit = edit or work.edit()
    started = time.perf_counter()
    with job(edit):
        elapsed = since(started)
    work.verify(edit)
    return elapsed
