"""One run of a commit's checks in one sandbox."""

import stat
import time
import uuid
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import zip_longest

from patchkiln import tracing
from patchkiln.checks.plan import Planned
from patchkiln.checks.pytest.orders import Message, read_message
from patchkiln.config.policy import Check, Policy
from patchkiln.errors import Fault
from patchkiln.gate.assessing import CheckRun
from patchkiln.gate.formats import FORMATS, MAX_REPORT_BYTES, parse_report
from patchkiln.gate.verdict import judged_result
from patchkiln.results import CheckResult, Event
from patchkiln.workspace.ahead import check_variables
from patchkiln.workspace.limits import describe_limit
from patchkiln.workspace.services import Services
from patchkiln.workspace.tracked import files_below
from patchkiln.workspace.workspace import Workspace, result_of
from patchkiln_sandbox.api import REPO, ROOT, Command, Messages, Outcome, Reader, Sandbox

_REPORTS_AT_ONCE = 16
_KILLED = 137


def start_up(workspace: Workspace, services: Services) -> None:
    """What comes before any check: `build`, then the services."""
    if build := workspace.request.policy.build:
        workspace.run("build", build, "checks_failed")
        workspace.guard("build", "checks_failed")
    services.start()


class Listener:
    """Is told what happens while the checks run, on whichever thread runs the command."""

    def heard(self, name: str, message: Message) -> None:
        """From the plugin of a pytest check."""

    def finished(self, name: str, run: CheckRun) -> None:
        """A check's last try has ended. It is told again if the run turns out to have lacked memory."""


class CheckRunner:
    """Runs checks, and tries again those that the gate, given the `baseline`, would hold against the commit."""

    def __init__(
        self, workspace: Workspace, baseline: Mapping[str, CheckRun], listener: Listener | None = None
    ) -> None:
        self._workspace, self._baseline, self._listener = workspace, baseline, listener or Listener()
        self._tries: Counter[str] = Counter()
        self._results: dict[str, CheckResult] = {}
        self._exited: dict[str, tuple[Outcome, CheckRun]] = {}  # read while the checks beside them still ran
        self.services = Services(workspace)
        self.runs: dict[str, CheckRun] = {}
        self.logs: dict[str, bytearray] = {}  # so far

    def run(self, planned: list[Planned]) -> None:
        workspace, request, services = self._workspace, self._workspace.request, self.services
        start_up(workspace, services)
        request.emit(Event(type="stage", data={"stage": "checks"}))
        waiting = planned
        while waiting:
            together = waiting if request.policy.parallel else waiting[:1]
            commands = [self._command(one, is_alone=len(together) == 1) for one in together]
            outcomes = self._run_together(together, commands)
            again = [step[0] for step in zip(together, commands, outcomes, strict=True) if not self._settled(*step)]
            waiting = again + waiting[len(together) :]
            workspace.guard(
                " or ".join(f"check {one.name}" for one in together), "checks_failed", self._results.values()
            )
            if waiting and any(outcome.ending == "timed_out" for outcome in outcomes):
                try:
                    services.start()  # the time-out killed them too
                except Fault:  # the kill may have damaged their files, so the time-out stands
                    for name in self.runs.keys() & {one.name for one in waiting}:
                        self._listener.finished(name, self.runs[name])
                    return
        statuses = {result.status for result in self._results.values()}
        if "failed" in statuses and "out_of_memory" not in statuses:
            services.check_alive()

    def _run_together(self, together: list[Planned], commands: list[Command]) -> list[Outcome]:
        started, outcomes = time.time_ns(), list[Outcome]()
        try:
            outcomes = self._workspace.sandbox.run(commands)
            return outcomes
        finally:
            for one, outcome in zip_longest(together, outcomes):
                self._add_span(one, outcome or self._exited.get(one.name, [None])[0], started)

    def _add_span(self, planned: Planned, outcome: Outcome | None, started_ns: int) -> None:
        """A check has no outcome if its sandbox was stopped, as it is once the verdict is certain."""
        status = result_of(planned.name, outcome).status if outcome and outcome.ending != "aborted" else "stopped"
        tracing.add_span(
            f"check {planned.name}",
            started_ns,
            started_ns + outcome.duration_ms * 10**6 if outcome else time.time_ns(),
            error=None if status in ("passed", "stopped") else status,
            check=planned.name,
            status=status,
            exit_code=outcome.exit_code if outcome else None,
            commit=self._workspace.request.candidate,
        )

    def _command(self, planned: Planned, *, is_alone: bool) -> Command:
        name, check, workspace = planned.name, planned.check, self._workspace
        # No earlier step can guess the name, and so leave a report there.
        report = f"/tmp/report-{uuid.uuid4().hex}{next(iter(_suffixes(check)), '.xml')}"
        env = {**check_variables(name, workspace.request.policy), "PATCHKILN_REPORT": report, **planned.changed.env}
        script = planned.script(workspace.request.policy)
        command = workspace.command(name, script, env=env, cwd=check.cwd, timeout=check.timeout)
        log = self.logs[name] = bytearray()

        def on_output(chunk: bytes) -> None:
            log.extend(chunk)
            assert command.on_output
            command.on_output(chunk)

        def on_message(line: bytes) -> None:
            if message := read_message(line):
                self._listener.heard(name, message)

        def on_exit(outcome: Outcome, reader: Reader) -> None:
            if outcome.exit_code == _KILLED:  # perhaps for lack of memory, which is known only in the end
                return
            files = _read_file(reader, report) if _suffixes(check) else {}
            if files is not None:  # a folder of reports is read once the sandbox is idle
                self._exited[name] = outcome, _run_of(planned, outcome, files, self._workspace.request.policy)
                self._listener.finished(name, self._exited[name][1])

        messages = Messages(planned.orders.mark.encode(), on_message) if planned.orders else None
        is_told_early = not is_alone and not check.retries
        return replace(command, on_output=on_output, messages=messages, on_exit=on_exit if is_told_early else None)

    def _settled(self, planned: Planned, command: Command, outcome: Outcome) -> bool:
        if outcome.ending == "aborted":
            return False
        name, check = planned.name, planned.check
        seen, run = self._exited.pop(name, (None, None))
        if run is None or seen != outcome:
            files = _read_report(self._workspace.sandbox, command.env["PATCHKILN_REPORT"], _suffixes(check))
            run = _run_of(planned, outcome, files, self._workspace.request.policy)
        self.runs[name] = run
        # A shard's tests cannot be compared with the whole suite's.
        baseline = None if planned.orders and planned.orders.shard else self._baseline.get(name)
        result = self._results[name] = judged_result(self._workspace.request.gate.assess(run, baseline))
        self._tries[name] += 1
        if result.status != "passed" and self._tries[name] <= check.retries:
            return False
        run.result.flaky = result.flaky = result.status == "passed" and self._tries[name] > 1
        self._listener.finished(name, run)
        return True


