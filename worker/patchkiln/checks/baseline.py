"""How the checks fare on a candidate's parent, in the parent's own environment.

One run proves little: a test may be flaky, or depend on the date. So the parent is run again for whatever the verdict
rests on. Where the runner can pick tests, only those run. Such a run can confirm the baseline but never overturn it,
because a test may behave differently without its neighbours: if it disagrees, the whole check runs again.
"""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from patchkiln.checks.plan import VARIABLE, Planned, files_of, picking, plan_all, with_earlier
from patchkiln.checks.pytest.maps import SuiteMaps
from patchkiln.checks.records import Records, Remembered
from patchkiln.checks.runner import CheckRunner
from patchkiln.config.policy import POLICY_FILE, Check, holds_tests
from patchkiln.errors import Fault
from patchkiln.gate.assessing import Assessment, CheckRun, needs_baseline
from patchkiln.gate.comparing import tests_run
from patchkiln.gate.report import Report
from patchkiln.helpers import ON_CHANGED
from patchkiln.results import Event, Failure
from patchkiln.workspace.environment import Environment
from patchkiln.workspace.finder import Finder
from patchkiln.workspace.provision import Provisioner
from patchkiln.workspace.request import CheckRequest
from patchkiln.workspace.services import ServiceFailed
from patchkiln.workspace.workspace import StepFailed

RECENT = 600.0  # seconds for which a pass is believed, where the runner cannot pick tests
MAX_RERUNS = 2  # of a whole check

_FailureKey = tuple[str, str | None]  # a failed test, and its subtest


@dataclass
class _Known:
    """What is known of one check on the parent."""

    run: CheckRun  # the latest whole run
    at: float
    fresh: bool = True  # this job made that run, or has confirmed it
    remembered: bool = False  # an earlier job ran the check too
    seen_twice: set[_FailureKey] = field(default_factory=set)
    seen_apart: set[_FailureKey] = field(default_factory=set)  # failed when only some tests were run
    just_passed: set[str] = field(default_factory=set)  # when this job ran only some tests

    @property
    def report(self) -> Report:
        assert self.run.report
        return self.run.report

    def replace_run(self, run: CheckRun) -> None:
        self.seen_twice = _failed(run.report) & (_failed(self.run.report) | self.seen_apart)
        self.run, self.at, self.fresh = run, time.time(), True

    def in_doubt(self, assessment: Assessment, *, can_pick: bool) -> list[str]:
        """The tests or rules, by their ids on the parent, whose outcome there is to be seen again."""
        comparison = assessment.comparison
        # Linters are not flaky, so a finding on both the parent and the candidate needs no third look.
        excuses = [old for old, _ in comparison.old if assessment.has_tests]
        doubts = [failure.id for failure in excuses if _key(failure) not in self.seen_twice]
        if not self.fresh and (can_pick or time.time() - self.at > RECENT):
            old_ids = {new: old for old, new in comparison.renamed.items()}
            blamed = [old_ids.get(failure.id, failure.id) for failure in comparison.new]
            ran = set(tests_run(self.report)) - self.just_passed
            doubts += [test for test in blamed if test in ran or not assessment.has_tests]
            doubts += [*comparison.vanished, *(old.id for old, _ in assessment.failing_differently)]
        return list(dict.fromkeys(doubts))

    def confirm(self, tests: list[str], again: Report) -> bool:
        """Whether a run of just these tests agrees with the whole run."""
        wanted = set(tests)
        before = {key for key in _failed(self.report) if key[0] in wanted}
        self.seen_apart = {key for key in _failed(again) if key[0] in wanted}
        if self.seen_apart != before or not wanted <= set(tests_run(again)):
            return False
        self.seen_twice |= before
        self.fresh = True
        return True


