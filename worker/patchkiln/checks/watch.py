"""Running a candidate's checks so that a red answer comes early.

The checks run in one sandbox, as the policy has them. For a pytest check, further sandboxes may run its other shards
and its scout (see pytest/failures.py). Once a rejection is certain, the rest get the policy's grace period to show
more faults, and are then stopped. Nothing here can pass a batch: that takes every check's complete run.
"""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import structlog

from patchkiln.checks.baseline import Baseline
from patchkiln.checks.plan import Planned, files_of
from patchkiln.checks.pytest.failures import Failures
from patchkiln.checks.pytest.inbox import Inbox
from patchkiln.checks.pytest.maps import SuiteMap, SuiteMaps, last_red
from patchkiln.checks.pytest.orders import Message, Orders, Sample
from patchkiln.checks.pytest.selection import select
from patchkiln.checks.pytest.shards import ShardRun, merge, most_shards, split
from patchkiln.checks.runner import CheckRunner, Listener
from patchkiln.checks.sharing import run_apart, run_shard
from patchkiln.checks.tasks import Tasks
from patchkiln.errors import Fault
from patchkiln.gate.assessing import CheckRun
from patchkiln.gate.formats.junit import pytest_failure
from patchkiln.gate.report import Report, WorkingFolder
from patchkiln.gate.verdict import MAX_ID, judged_result
from patchkiln.interrupt import Interrupt
from patchkiln.results import CheckResult, CheckStatus, Event, Failure
from patchkiln.text import clip, encodable
from patchkiln.workspace.commands import recognise
from patchkiln.workspace.environment import Environment
from patchkiln.workspace.provision import Provisioner
from patchkiln.workspace.request import CheckRequest
from patchkiln_sandbox.api import REPO, ROOT, Sandbox

SHORT_SUITE = 0.5  # seconds, below which a scout would be no sooner than the check
LEAST_SCOUTING = 0.4  # seconds
# Of the suite's time. With shards every core may be busy, so that the scout delays a green answer.
SCOUTING, SCOUTING_BESIDE_SHARDS = 0.1, 0.03
TRACEBACKS_SHOWN = 20

log = structlog.get_logger()


@dataclass
class _Check:
    planned: Planned
    shards: list[Planned]  # just itself, unless it is split
    inbox: Inbox
    suite: SuiteMap | None = None
    failures: Failures | None = None  # for a pytest check whose failures are final
    scout: Interrupt | None = None
    parts: dict[int, CheckRun] = field(default_factory=dict)  # by shard
    counts: dict[int, Message] = field(default_factory=dict)
    coverage: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))  # by shard, in pieces
    run: CheckRun | None = None  # once every shard has finished
    is_red: bool | None = None  # for certain; None until that has been looked into


