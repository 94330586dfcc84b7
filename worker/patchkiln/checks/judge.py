"""The pipeline's one door to sandboxes."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from patchkiln.checks import amending
from patchkiln.checks.baseline import Baseline
from patchkiln.checks.finder import Finder
from patchkiln.checks.records import Records, Remembered
from patchkiln.checks.runner import Planned, Runner, plan, start_up
from patchkiln.checks.services import ServiceFailed
from patchkiln.checks.steps import Rejection, ending, result_of
from patchkiln.checks.tracked import describe
from patchkiln.checks.trial import Trial
from patchkiln.checks.workspace import Workspaces
from patchkiln.config.paths import matcher
from patchkiln.config.policy import Check
from patchkiln.errors import BadRequest, Fault
from patchkiln.gate.assessing import CheckRun
from patchkiln.gate.verdict import Verdict
from patchkiln.results import CheckResult, Event
from patchkiln.tree import Changes
from patchkiln_sandbox.api import Backend, DiskFull, SandboxError, SandboxUnavailable, UnknownPackage


class Judge:
    """Safe across threads. With `background`, snapshots are warmed and renewed between jobs."""

    def __init__(self, backend: Callable[[], Backend], data_dir: Path, *, background: bool) -> None:
        self._make_backend, self._data_dir, self._background = backend, data_dir, background
        self._finder = Finder(data_dir)
        self._lock = threading.Lock()
        self._started: Workspaces | None = None

    def amend(self, trial: Trial) -> Changes | Verdict:
        """What `lock` and `fix` change on top of the trial's commit, or why they failed."""
        if not trial.policy.fix and not amending.needs_lock(self._finder, trial):
            return {}
        try:
            with self._workspaces(trial) as workspaces:
                return amending.amend(workspaces, self._finder, trial)
        except Rejection as rejection:
            return self._signed(rejection.verdict)

    def judge(self, trial: Trial) -> Verdict:
        _refuse_nul(*trial.extra_args)
        checks = _chosen(trial)
        runs = {name: CheckRun(result=CheckResult(name=name, status="skipped")) for name in trial.policy.checks}
        if not checks and not trial.policy.build:
            return trial.gate.decide(list(runs.values()), {})
        try:
            with self._workspaces(trial) as workspaces:
                return self._judge(workspaces, trial, checks, runs)
        except Rejection as rejection:
            return self._signed(rejection.verdict)

    def execute(self, trial: Trial, command: str, timeout: float) -> Verdict:
        """Run a command where a check would run. Nothing that it writes is kept."""
        _refuse_nul(command)
        try:
            with (
                self._workspaces(trial) as workspaces,
                _blaming_services(workspaces, trial, []),
                workspaces.open(trial, workspaces.environments.describe(trial)) as steps,
            ):
                start_up(steps)
                [outcome] = steps.sandbox.run([steps.command("exec", command, timeout=timeout)])
                altered = steps.tracked.altered(steps.sandbox)
        except Rejection as rejection:
            return self._signed(rejection.verdict)
        result = result_of("exec", outcome)
        if altered:
            result.log += f"\n[These changes to tracked files are not kept]\n{describe(altered)}\n"
        verdict = Verdict(
            reason=None if outcome.ok else "checks_failed", summary=f"The command {ending(result)}.", checks=[result]
        )
        return self._signed(verdict, steps.sandbox.warm)

    def changed_setup_files(self, trial: Trial) -> list[str]:
        return self._finder.changed_setup_files(trial)

    def why_unusable(self, trial: Trial) -> str | None:
        """What keeps the policy from judging even the trial's commit, which has no batch. Red tests do not."""
        try:
            verdict = self.judge(replace(trial, only=list(trial.policy.checks)))
        except Fault as fault:
            if not fault.lasting:
                raise
            return str(fault)
        unexplained = any(result.status != "passed" and not result.failures for result in verdict.checks)
        return verdict.summary if not verdict.passed and (unexplained or not verdict.checks) else None

    def settle(self) -> None:
        """Wait until the background work that earlier jobs started is done."""
        if self._started:
            self._started.renewer.settle()

    def close(self) -> None:
        if self._started:
            self._started.renewer.close()
            self._started.backend.close()

    def _judge(
        self, workspaces: Workspaces, trial: Trial, checks: dict[str, Check], runs: dict[str, CheckRun]
    ) -> Verdict:
        environment = workspaces.environments.describe(trial)
        records = Records(trial, environment.key)
        missing = []
        for name, check in checks.items():
            planned = plan(name, check, trial.present)
            if trial.reuse_passes and (run := records.passed(planned)):
                runs[name] = run
            else:
                missing.append(planned)
        is_own_parent = bool(missing) and trial.commit == trial.parent
        baseline = Baseline(workspaces, self._finder, trial, {} if is_own_parent else checks)
        if checks and not missing:
            baseline.confirm(trial.gate, runs)
            return trial.gate.decide(list(runs.values()), baseline.runs)

        with (
            _blaming_services(workspaces, trial, missing),
            workspaces.open(trial, environment, [planned.changed for planned in missing]) as steps,
        ):
            runner = Runner(steps, trial.gate, baseline.runs)
            runner.run(missing)
        runs |= runner.runs
        baseline.confirm(trial.gate, runs)
        verdict = trial.gate.decide(list(runs.values()), runs if is_own_parent else baseline.runs)
        statuses = {result.name: result.status for result in verdict.checks}
        for planned in missing:
            name = planned.name
            if name in runner.runs and name not in runner.told:
                trial.emit(Event(type="check", data={"name": name, "status": statuses[name]}))
            if statuses[name] == "passed":
                records.add(
                    planned, Remembered(run=runs[name], changed=planned.changed.name, at=time.time(), passed=True)
                )
        records.save()
        return self._signed(verdict, steps.sandbox.warm)

    @contextmanager
    def _workspaces(self, trial: Trial) -> Iterator[Workspaces]:
        """Start the backend on first need, and report its failures as ours."""
        trial.interrupt.check()
        try:
            with self._lock:
                if self._started is None:
                    self._started = Workspaces(self._make_backend(), self._finder, self._data_dir, self._background)
            yield self._started
        except DiskFull as error:
            raise Fault(f"the repository does not fit within limits.disk: {error}", lasting=True) from error
        except (SandboxError, UnknownPackage, OSError) as error:
            raise Fault(str(error), lasting=isinstance(error, SandboxUnavailable | UnknownPackage)) from error

    def _signed(self, verdict: Verdict, warm: bool | None = None) -> Verdict:
        return verdict.model_copy(update={"sandbox": self._started and self._started.backend.name, "warm": warm})