def _run_of(planned: Planned, outcome: Outcome, files: dict[str, bytes], policy: Policy) -> CheckRun:
    check = planned.check
    project, _, name = planned.name.partition(":")
    table = f"projects.{project}.checks.{name}" if policy.project and name else f"checks.{planned.name}"
    limit = describe_limit(outcome, policy.limits, check.timeout, f"{table}.timeout")
    run = CheckRun(result=result_of(planned.name, outcome, limit))
    if check.report:
        run.report = parse_report(
            check.report, files, root=f"{ROOT}/{REPO}", cwd=check.cwd, log=outcome.log, command=check.run
        )
    return run


def _suffixes(check: Check) -> tuple[str, ...]:
    return FORMATS[check.report].suffixes if check.report else ()


def _read_file(reader: Reader, path: str) -> dict[str, bytes] | None:
    if found := reader.read([path], MAX_REPORT_BYTES).get(path):
        mode, data = found
        return {"": data} if stat.S_ISREG(mode) else {}
    return None


def _read_report(sandbox: Sandbox, path: str, suffixes: tuple[str, ...]) -> dict[str, bytes]:
    """The report under the name "", or the files of a folder of reports. Reading stops past the limit on size."""
    if not suffixes:
        return {}
    if (file := _read_file(sandbox, path)) is not None:
        return file
    names = sorted(name for name in files_below(sandbox, [path]) if name.endswith(suffixes))
    files: dict[str, bytes] = {}
    room = MAX_REPORT_BYTES
    for start in range(0, len(names), _REPORTS_AT_ONCE):
        for name, (mode, data) in sandbox.read(names[start : start + _REPORTS_AT_ONCE], room).items():
            if stat.S_ISREG(mode):
                files[name.removeprefix(f"{path}/")] = data
                room -= len(data)
        if room < 0:
            break
    return files
