"""One run of a commit's checks in one sandbox."""

import shlex
import stat
import uuid
from collections import Counter
from collections.abc import Mapping

from patchkiln.checks.plan import Planned
from patchkiln.checks.services import Services
from patchkiln.config.policy import Check
from patchkiln.errors import Fault
from patchkiln.gate.assessing import CheckRun
from patchkiln.gate.formats import FORMATS, MAX_REPORT_BYTES, parse_report
from patchkiln.gate.verdict import judged_result
from patchkiln.results import CheckResult, Event
from patchkiln.workspace.tracked import files_below
from patchkiln.workspace.workspace import Workspace, result_of
from patchkiln_sandbox.api import REPO, ROOT, Command, Outcome, Sandbox

_REPORTS_AT_ONCE = 16


def start_up(workspace: Workspace) -> Services:
    """What comes before any check: `build`, then the services."""
    if build := workspace.request.policy.build:
        workspace.run("build", build, "checks_failed")
        workspace.guard("build", "checks_failed")
    services = Services(workspace)
    services.start()
    return services


class CheckRunner:
    """Runs checks, and tries again those that the gate, given the `baseline`, would hold against the commit."""

    def __init__(self, workspace: Workspace, baseline: Mapping[str, CheckRun]) -> None:
        self._workspace, self._baseline = workspace, baseline
        self._tries: Counter[str] = Counter()
        self._results: dict[str, CheckResult] = {}
        self.runs: dict[str, CheckRun] = {}
        self.announced: set[str] = set()  # the checks whose status has been sent as an event

    def run(self, planned: list[Planned]) -> None:
        workspace, request = self._workspace, self._workspace.request
        services = start_up(workspace)
        request.emit(Event(type="stage", data={"stage": "checks"}))
        waiting = planned
        while waiting:
            together = waiting if request.policy.parallel else waiting[:1]
            commands = [self._command(one) for one in together]
            outcomes = workspace.sandbox.run(commands)
            again = [step[0] for step in zip(together, commands, outcomes, strict=True) if not self._settled(*step)]
            waiting = again + waiting[len(together) :]
            workspace.guard(
                " or ".join(f"check {one.name}" for one in together), "checks_failed", self._results.values()
            )
            if waiting and any(outcome.ending == "timed_out" for outcome in outcomes):
                try:
                    services.start()  # the time-out killed them too
                except Fault:
                    return  # the kill may have damaged their files, and the time-out already rejects the batch
        statuses = {result.status for result in self._results.values()}
        if "failed" in statuses and "out_of_memory" not in statuses:
            services.check_alive()

    def _command(self, planned: Planned) -> Command:
        check, extra_args = planned.check, self._workspace.request.extra_args
        script = f"{check.run.rstrip()} {shlex.join(extra_args)}" if extra_args else check.run
        # No earlier step can guess the name, and so leave a report there.
        report = f"/tmp/report-{uuid.uuid4().hex}{next(iter(_suffixes(check)), '.xml')}"
        env = {**check.env, "PATCHKILN_REPORT": report, **planned.changed.env}
        return self._workspace.command(planned.name, script, env=env, cwd=check.cwd, timeout=check.timeout)

    def _settled(self, planned: Planned, command: Command, outcome: Outcome) -> bool:
        if outcome.ending == "aborted":
            return False
        name, check = planned.name, planned.check
        run = CheckRun(result=result_of(name, outcome))
        if check.report:
            files = _read_report(self._workspace.sandbox, command.env["PATCHKILN_REPORT"], _suffixes(check))
            run.report = parse_report(
                check.report, files, root=f"{ROOT}/{REPO}", cwd=check.cwd, log=outcome.log, command=check.run
            )
        self.runs[name] = run
        result = judged_result(self._workspace.request.gate.assess(run, self._baseline.get(name)))
        self._results[name] = result
        self._tries[name] += 1
        if result.status != "passed" and self._tries[name] <= check.retries:
            return False
        run.result.flaky = result.flaky = result.status == "passed" and self._tries[name] > 1
        # What rests on the parent's run is announced only once that has been confirmed.
        if name not in self._baseline or not (result.failures or result.already_failing or result.vanished):
            self._workspace.request.emit(Event(type="check", data={"name": name, "status": result.status}))
            self.announced.add(name)
        return True


def _suffixes(check: Check) -> tuple[str, ...]:
    return FORMATS[check.report].suffixes if check.report else ()


def _read_report(sandbox: Sandbox, path: str, suffixes: tuple[str, ...]) -> dict[str, bytes]:
    """The report under the name "", or the files of a folder of reports. Reading stops past the limit on size."""
    if not suffixes:
        return {}
    if found := sandbox.read([path], MAX_REPORT_BYTES).get(path):
        mode, data = found
        return {"": data} if stat.S_ISREG(mode) else {}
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
