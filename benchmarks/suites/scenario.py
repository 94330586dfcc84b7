"""What is timed on one project. Every verdict is verified."""

import itertools
import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.kiln import TIMEOUT, Kiln, stage_medians
from benchmarks.machine import wait_until_idle
from benchmarks.report import OURS, Report, Series, since
from benchmarks.suites import edits
from benchmarks.suites.peers import PEERS, Installed, Peer, Texts
from benchmarks.suites.projects import Project
from benchmarks.work import expect
from patchkiln import Job, JobResult
from patchkiln.config.policy import POLICY_FILE, holds_tests
from tests.patch.v4a_writer import write_batch
from tests.support import commit_files, git

ROWS = {
    "good": "good edit",
    "break": "breaking edit",
    "draft": "draft's check, 5 s after apply",
    "busy": "good edit, back to back",
    "shards": "good edit, two shards",
}
# For which suites a row is run by default, by the seconds that their tests take.
SUITED = {"draft": lambda suite: suite < 4, "busy": lambda suite: suite < 8, "shards": lambda suite: suite > 8}
THINKING = 5  # seconds
WORKERS_PAUSE = 1  # seconds within which a worker begins what it does after a job


@dataclass
class Choices:
    rows: tuple[str, ...]  # none: those that suit the project
    peers: tuple[str, ...] | None  # None: those that suit the project
    runs: int | None  # None: the project's own number
    wait: bool = True  # for an idle machine


def prepare(project: Project, choices: Choices) -> tuple[Installed, list[edits.Hunk], list[edits.Hunk]]:
    """All that is kept between invocations: the peers' installation, the changes and the breaks."""
    installed, runs = Installed(project), choices.runs or project.runs
    return installed, *edits.find(installed, changes=min(max(runs, 2), 3), breaks=runs)


def measure(project: Project, choices: Choices, folder: Path, keep: bool, report: Report) -> None:
    with ExitStack() as stack:
        Scenario(project, choices, folder, keep, stack, report).run()


