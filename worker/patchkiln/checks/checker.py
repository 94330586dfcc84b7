"""Everything that the pipeline asks of sandboxes: checks, fixers, and a draft's own commands."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from patchkiln.checks.baseline import Baseline
from patchkiln.checks.fixers import needs_fixers, run_fixers
from patchkiln.checks.plan import Planned, files_of, plan, plan_all
from patchkiln.checks.projects import affected_projects, environments_by_relevance, in_project, side_by_side
from patchkiln.checks.pytest.mapper import Mapper
from patchkiln.checks.pytest.maps import SuiteMaps, note_red
from patchkiln.checks.pytest.orders import function_of
from patchkiln.checks.records import Records, Remembered
from patchkiln.checks.runner import CheckRunner, start_up
from patchkiln.checks.sharing import check_of, serve_shard
from patchkiln.checks.watch import Watch
from patchkiln.config.policy import Check, holds_tests
from patchkiln.config.projects import checks_for
from patchkiln.errors import BadRequest, Fault
from patchkiln.gate.assessing import CheckRun
from patchkiln.gate.verdict import CheckRuns, Verdict, judged_result
from patchkiln.results import CheckResult
from patchkiln.tree import Changes
from patchkiln.workspace.finder import Finder
from patchkiln.workspace.limits import describe_limit
from patchkiln.workspace.provision import Provisioner
from patchkiln.workspace.request import CheckRequest
from patchkiln.workspace.services import ServiceFailed, Services
from patchkiln.workspace.tracked import describe
from patchkiln.workspace.workspace import StepFailed, ending, result_of
from patchkiln_sandbox.api import Backend, DiskFull, SandboxError, SandboxUnavailable, UnknownPackage
from patchkiln_sandbox.storage import digest


class Checker:
    """Safe across threads. With `background`, snapshots are warmed and renewed between jobs."""

    def __init__(self, backend: Callable[[], Backend], data_dir: Path, *, background: bool) -> None:
        self._make_backend, self._data_dir, self._background = backend, data_dir, background
        self._finder = Finder(data_dir)
        self._maps = SuiteMaps(data_dir)
        self.mapper = Mapper(self._maps)
        self._lock = threading.Lock()
        self._started: Provisioner | None = None

    def one_job(self) -> AbstractContextManager[None]:
        """Around all the calls that one job makes. Until the backend has started, it has no sandboxes to replace."""
        return self._started.backend.one_job() if self._started else nullcontext()

    def check(self, request: CheckRequest) -> CheckRuns:
        """Run the checks that are due on the candidate and, where the gate needs it, on its parent."""
        _refuse_nul(*request.extra_args)
        if not (work := self._work(request)):
            return CheckRuns(list(_skipped(request).values()))
        if request.policy.projects:
            return side_by_side(request, work, self._check_environment, _skipped(request))
        return self._check_environment(*work[0])

    def fix(self, request: CheckRequest) -> Changes | Verdict:
        """What `lock` and `fix` change on top of the candidate, or why they failed."""
        if not needs_fixers(self._finder, request):
            return {}
        with self._provisioner(request) as provisioner:
            try:
                return run_fixers(provisioner, self._finder, request)
            except StepFailed as failure:
                return failure.verdict.model_copy(update={"sandbox": provisioner.backend.name})

    def execute(self, request: CheckRequest, command: str, timeout: float | None = None) -> Verdict:
        """Run a command where a check would run. Nothing that it writes is kept."""
        _refuse_nul(command)
        request = environments_by_relevance(self._finder, request, command)[0]
        with self._provisioner(request) as provisioner:
            try:
                with (
                    _blaming_services(provisioner, request, []),
                    provisioner.open(request, provisioner.environments.describe(request)) as workspace,
                ):
                    start_up(workspace, Services(workspace))
                    [outcome] = workspace.sandbox.run([workspace.command("exec", command, cwd=".", timeout=timeout)])
                    altered = workspace.tracked.altered(workspace.sandbox)
            except StepFailed as failure:
                return in_project(request, failure.verdict).model_copy(update={"sandbox": provisioner.backend.name})
        limit = describe_limit(outcome, request.policy.limits, timeout, "the call's timeout")
        result = result_of("exec", outcome, limit)
        if altered:
            result.log += f"\n[These changes to tracked files are not kept]\n{describe(altered)}\n"
        summary = f"The command {ending(result)}." + (f" {limit}" if limit else "")
        if project := request.policy.project:
            summary += f" It had the environment of project {project}. For another's, start with `cd FOLDER &&`."
        return Verdict(
            reason=None if outcome.ok else "checks_failed",
            summary=summary,
            checks=[result],
            sandbox=provisioner.backend.name,
            warm=workspace.sandbox.warm,
        )

    def run_shard(self, request: CheckRequest, shard: bytes, send: Callable[[bytes], None]) -> None:
        """Run a shard of a check for the job in another slot, which `request.other_slots` there has sent."""
        wanted = check_of(shard)
        [(request, due)] = ((one, names) for one, names in self._work(request) if wanted in names)
        checks = {name: request.policy.checks[name] for name in due}
        with self._provisioner(request) as provisioner:
            serve_shard(provisioner, request, plan_all(request, checks, request.present), shard, send)

    def environment_key(self, request: CheckRequest) -> str:
        """A digest of the image and of all that `setup` sees, for each environment that the request needs."""
        needed = [one for one, _ in self._work(request)] if request.policy.projects else [request]
        with self._provisioner(request) as provisioner:
            return digest([provisioner.environments.describe(one).key for one in needed])

    def environments(self, request: CheckRequest) -> list[CheckRequest]:
        """The request for each environment, with those that the batch affects first."""
        return environments_by_relevance(self._finder, request)

    def changed_setup_files(self, request: CheckRequest) -> list[str]:
        return sorted({path for one in request.by_environment for path in self._finder.changed_setup_files(one)})

    def why_unusable(self, request: CheckRequest) -> str | None:
        """What keeps the policy from judging even a commit with no batch on it. Red tests do not."""
        request = replace(request, only=list(request.policy.checks), extra_args=())
        try:
            found = self.check(request)
        except Fault as fault:
            if not (fault.lasting or isinstance(fault, ServiceFailed)):
                raise
            return str(fault)
        verdict = request.gate.decide(found)
        unexplained = any(result.status != "passed" and not result.failures for result in verdict.checks)
        incomplete = any(run.report and (run.report.problem or run.report.capped) for run in found.runs)
        return verdict.summary if not verdict.passed and (found.failed_step or unexplained or incomplete) else None

    def close(self) -> None:
        self.mapper.close()
        if self._started:
            self._started.renewer.close()
            self._started.backend.close()

    def _work(self, request: CheckRequest) -> list[tuple[CheckRequest, list[str]]]:
        """The environments that need a sandbox, with their due checks. With none, `build` still has to succeed."""
        projects = request.policy.projects
        affected = set() if request.only else affected_projects(self._finder, request)
        due, built = self._due(request, affected), {None, *(projects if request.all_pass else affected)}
        return [
            (one, names)
            for one in request.by_environment
            if (names := [name for name in one.policy.checks if name in due])
            or (one.policy.build and one.policy.project in built)
        ]

    def _due(self, request: CheckRequest, affected: set[str]) -> set[str]:
        checks = request.policy.checks
        if unknown := [name for name in request.only if name not in checks]:
            raise BadRequest(f"no check is named {unknown[0][:100]!r}; the policy has: {', '.join(checks) or 'none'}")
        if request.only:
            return set(request.only)
        demanded = {
            name
            for name, check in checks.items()
            if request.all_pass or (request.must_pass and holds_tests(check.report))
        }
        return demanded | checks_for(request.policy, request.differences, affected)

    def _check_environment(self, request: CheckRequest, names: list[str]) -> CheckRuns:
        with self._provisioner(request) as provisioner:
            try:
                return self._check(provisioner, request, {name: request.policy.checks[name] for name in names})
            except StepFailed as failure:
                return CheckRuns(failed_step=in_project(request, failure.verdict), sandbox=provisioner.backend.name)

    def _check(self, provisioner: Provisioner, request: CheckRequest, due: dict[str, Check]) -> CheckRuns:
        environment = provisioner.environments.describe(request)
        records = Records(request, environment.key)
        planned = plan_all(request, due, request.present)
        reused = {one.name: run for one in planned if request.reuse_passes and (run := records.passed(one))}
        to_run = [one for one in planned if one.name not in reused]
        is_own_parent = bool(to_run) and request.candidate == request.parent
        baseline = Baseline(provisioner, self._finder, self._maps, request, {} if is_own_parent else due)
        runs = _skipped(request) | reused
        if due and not to_run:
            baseline.confirm(runs)
            return CheckRuns(list(runs.values()), baseline.runs)

        watch = Watch(provisioner, request, environment, baseline, self._maps, to_run)
        with _blaming_services(provisioner, request, to_run):
            try:
                runs |= watch.run()
            except StepFailed as failure:
                raise baseline.annotate(failure) from None
        baseline.confirm(runs)
        baselines = runs if is_own_parent else baseline.runs
        is_complete = all(run.result.status != "stopped" for run in runs.values())
        for one in to_run:
            result = judged_result(request.gate.assess(runs[one.name], baselines.get(one.name)))
            watch.announce(one.name, result.status)
            # Only a sandbox that has run to its end has been searched for changes to tracked files.
            if result.status == "passed" and is_complete:
                records.add(one, Remembered(run=runs[one.name], changed=one.changed.name, at=time.time(), passed=True))
            elif one.orders:
                note_red(request, one, (function_of(failure.id) for failure in result.failures))
        records.save()
        if self._background:
            self.mapper.start(provisioner, request, planned)
        return CheckRuns(list(runs.values()), baselines, sandbox=provisioner.backend.name, warm=watch.warm)

    @contextmanager
    def _provisioner(self, request: CheckRequest) -> Iterator[Provisioner]:
        """Start the backend on first need, and report its failures as ours."""
        request.interrupt.check()
        try:
            with self._lock:
                if self._started is None:
                    self._started = Provisioner(self._make_backend(), self._finder, self._data_dir, self._background)
            yield self._started
        except DiskFull as error:
            raise Fault(
                f"the repository does not fit within limits.disk and limits.memory: {error}", lasting=True
            ) from error
        except (SandboxError, UnknownPackage, OSError) as error:
            raise Fault(str(error), lasting=isinstance(error, SandboxUnavailable | UnknownPackage)) from error


@contextmanager
def _blaming_services(provisioner: Provisioner, request: CheckRequest, checks: list[Planned]) -> Iterator[None]:
    """Reject the batch for a service that fails with it, and works on the parent."""
    try:
        yield
    except ServiceFailed as failure:
        if request.candidate == request.parent:
            raise
        parent = request.of_parent()
        # One that failed only once the checks had begun has to get through them on the parent.
        checks = [plan(one.name, one.check, request.altered) for one in checks if failure.was_started]
        environment = provisioner.environments.describe(parent)
        try:
            with provisioner.open(parent, environment, files_of(checks)) as workspace:
                CheckRunner(workspace, {}).run(checks)
        except StepFailed:
            raise failure from None
        summary = "The batch breaks a service that works without it, so sending the same batch again will not help."
        raise StepFailed("checks_failed", f"{summary}\n{failure}") from None


def _skipped(request: CheckRequest) -> dict[str, CheckRun]:
    return {name: CheckRun(result=CheckResult(name=name, status="skipped")) for name in request.policy.checks}


def _refuse_nul(*texts: str) -> None:
    if any("\0" in text for text in texts):
        raise BadRequest("a command or its arguments cannot hold a NUL character")
