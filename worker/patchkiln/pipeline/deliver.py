"""Deliver: tell the forge of a commit that is on its branch, with a status for each check and a pull request.

Every step can be repeated. A status replaces the last one of its name, and a pull request is looked for before it is
opened. `Unavailable` has the job try again later. What the forge refuses is noted in the result, and changes nothing
else in it.
"""

from typing import TYPE_CHECKING

from patchkiln import forges
from patchkiln.config.policy import Policy
from patchkiln.config.projects import ProjectGraph, checks_for
from patchkiln.errors import BadRequest, ConfigError
from patchkiln.git.commit import TRAILER
from patchkiln.git.repository import DETACHED
from patchkiln.jobs import steps
from patchkiln.jobs.job import Delivery, JobOutcome
from patchkiln.pipeline.context import Context
from patchkiln.results import CheckResult, PullRequestLink
from patchkiln.tree import FAILED_BRANCHES

if TYPE_CHECKING:
    from patchkiln.forges.description import Checked
    from patchkiln.forges.forge import Forge, PullRequest

_NEWS = {
    "open": "Pull request: {}",
    "merged": "Its pull request has been merged: {}",
    "closed": "A person closed {}, so no pull request was opened. Open one by hand, or use another branch.",
}
_NOTHING_TO_MERGE = "No pull request was opened, since {} is gone or has no commit that {} lacks."


def validate(context: Context) -> None:
    """Refuse a pull request that cannot be opened, before anything is pushed."""
    job, wanted = context.job, context.job.request.pull_request
    if wanted is None:
        return
    if context.config.forge is None:
        raise BadRequest(f"A pull request needs a forge, and the operator's file gives {context.config.name} none.")
    into = target_branch(context)
    if into == job.branch:
        raise BadRequest(f"A pull request cannot go from {into} into itself. Name another branch to land on.")
    if context.repository.tip(into) is None:
        raise BadRequest(f"A pull request cannot go into {into}, since there is no such branch.")


def target_branch(context: Context) -> str:
    """Where a new pull request goes: the branch that was asked for, else the one that the change started from."""
    job, request = context.job, context.job.request
    if request.pull_request and request.pull_request.into:
        return request.pull_request.into
    meant_for = request.step.branch if isinstance(request.step, steps.Publish) and not request.replace else None
    for start in filter(None, (meant_for, request.base, job.draft.origin if job.draft else None)):
        name = context.repository.branch_named(start)
        if name and name not in (job.branch, DETACHED) and not name.startswith(FAILED_BRANCHES):
            return name
    return context.repository.default_branch()


def plan(context: Context, outcome: JobOutcome) -> Delivery | None:
    """What is to be delivered, if the job has left its branch at a commit that it checked."""
    job, progress = context.job, context.job.progress
    if context.config.forge is None or outcome.status not in ("committed", "unchanged"):
        return None
    commit = outcome.commit or (context.tip() if job.request.lands else None)
    if not (commit and progress.verdict and progress.judged and progress.judged[0] == commit):
        return None
    stored = context.repository.objects.read("commit", commit).decode(errors="replace").partition("\n\n")[2]
    message = "\n".join(line for line in stored.split("\n") if not line.startswith(f"{TRAILER}: "))
    delivery = Delivery(
        outcome=outcome, commit=commit, message=job.request.message or message, into=target_branch(context)
    )
    if (tip := context.tip()) != commit:
        delivery.later_tip = tip
    if job.request.lands and any(check.status != "passed" for check in progress.verdict.checks):
        delivery.without_status = _without_status(context, delivery, progress.verdict.checks)
    return delivery


def _without_status(context: Context, delivery: Delivery, results: list[CheckResult]) -> dict[str, str]:
    """The results whose status would mislead, each with the reason."""
    repository, commit = context.repository, delivery.commit
    try:
        policy = context.policy_at(commit)
    except ConfigError:
        policy = Policy()
    # A forge takes the last commit's status for the whole branch, and a person's commits have had no checks.
    target, changed = repository.tip(delivery.into) or context.default_tip(), []
    if repository.others_work(commit, [target], context.config.committer):
        changed = list(repository.compare(repository.objects.merge_base(target, commit) or target, commit))
    affected = ProjectGraph(policy, repository.tree(target)).affected(changed)
    reasons, called_for = {}, checks_for(policy, changed, affected) if changed else set()
    for result in results:
        check = policy.checks.get(result.name)
        if check is None and result.status != "passed":  # no later run would replace that of a failed `setup`
            reasons[result.name] = "it is not one of the policy's checks."
        elif check and result.status == "skipped" and result.name in called_for:
            reasons[result.name] = "it was skipped, but a person's commits are on the branch. all_pass runs it."
    return reasons