class Scenario:
    """Good edits land on `main` one after another. Each makes one change and takes back the one before."""

    def __init__(
        self, project: Project, choices: Choices, folder: Path, keep: bool, stack: ExitStack, report: Report
    ) -> None:
        self.project, self.choices, self.report, self.runs = project, choices, report, choices.runs or project.runs
        installed, self.changes, self.breaks = prepare(project, choices)
        self.repo = folder / "repo.git"
        if not self.repo.exists():
            project.make_repo(self.repo)
        commit_files(self.repo, project.files | {POLICY_FILE: project.policy_file})
        self.landed: list[edits.Hunk] = []  # how `main` differs from the project
        self.kiln = Kiln(folder, stack)
        self.kiln.start({project.name: {"url": self.repo, "branches": ["*"], "env": project.env}}, keep=keep)
        # The pool saves a fresh container's start, which does not show beside a long suite.
        suited = [who for who in PEERS if project.runs > 1 or who != "llm-sandbox"]
        chosen = suited if choices.peers is None else choices.peers
        self.peers: dict[str, Peer] = {who: stack.enter_context(PEERS[who](installed)) for who in chosen}
        self.suite = math.inf  # seconds, for the quickest run of its tests so far
        self.theirs: dict[str, list[Series]] = {}
        self.tests = [name for name, check in project.policy.checks.items() if holds_tests(check.report)]

    def run(self) -> None:
        self.warm_up()
        for row, title in ROWS.items():
            if row in self.choices.rows or (not self.choices.rows and (row not in SUITED or SUITED[row](self.suite))):
                with self.report.noting_failure(f"{self.project.name}, {title}"):
                    getattr(self, f"row_{row}")(Series(f"{self.project.name}, {title}", OURS))

    def warm_up(self) -> None:
        """Land an edit, and then give both slots a job, unless the suite is so long that their start does not show."""
        started = time.perf_counter()
        self.land(self.changes[-1].renewed())
        self.first = since(started)
        self.settle()
        if self.project.runs > 1:
            jobs = [self.submit(self.texts([self.changes[0].renewed()]), f"warm/{time.time_ns()}") for _ in range(2)]
            for job in jobs:
                _expect_green(job.result(TIMEOUT), "committed")

    def row_good(self, ours: Series) -> None:
        ours.first = self.first
        self.row_of_landings(ours, with_peers=True)

    def row_shards(self, ours: Series) -> None:
        policy = re.sub(r"(?m)^shards = .*\n", "", self.project.policy_file.decode())
        for name in self.tests:
            policy = policy.replace(f"[checks.{name}]\n", f"[checks.{name}]\nshards = 2\n")
        commit_files(self.repo, {POLICY_FILE: policy})
        self.land(self.changes[-1].renewed())  # no result under the old policy serves as a baseline
        self.row_of_landings(ours)

    def row_of_landings(self, ours: Series, with_peers: bool = False) -> None:
        with self.row(ours, "good", with_peers) as results:
            for change in self.good_edits():
                parent = self.texts(self.landed)
                results.append(self.timed(ours, lambda change=change: self.land(change, verify=False)))
                self.verify_branch(results[-1])
                self.time_peers("good", parent, self.texts(self.landed), with_peers)

    def row_busy(self, ours: Series) -> None:
        with self.row(ours, "good") as results:
            self.land(self.changes[-1].renewed())
            for change in self.good_edits():
                started = time.perf_counter()
                results.append(self.land(change, verify=False))
                ours.samples.append(since(started))
            self.verify_branch(results[-1])

    def row_break(self, ours: Series) -> None:
        tip = git(self.repo, "rev-parse", "main")
        with self.row(ours, "break", with_peers=True) as results:
            for hunk in self.breaks:
                candidate = self.texts([hunk, *self.landed])
                result = self.timed(ours, lambda candidate=candidate: self.submit(candidate).result(TIMEOUT))
                expect(result.reason == "checks_failed", f"{hunk} was {result.status}: {result.summary}")
                expect(not any(check.reused and check.status == "failed" for check in result.checks), "an old result")
                expect(git(self.repo, "rev-parse", "main") == tip, "a rejected batch moved the branch")
                results.append(result)
                self.time_peers("break", self.texts(self.landed), candidate)

    def row_draft(self, ours: Series) -> None:
        draft, head = self.kiln.client.draft(self.project.name), self.texts(self.landed)
        with self.row(ours, "good") as results:
            for change in self.good_edits():
                applied = draft.apply(self.calls(head, head := self.texts([change])))
                expect(applied.status == "staged", applied.summary)
                time.sleep(THINKING)
                started = time.perf_counter()
                results.append(draft.check(timeout=TIMEOUT))
                ours.samples.append(since(started))
                _expect_green(results[-1], "verified", may_reuse=True)
                ours.background.append(self.settle())

    @contextmanager
    def row(self, ours: Series, edit: str, with_peers: bool = False) -> Iterator[list[JobResult]]:
        """A row with no peers of its own is compared with theirs on the same kind of edit."""
        if with_peers:
            self.theirs[edit] = [Series(ours.work, who) for who in self.peers]
        results: list[JobResult] = []
        self.settle()
        yield results
        ours.stages = stage_medians(results)
        ours.warm_starts = sum(bool(result.warm) for result in results)
        theirs = [series for series in self.theirs.get(edit, []) if series.samples]
        self.report.finish(ours, theirs)

    def time_peers(self, edit: str, parent: Texts, candidate: Texts, wanted: bool = True) -> None:
        for series in self.theirs[edit] if wanted else []:
            peer = self.peers[series.who]
            peer.ready(parent)
            self.settle(0)
            started = time.perf_counter()
            with peer.job(candidate) as done:
                series.samples.append(since(started))
            expect((done.status == 0) == (edit == "good"), f"{series.who} exited with {done.status}: {done.output}")
            series.stages = done.stages
            series.background.append(self.settle(0))

    def timed(self, ours: Series, job: Callable[[], JobResult]) -> JobResult:
        started = time.perf_counter()
        result = job()
        ours.samples.append(since(started))
        ours.background.append(self.settle())
        return result

    def settle(self, delay: float = WORKERS_PAUSE) -> float:
        return wait_until_idle(delay) if self.choices.wait else 0

    def good_edits(self) -> list[edits.Hunk]:
        return [change.renewed() for change in itertools.islice(itertools.cycle(self.changes), self.runs)]

    def land(self, change: edits.Hunk, verify: bool = True) -> JobResult:
        result = self.submit(self.texts([change])).result(TIMEOUT)
        _expect_green(result, "committed")
        self.landed = [change]
        self.suite = min(self.suite, sum(one.duration_ms for one in result.checks if one.name in self.tests) / 1000)
        if verify:
            self.verify_branch(result)
        return result

    def submit(self, candidate: Texts, branch: str = "main") -> Job:
        return self.kiln.client.submit(self.project.name, self.calls(self.texts(self.landed), candidate), branch=branch)

    def texts(self, hunks: list[edits.Hunk]) -> Texts:
        return edits.applied(self.project, hunks)

    def calls(self, parent: Texts, candidate: Texts) -> list[dict]:
        paths = sorted(parent | candidate)
        old, new = ({path: one.get(path) or self.project.text(path) for path in paths} for one in (parent, candidate))
        return write_batch(*({path: text.encode() for path, text in one.items()} for one in (old, new)))

    def verify_branch(self, result: JobResult) -> None:
        wanted = self.texts(self.landed)
        changed = set(git(self.repo, "diff", "--name-only", self.project.tag, "main").splitlines()) - {POLICY_FILE}
        expect(
            git(self.repo, "rev-parse", "main") == result.commit and changed == set(wanted), "the wrong files landed"
        )
        for path, text in wanted.items():
            expect(git(self.repo, "show", f"main:{path}") == text.strip(), f"{path} did not land as it was sent")


def _expect_green(result: JobResult, status: str, may_reuse: bool = False) -> None:
    expect(result.status == status, f"a good edit was {result.status}: {result.summary}")
    ran = [check.status == "passed" and (may_reuse or not check.reused) for check in result.checks]
    expect(ran and all(ran), f"not every check ran: {[(check.name, check.status) for check in result.checks]}")
