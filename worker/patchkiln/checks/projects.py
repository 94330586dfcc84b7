"""Checking the projects of a monorepo side by side, each environment in sandboxes of its own."""

import math
import os
import posixpath
import re
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from patchkiln.checks.plan import given_arguments
from patchkiln.checks.tasks import Tasks
from patchkiln.config.projects import ProjectGraph, owner_finder
from patchkiln.errors import Fault
from patchkiln.gate.assessing import CheckRun
from patchkiln.gate.verdict import CheckRuns, Verdict
from patchkiln.interrupt import Interrupt
from patchkiln.results import CheckResult
from patchkiln.workspace.finder import Finder
from patchkiln.workspace.request import CheckRequest
from patchkiln_sandbox.api import REPO, ROOT

_STOPPED = "[Stopped, since the batch had failed in another project]\n"


def affected_projects(finder: Finder, request: CheckRequest) -> set[str]:
    if not request.policy.projects:
        return set()
    reinstalled = [one.policy.project for one in request.by_environment if finder.changed_setup_files(one)]
    graph = ProjectGraph(request.policy, request.repository.tree(request.parent), finder.links(request.of_parent()))
    return graph.affected(request.differences, filter(None, reinstalled))


def environments_by_relevance(finder: Finder, request: CheckRequest, command: str = "") -> list[CheckRequest]:
    """First the one whose folder the command changes to, then those with the batch's files, and the top level last."""
    policy = request.policy
    if not policy.projects:
        return [request]
    owners, goes_to = owner_finder(policy), re.match(r"""\s*cd +["']?([^"'&;]+)""", command)
    folders = [posixpath.normpath(goes_to[1].strip()).removeprefix(f"{ROOT}/{REPO}/")] if goes_to else []
    names = [name for path in (*folders, *request.differences) for name in owners(path)]
    affected = affected_projects(finder, request)
    names += sorted(policy.projects, key=lambda name: name not in affected)
    order = [*dict.fromkeys(policy.projects[name].member_of or name for name in names), None]
    return sorted(request.by_environment, key=lambda one: order.index(one.policy.project))


def in_project(request: CheckRequest, verdict: Verdict) -> Verdict:
    """A failed step's verdict, which says whose step it was."""
    project = request.policy.project
    return verdict.model_copy(update={"summary": f"In project {project}, {verdict.summary}"}) if project else verdict


def side_by_side(
    request: CheckRequest,
    due: Sequence[tuple[CheckRequest, list[str]]],
    check: Callable[[CheckRequest, list[str]], CheckRuns],
    skipped: Mapping[str, CheckRun],
) -> CheckRuns:
    """Run each environment's due checks. Once one of them rejects the batch, the others get the grace period."""
    policy, waiting, running = request.policy, deque(due), 0
    found: list[CheckRuns] = []
    wanted = {name: policy.checks[name] for _, names in due for name in names}
    takers = given_arguments(request, wanted)
    may_stop = request.candidate != request.parent and not request.extra_args and math.isfinite(policy.grace_period)
    most, deadline = max(2, int((os.cpu_count() or 1) // policy.limits.cpus)), None

    def work(one: CheckRequest, names: list[str], interrupt: Interrupt) -> None:
        # A caller's arguments are meant for the tests, and an environment may have only a linter due.
        arguments = request.extra_args if takers.intersection(names) else ()
        try:
            tasks.post(found.append, check(replace(one, interrupt=interrupt, extra_args=arguments), names))
        except Fault as fault:
            if one.policy.project:
                fault.args = (f"in project {one.policy.project}, {fault}",)
            raise

    def ended(error: Exception | None) -> None:
        nonlocal running
        if error:
            raise error
        running -= 1

    with Tasks() as tasks, request.interrupt.cancelling(partial(tasks.post, request.interrupt.check)):
        while (waiting or running) and (deadline is None or time.monotonic() < deadline):
            while waiting and running < most:
                running += 1
                tasks.start(partial(work, *waiting.popleft()), ended)
            tasks.wait(deadline and deadline - time.monotonic())
            if may_stop and deadline is None and any(_rejects(request, runs) for runs in found):
                deadline = time.monotonic() + policy.grace_period

    if failed := next((runs for runs in found if runs.failed_step), None):
        return failed
    # A check that did not get to its end is `stopped`, which the gate never passes.
    runs = {name: CheckRun(result=CheckResult(name=name, status="stopped", log=_STOPPED)) for name in wanted}
    runs |= {run.result.name: run for one in found for run in one.runs if run.result.name in wanted}
    warm = [one.warm for one in found if one.warm is not None]
    return CheckRuns(
        list({**skipped, **runs}.values()),
        {name: run for one in found for name, run in one.baselines.items()},
        sandbox=next((one.sandbox for one in found if one.sandbox), None),
        warm=all(warm) if warm else None,
    )


def _rejects(request: CheckRequest, found: CheckRuns) -> bool:
    assessments = (request.gate.assess(run, found.baselines.get(run.result.name)) for run in found.runs)
    return bool(found.failed_step) or any(assessment.objection for assessment in assessments)