class Baseline:
    """A parent that cannot be built has no runs, and excuses nothing."""

    def __init__(
        self,
        provisioner: Provisioner,
        finder: Finder,
        maps: SuiteMaps,
        request: CheckRequest,
        checks: Mapping[str, Check],
    ) -> None:
        self._provisioner, self._finder, self._maps, self._request = provisioner, finder, maps, request
        self._parent = request.of_parent()
        self._planned = plan_all(request, checks, request.altered)
        self._known: dict[str, _Known] = {}
        self._put_off: list[Planned] = []  # linters, which run on the parent only if they fault the candidate
        self._failed_step: str | None = None  # the first line of what the parent's failed step said
        if wanted := [one for one in self._planned if needs_baseline(request.policy, one.check)]:
            self._records = Records(self._parent, self.environment.key)
            self._load(wanted)

    @cached_property
    def environment(self) -> Environment:
        return self._provisioner.environments.describe(self._parent)

    @property
    def runs(self) -> dict[str, CheckRun]:
        return {name: known.run for name, known in self._known.items()}

    def is_fresh(self, name: str) -> bool:
        return name in self._known and self._known[name].fresh

    def will_compare(self, name: str) -> bool:
        """Whether the check's run on the parent is known, or is still to be made if it is needed."""
        return any(one.name == name for one in self._put_off) or name in self._known

    def note_passes(self, name: str, tests: set[str]) -> None:
        """The parent has just passed these tests, so it need not run again for their sake."""
        if name in self._known:
            self._known[name].just_passed |= tests

    def annotate(self, failure: StepFailed) -> StepFailed:
        """The candidate's failed step, which now says so if the parent's failed too."""
        if str(failure).partition("\n")[0] == self._failed_step:
            failure.verdict.summary += (
                "\nThis step fails on the parent commit too, so only a batch that fixes it can land."
            )
        return failure

    def confirm(self, candidate: Mapping[str, CheckRun]) -> None:
        """Run the parent again until all that would excuse or blame the candidate's runs is known well enough."""

        def doubts(planned: Iterable[Planned], *, pick: bool = False) -> dict[str, list[str]]:
            found = {}
            for name in (one.name for one in planned if one.name in self._known and one.name in candidate):
                known = self._known[name]
                if (assessment := self._request.gate.assess(candidate[name], known.run)).compared:
                    found[name] = known.in_doubt(assessment, can_pick=pick and bool(known.report.runner))
            return {name: tests for name, tests in found.items() if tests}

        if needed := [one for one in self._put_off if one.name in candidate and candidate[one.name].has_faults]:
            self._run_whole(needed)
            self._remember(needed)
            self._put_off = [one for one in self._put_off if one not in needed]
        if not (first := doubts(self._planned, pick=True)):
            return
        doubted = [one for one in self._planned if one.name in first]
        again = self._run_picked(doubted, first) | doubts(doubted).keys()
        for _ in range(MAX_RERUNS):
            self._run_whole([one for one in doubted if one.name in again])
            again = set(doubts(doubted) if again else ())
        self._remember(doubted)
        for known in (self._known[name] for name in again):
            _forget_single_failures(known)

    def _load(self, wanted: list[Planned]) -> None:
        for one in wanted:
            record = self._records.known.get(one.name)
            if record and (record.changed == one.changed.name or not self._may_read_changed(one)):
                seen_twice = set(record.seen_twice)
                self._known[one.name] = _Known(record.run, record.at, False, True, seen_twice)
        missing = [one for one in wanted if one.name not in self._known]
        # A linter that is given the changed files would otherwise start with a run of the parent in nearly every job.
        if self._known and not any(holds_tests(one.check.report) or one.check.retries for one in missing):
            self._put_off = missing
            return
        is_landed = self._parent.candidate == self._parent.tip and not self._parent.extra_args
        mapped = (one for one in missing if one.orders and is_landed and self._maps.is_due(self._parent, one))
        making = {one.name: self._maps.making(one, unhurried=False) for one in mapped}
        self._run_whole([making.get(one.name, one) for one in missing])
        self._remember(missing)

    def _run_picked(self, planned: list[Planned], tests: Mapping[str, list[str]]) -> set[str]:
        """Run just these tests of each check whose runner can pick them. Returns the checks that then disagree."""
        picked = [one for one in (picking(p, self._known[p.name].report, tests[p.name]) for p in planned) if one]
        disagree = set()
        for name, run in self._run(picked).items():
            # With no test in its report, the command could not be told to pick.
            has_tests = run.report and (tests_run(run.report) or run.report.skipped)
            if run.report and has_tests and not self._known[name].confirm(tests[name], run.report):
                disagree.add(name)
        return disagree

    def _run_whole(self, wanted: list[Planned]) -> None:
        if not wanted:
            return
        # A check may use what an earlier one left. Without that it would fail here, and so excuse the same failures.
        runs = self._run(with_earlier(self._request, self._planned, wanted))
        for name in (one.name for one in wanted):
            if name not in runs:
                self._known.pop(name, None)
            elif name in self._known:
                self._known[name].replace_run(runs[name])
            else:
                self._known[name] = _Known(runs[name], time.time())

    def _run(self, planned: list[Planned]) -> dict[str, CheckRun]:
        """The runs that could be made. A parent that is broken must not block the batch that fixes it."""
        runs: dict[str, CheckRun] = {}
        if not planned:
            return runs
        self._request.emit(Event(type="stage", data={"stage": "baseline"}))
        try:
            with self._provisioner.open(self._parent, self.environment, files_of(planned)) as workspace:
                runner = CheckRunner(workspace, {})
                runs = runner.runs
                runner.run(planned)
                self._maps.collect(self._parent, planned, workspace.sandbox)
        except StepFailed as failure:
            self._failed_step = str(failure).partition("\n")[0]
        except ServiceFailed:
            pass
        except Fault as fault:
            if not fault.lasting:
                raise
        return runs

    def _remember(self, planned: list[Planned]) -> None:
        for one in planned:
            known = self._known.get(one.name)
            if known and known.run.result.status in ("passed", "failed") and not known.report.problem:
                # Two runs in one job are seconds apart, so the next job must still see the failure itself.
                seen_twice = list(known.seen_twice) if known.remembered else []
                record = Remembered(run=known.run, changed=one.changed.name, at=known.at, seen_twice=seen_twice)
                self._records.add(one, record)
        self._records.save()

    def _may_read_changed(self, planned: Planned) -> bool:
        """Whether the check or a script may read $PATCHKILN_CHANGED, so that its result depends on that list."""
        texts = [planned.check.run, *planned.check.env.values(), *self._parent.policy.env.values()]
        if any(VARIABLE in text or ON_CHANGED in text for text in texts):
            return True
        return any(set(self._finder.holding(self._parent, name)) - {POLICY_FILE} for name in (VARIABLE, ON_CHANGED))


def _forget_single_failures(known: _Known) -> None:
    """The parent fails differently on every run. What it has not failed twice excuses nothing."""
    report = known.report
    twice = [failure for failure in report.failures if _key(failure) in known.seen_twice]
    once = {failure.id for failure in report.failures} - {failure.id for failure in twice}
    report = report.model_copy(update={"failures": twice, "passed": [*report.passed, *once]})
    known.run = CheckRun(result=known.run.result, report=report)


def _failed(report: Report | None) -> set[_FailureKey]:
    return set(map(_key, report.failures if report else ()))


def _key(failure: Failure) -> _FailureKey:
    return failure.id, failure.subtest