class Watch(Listener):
    def __init__(
        self,
        provisioner: Provisioner,
        request: CheckRequest,
        environment: Environment,
        baseline: Baseline,
        maps: SuiteMaps,
        planned: list[Planned],
    ) -> None:
        self._provisioner, self._request, self._environment = provisioner, request, environment
        self._baseline, self._planned, self._gate = baseline, planned, request.gate
        # A run of the parent itself, or of a caller's own choice of tests, is wanted whole.
        is_wanted_whole = request.candidate == request.parent or bool(request.extra_args)
        self._may_stop = not is_wanted_whole and math.isfinite(request.policy.grace_period)
        self._parents = baseline.runs  # as they are before any is confirmed
        self._tasks = Tasks()
        self._free_slots: int | None = None
        self._checks = {one.name: self._prepare(one, maps) for one in planned}
        self._runner: CheckRunner | None = None
        self._needed = 0  # sandboxes that are still running and whose results count
        self._announced: set[str] = set()
        self._began = time.monotonic()
        self.warm: bool | None = None

    def run(self) -> dict[str, CheckRun]:
        """Each check's run. Raises what any sandbox whose results count has raised."""
        request, tasks, deadline = self._request, self._tasks, None
        with tasks, request.interrupt.cancelling(partial(tasks.post, request.interrupt.check)):
            self._start_needed(self._run_checks)
            for check in self._checks.values():
                for index in range(1, len(check.shards)):
                    self._start_needed(partial(self._run_shard, check, index))
            for check in self._checks.values():
                self._select(check)
            self._start_samples()
            while self._needed or any(one.failures and one.failures.await_parent for one in self._checks.values()):
                tasks.wait(deadline and deadline - time.monotonic())
                self._start_samples()
                for check in self._unfinished:
                    check.inbox.set_paused(bool(check.failures and check.failures.check_can_pause))
                    check.inbox.send()
                if not (self._needed and self._rejection_is_certain()):
                    deadline = None
                    continue
                deadline = deadline or time.monotonic() + request.policy.grace_period
                if self._is_worth_stopping(has_time=time.monotonic() < deadline):
                    break
        return self._runs()

    def announce(self, name: str, status: CheckStatus) -> None:
        if name not in self._announced:
            self._announced.add(name)
            self._request.emit(Event(type="check", data={"name": name, "status": status}))

    # Before anything runs.

    def _prepare(self, planned: Planned, maps: SuiteMaps) -> _Check:
        check = _Check(planned, [planned], Inbox(planned.name, self._tasks))
        command = recognise(planned.check.run)
        if not command or self._request.extra_args:
            return check
        check.suite = maps.get(self._request, planned)
        if self._may_stop and not planned.check.retries:
            parent, is_fresh = self._parents.get(planned.name), self._baseline.is_fresh(planned.name)
            check.failures = Failures(self._gate.diff, parent, baseline_is_fresh=is_fresh)
        more = self._take_slots(most_shards(planned.check, check.suite) - 1) if command.can_split else 0
        shards = split(check.suite, more + 1) if more else [None]
        check.shards = [planned._replace(orders=Orders(shard=shard, inbox=check.inbox.path)) for shard in shards]
        return check

    def _take_slots(self, wanted: int) -> int:
        if not wanted:
            return 0
        if self._free_slots is None:
            slots = self._request.other_slots
            self._free_slots = slots.idle() if slots else (os.cpu_count() or 1) - 1
        taken = min(wanted, self._free_slots)
        self._free_slots -= taken
        return taken

    # The sandboxes, each on its own thread. They change nothing here but through `post`.

    def _run_checks(self, interrupt: Interrupt) -> None:
        request = self._request.apart(interrupt, self._request.emit)
        planned = [check.shards[0] for check in self._checks.values()]
        with self._provisioner.open(request, self._environment, files_of(planned)) as workspace:
            self.warm, self._runner = workspace.sandbox.warm, CheckRunner(workspace, self._parents, self)
            self._connect_inboxes(workspace.sandbox)
            try:
                self._runner.run(planned)
            finally:
                self._connect_inboxes(None)

    def _connect_inboxes(self, sandbox: Sandbox | None) -> None:
        for check in self._checks.values():
            check.inbox.sandbox = sandbox
            self._tasks.post(check.inbox.send)

    def heard(self, name: str, message: Message) -> None:
        self._tasks.post(self._hear_check, self._checks[name], 0, message)

    def finished(self, name: str, run: CheckRun) -> None:
        check, parent = self._checks[name], self._parents.get(name)
        if len(check.shards) == 1:
            result = judged_result(self._gate.assess(run, parent))
            # What rests on the parent's run is announced only once that has been confirmed.
            rests_on_parent = result.vanished or (run.report and run.report.failures)
            if not (rests_on_parent and self._baseline.will_compare(name)):
                self.announce(name, result.status)
        self._tasks.post(self._finish, check, 0, run)

    def _run_shard(self, check: _Check, index: int, interrupt: Interrupt) -> None:
        request = self._request.apart(interrupt, lambda _: None)
        hear = partial(self._tasks.post, self._hear_check, check, index)
        run = run_shard(self._provisioner, request, self._environment, self._planned, check.shards[index], hear)
        self._tasks.post(self._finish, check, index, run)

    def _start_needed(self, work: Callable[[Interrupt], None]) -> None:
        def ended(error: Exception | None) -> None:
            if error:
                raise error
            self._needed -= 1

        self._needed += 1
        self._tasks.start(work, ended)

    def _start_sample(
        self,
        check: _Check,
        sample: Sample,
        hear: Callable[[Message], None],
        ended: Callable[[], None],
        *,
        on_parent: bool,
    ) -> Interrupt:
        """Run some of a check's tests in a further sandbox. If that fails, the answer only comes later."""
        wanted = check.planned._replace(orders=Orders(sample=sample))

        def work(interrupt: Interrupt) -> None:
            def relay(message: Message) -> None:
                self._tasks.post(hear, message)
                if message.kind == "done":  # what pytest does from here on is of no use
                    interrupt.set()

            request = (self._request.of_parent() if on_parent else self._request).apart(interrupt, lambda _: None)
            environment = self._baseline.environment if on_parent else self._environment
            run_apart(self._provisioner, request, environment, self._planned, wanted, relay)

        def on_end(error: Exception | None) -> None:
            if error:
                log.info("selected tests could not be run", check=check.planned.name, error=clip(str(error), 500))
            ended()

        return self._tasks.start(work, on_end)

    def _select(self, check: _Check) -> None:
        failures, suite = check.failures, check.suite
        if not failures or not suite or suite.seconds < SHORT_SUITE:
            return
        share = SCOUTING if len(check.shards) == 1 else SCOUTING_BESIDE_SHARDS
        budget = max(share * suite.seconds, LEAST_SCOUTING)
        failures.selection = select(suite, self._gate.diff, last_red(self._request, check.planned), budget)

    def _start_samples(self) -> None:
        for check in self._checks.values():
            if not (failures := check.failures) or check.run:
                continue
            if replay := failures.next_replay():
                self._start_sample(check, replay.sample, replay.hear, replay.end, on_parent=True)
            if sample := failures.next_round():
                hear = partial(self._hear_scout, check, failures)
                check.scout = self._start_sample(check, sample, hear, failures.end_round, on_parent=False)

    # What the deciding thread makes of it.

    @property
    def _unfinished(self) -> list[_Check]:
        return [check for check in self._checks.values() if not check.run]

    def _hear_check(self, check: _Check, index: int, message: Message) -> None:
        if message.kind == "shard":
            check.counts[index] = message
        elif message.kind in ("waiting", "waited"):
            check.inbox.is_awaited = message.kind == "waiting"
        elif message.kind == "coverage":
            if message.id == "0":  # the shard may be on a further try
                check.coverage[index] = []
            check.coverage[index].append(message.text)
        # Another shard may hold the rest of the file.
        elif message.kind == "file_done" and len(check.shards) > 1:
            return
        elif check.failures and check.failures.from_check(message):
            self._tell(check, message)

    def _hear_scout(self, check: _Check, failures: Failures, message: Message) -> None:
        if failures.from_scout(message):
            self._tell(check, message)
        if check.scout and failures.scouted_enough:  # it would only take CPU from the linters
            check.scout.set()

    def _tell(self, check: _Check, message: Message) -> None:
        failure = _failure(check, message)
        data = {"check": check.planned.name, "id": clip(failure.id, MAX_ID), "message": failure.message}
        self._request.emit(Event(type="failure", data=data))

    def _finish(self, check: _Check, index: int, run: CheckRun) -> None:
        if check.parts.get(index) is run:
            return
        check.parts[index], count = run, len(check.shards)
        if index:
            check.inbox.add_coverage(index, "".join(check.coverage.pop(index, ())).encode(errors="replace"))
        if len(check.parts) < count:
            return
        timed_out = [number for number, part in check.parts.items() if part.result.status == "timed_out"]
        if timed_out == [0] and check.inbox.is_awaited:  # another shard started late, or was lost and ran again
            raise Fault(f"check {check.planned.name} ran out of time while its first shard waited for the others")
        check.run = run if count == 1 else merge([ShardRun(check.parts[n], check.counts.get(n)) for n in range(count)])
        check.is_red = None
        if check.scout:
            check.scout.set()

    def _rejection_is_certain(self) -> bool:
        if not self._may_stop or not (self._runner is None or self._runner.services.are_alive):
            return False
        if any(check.failures and check.failures.are_certain for check in self._unfinished):
            return True
        return bool(self._unfinished) and any(self._is_red(check) for check in self._checks.values() if check.run)

    def _is_red(self, check: _Check) -> bool:
        name = check.planned.name

        def is_objected_to() -> bool:
            assert check.run
            return bool(self._gate.assess(check.run, self._baseline.runs.get(name)).objection)

        if check.is_red is None:
            if is_objected_to():
                assert check.run
                self._note_passes(check)
                self._baseline.confirm({name: check.run})
            check.is_red = is_objected_to()
        return check.is_red

    def _is_worth_stopping(self, *, has_time: bool) -> bool:
        return not has_time or all(check.failures and check.failures.have_told_enough for check in self._unfinished)

    def _note_passes(self, check: _Check) -> None:
        if check.failures:
            self._baseline.note_passes(check.planned.name, check.failures.pass_on_parent)

    def _runs(self) -> dict[str, CheckRun]:
        """A check that did not get to its end, for whatever reason, is `stopped`, which the gate never passes."""
        for check in self._checks.values():
            self._note_passes(check)
        return {name: check.run or self._stopped(check) for name, check in self._checks.items()}

    def _stopped(self, check: _Check) -> CheckRun:
        name, failures = check.planned.name, check.failures
        output = self._runner.logs.get(name) if self._runner else None
        text = bytes(output or b"").decode(errors="replace")
        if failures:
            shown = [("FAILED", one) for one in failures.counted]
            shown += [("FAILED OUT OF ITS ORDER, AND NOT COUNTED", one) for one in failures.uncounted]
            text += "".join(f"\n{label}: {one.id}\n{one.text}\n" for label, one in shown[:TRACEBACKS_SHOWN])
        note = (
            "[Stopped, since the batch had failed]"
            if output is not None
            else "[Not started, since the batch had failed]"
        )
        duration = round((time.monotonic() - self._began) * 1000) if output is not None else 0
        result = CheckResult(
            name=name, status="stopped", duration_ms=duration, log=encodable(f"{text}\n{note}\n".lstrip("\n"))
        )
        counted = [_failure(check, one) for one in failures.counted] if failures else []
        return CheckRun(result=result, report=Report(kind="junit", failures=counted) if counted else None)


def _failure(check: _Check, message: Message) -> Failure:
    folder = WorkingFolder(f"{ROOT}/{REPO}", check.planned.check.cwd)
    return pytest_failure(message.id, message.message, message.text, folder)
