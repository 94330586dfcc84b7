"""How the checks fare on a candidate's parent, in the parent's own environment."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from patchkiln.checks.changed import VARIABLE
from patchkiln.checks.finder import Finder
from patchkiln.checks.records import Records
from patchkiln.checks.runner import Planned, Runner, plan
from patchkiln.checks.steps import Rejection
from patchkiln.checks.trial import Trial
from patchkiln.checks.workspace import Workspaces
from patchkiln.config.policy import POLICY_FILE, Check
from patchkiln.errors import Fault
from patchkiln.gate.verdict import CheckRun, needs_baseline
from patchkiln.results import Event


def baseline(workspaces: Workspaces, finder: Finder, trial: Trial, checks: dict[str, Check]) -> dict[str, CheckRun]:
    """The parent's runs of those checks that need one. A parent that cannot be built has none, and excuses nothing."""
    planned = [plan(name, check, trial.altered) for name, check in checks.items()]
    wanted = [one for one in planned if needs_baseline(trial.policy, one.check)]
    if not wanted:
        return {}
    parent = replace(trial.at(trial.parent), emit=lambda _: None)
    environment = workspaces.environments.describe(parent)
    records = Records(parent, environment.key)
    runs = {}
    for one in wanted:
        known = records.known.get(one.name)
        if known and (known.changed == one.changed.name or not _may_read_changed(finder, parent, one)):
            runs[one.name] = known.run
    if not (missing := [one for one in wanted if one.name not in runs]):
        return runs

    trial.emit(Event(type="stage", data={"stage": "baseline"}))
    with _unless_broken():
        # A check may use what an earlier one left. Without that it would fail here, and so excuse the same failures.
        due = missing if trial.policy.parallel else planned[: planned.index(missing[-1]) + 1]
        with workspaces.open(parent, environment, [one.changed for one in due]) as steps:
            runner = Runner(steps, {})
            try:
                runner.run(due)
            finally:
                runs |= runner.runs
        for one in missing:
            run = runs.get(one.name)
            if run and run.result.status in ("passed", "failed") and run.report and not run.report.problem:
                records.add(one, run, passed=False)
        records.save()
    return runs


@contextmanager
def _unless_broken() -> Iterator[None]:
    """A parent that cannot run its checks must not block the batch that mends it. A passing fault is still raised."""
    try:
        yield
    except Rejection:
        pass
    except Fault as fault:
        if not fault.lasting:
            raise


def _may_read_changed(finder: Finder, parent: Trial, planned: Planned) -> bool:
    """If so, a run that was given other paths is not comparable. A script of the repository's may be the reader."""
    texts = [planned.check.run, *planned.check.env.values(), *parent.policy.env.values()]
    return any(VARIABLE in text for text in texts) or bool(set(finder.holding(parent, VARIABLE)) - {POLICY_FILE})