def deliver(context: Context, delivery: Delivery) -> JobOutcome:
    """Raises Unavailable. `delivery` records each step, and is stored before the next."""
    from patchkiln.forges.api import ForgeRefused  # not at the top, so that other jobs load no HTTP client
    from patchkiln.forges.description import statuses

    job, forge = context.job, forges.connect(context.config, context.store.throttle)
    if forge is None:
        return delivery.given_up("The operator's file no longer gives the repository a forge.")
    assert job.branch
    checked, wanted = _checked(context, delivery), job.request.pull_request
    news, errors = [f"No status was set for {name}: {why}" for name, why in delivery.without_status.items()], []

    try:
        for status in statuses(checked)[delivery.statuses_sent :]:
            forge.set_status(delivery.commit, job.branch, status)
            delivery.statuses_sent += 1
            context.store.save_progress()
    except ForgeRefused as refusal:  # the credential may still be good for a pull request
        errors.append(f"The statuses were not set: {refusal}")

    if wanted:
        pull = None
        try:
            pull = _open_or_update(context, forge, delivery, checked)
        except ForgeRefused as refusal:
            errors.append(f"The pull request was not {'updated' if delivery.pull_request else 'opened'}: {refusal}")
        else:
            delivery.pull_request = _link(pull) if pull else None
            nothing = _NOTHING_TO_MERGE.format(job.branch, delivery.into)
            news.insert(0, _NEWS[pull.state].format(pull.url) if pull else nothing)
        # Only a new one gets labels, so that a label that a person took off stays off.
        if pull and pull.state == "open" and delivery.is_opening and wanted.labels:
            try:
                forge.add_labels(pull, wanted.labels)
            except ForgeRefused as refusal:
                errors.append(f"The labels were not added: {refusal}")
    return delivery.ended(news, "\n".join(errors) or None)


def _open_or_update(context: Context, forge: "Forge", delivery: Delivery, checked: "Checked") -> "PullRequest | None":
    """The pull request that holds the commit, or that a person closed. None if there is nothing to merge."""
    from patchkiln.forges import description
    from patchkiln.forges.api import ForgeRefused
    from patchkiln.forges.forge import split_draft

    request, branch = context.job.request, context.job.branch
    wanted = request.pull_request
    assert wanted and branch
    proposal = description.proposed(wanted.title, wanted.body, delivery.message)

    def find_open() -> "PullRequest | None":
        found = [pull for pull in forge.open_pull_requests(branch) if wanted.into in (None, pull.into)]
        return min(found, key=lambda pull: pull.into != delivery.into, default=None)

    pull = find_open()
    if pull is None:
        # A person may have changed its target. For a new branch that is not asked, as Gitea would list every one.
        landing = context.job.progress.landing
        last = forge.last_closed(branch, delivery.into if landing and landing.old_tip is None else wanted.into)
        if last and last.state == "closed":
            return last
        context.repository.refresh()
        if last and _holds(context, last.head, delivery.commit):
            return last
        tip = context.tip()
        if tip is None or _holds(context, context.repository.tip(delivery.into), tip):
            return None
        delivery.is_opening = True
        context.store.save_progress()
        draft = wanted.draft or bool(split_draft(wanted.title or "")["draft_prefix"])
        try:
            pull = forge.create(branch, delivery.into, *description.opening(proposal, checked), draft=draft)
        except ForgeRefused:
            # Someone may have opened one just now, or an earlier request whose answer was lost.
            if (pull := find_open()) is None:
                raise

    delivery.is_opening &= delivery.commit[:12] in pull.body  # otherwise a person was quicker
    delivery.pull_request = _link(pull)
    context.store.save_progress()
    if delivery.later_tip and delivery.later_tip[:12] in pull.body:  # a later job has had its say
        return pull
    # A further commit's message says nothing of the commits before it. That of a replacement covers the whole branch.
    present = description.Wording(pull.title, pull.body)
    title = proposal.title if wanted.title or request.replace else None
    about = proposal.body if wanted.body is not None or request.replace else None
    if (wording := description.updated(present, title, about, checked)) != present:
        forge.update(pull, *wording)
    return pull


def _link(pull: "PullRequest") -> PullRequestLink:
    return PullRequestLink(number=pull.number, url=pull.url, state=pull.state)


def _holds(context: Context, head: str | None, commit: str) -> bool:
    repository = context.repository
    return head == commit or bool(head and repository.has(head) and repository.is_ancestor(commit, head))


def _checked(context: Context, delivery: Delivery) -> "Checked":
    from patchkiln.forges.description import Checked

    job, verdict, site = context.job, context.job.progress.verdict, context.config.public_url
    assert verdict
    job_id = job.request.step.job if isinstance(job.request.step, steps.Publish) else job.id
    return Checked(
        commit=delivery.commit,
        passed=verdict.passed,
        checks=verdict.checks,
        summary=verdict.summary,
        touched_tests=job.progress.touched_tests,
        job_id=job_id,
        job_url=f"{site}/jobs/{job_id}" if site else None,
        is_published=job_id != job.id,
        without_status=delivery.without_status,
    )