@contextmanager
def _blaming_services(workspaces: Workspaces, trial: Trial, checks: list[Planned]) -> Iterator[None]:
    """Reject the batch for a service that fails with it, and works on the parent."""
    try:
        yield
    except ServiceFailed as failure:
        if trial.commit == trial.parent:
            raise
        parent = replace(trial.at(trial.parent), emit=lambda _: None)
        # One that failed only once the checks had begun has to get through them on the parent.
        checks = [plan(one.name, one.check, trial.altered) for one in checks if failure.was_started]
        environment = workspaces.environments.describe(parent)
        try:
            with workspaces.open(parent, environment, [one.changed for one in checks]) as steps:
                Runner(steps, parent.gate, {}).run(checks)
        except Rejection:
            raise failure from None
        summary = "The batch breaks a service that works without it, so sending the same batch again will not help."
        raise Rejection("checks_failed", f"{summary}\n{failure}") from None


def _chosen(trial: Trial) -> dict[str, Check]:
    checks = trial.policy.checks
    if unknown := [name for name in trial.only if name not in checks]:
        raise BadRequest(f"no check is named {unknown[0][:100]!r}; the policy has: {', '.join(checks) or 'none'}")
    if trial.only:
        return {name: check for name, check in checks.items() if name in trial.only}

    def is_due(check: Check) -> bool:
        holds_named_tests = bool(trial.must_pass) and check.report == "junit"
        return not check.paths or holds_named_tests or any(map(matcher(check.paths), trial.differences))

    return {name: check for name, check in checks.items() if is_due(check)}


def _refuse_nul(*texts: str) -> None:
    if any("\0" in text for text in texts):
        raise BadRequest("a command or its arguments cannot hold a NUL character")
