"""A job's whole path: resolve, fix, merge, check, gate, approve, land, deliver.

Each stage is a function of a module beside this one, which takes values and returns values. A stage that ends the job
returns a JobOutcome. No stage writes `job.progress`: this module does, and whoever runs the job adds a person's
answer to it. An attempt may start after any crash or wait, so it goes on from whatever the progress holds.

Commits have four names. The model read the *base*. The batch makes a *candidate*, which is on no branch yet. The
candidate's *parent* is the branch's *tip*, or else the candidate of the job ahead in the merge queue.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from patchkiln import tracing
from patchkiln.checks.checker import Checker
from patchkiln.config.operator import RepoConfig
from patchkiln.errors import BadRequest, Fault, Unavailable
from patchkiln.gate.rules import touched_tests
from patchkiln.gate.verdict import Verdict
from patchkiln.git.commit import parse_message
from patchkiln.git.receipts import Receipt
from patchkiln.interrupt import Interrupt, Interrupted
from patchkiln.jobs import steps
from patchkiln.jobs.job import MAX_ATTEMPTS, Change, JobOutcome, JobRecord, Landing, rejected
from patchkiln.pipeline import (
    approve,
    deliver,
    drafts,
    fix,
    installed,
    land,
    merge,
    publish,
    resolve,
    rules,
    shards,
    views,
)
from patchkiln.pipeline.candidates import Candidates
from patchkiln.pipeline.checks import Checks
from patchkiln.pipeline.context import Context
from patchkiln.pipeline.repositories import Repositories
from patchkiln.pipeline.rules import CandidateUnderPolicy
from patchkiln.pipeline.spans import describe_outcome, traced
from patchkiln.pipeline.state import JobStore, MergeQueue, Released
from patchkiln.results import Approval, Event
from patchkiln.text import encodable, first_line


class Pipeline:
    """What a process keeps open between jobs. Safe across threads."""

    def __init__(self, data_dir: Path, checker: Checker, *, owns_work_tree: bool = False) -> None:
        self.repositories = Repositories(data_dir, owns_work_tree=owns_work_tree)
        self.checker = checker

    def run(
        self, job: JobRecord, config: RepoConfig, store: JobStore, queue: MergeQueue, checks: Checks | None = None
    ) -> JobOutcome:
        """Raises Fault when the job should be tried again, and Released when it is no longer this attempt's."""
        with traced(job), self.checker.one_job():
            outcome = self._attempt(job, config, store, queue, checks or Checks(self.checker))
            describe_outcome(job, outcome)
            return outcome

    def _attempt(
        self, job: JobRecord, config: RepoConfig, store: JobStore, queue: MergeQueue, checks: Checks
    ) -> JobOutcome:
        with self.repositories.open(config) as repository:
            candidates = Candidates(job, config, repository, store)
            context = Context(job, config, repository, candidates, checks, store, queue)
            repository.follow(job.revisions, job.id if land.leaves_receipt(job) else None)
            try:
                return Attempt(context).run()
            except Interrupted:
                raise Released from None
            except BadRequest as error:
                # The commit may be on the branch, so a refusal could be untrue.
                if job.progress.landing or job.progress.delivery:
                    raise Fault(str(error)) from error
                return rejected("invalid_request", str(error))

    def run_shard(
        self, sent: bytes, config: RepoConfig, store: JobStore, interrupt: Interrupt, send: Callable[[bytes], None]
    ) -> None:
        """Run a part of the checks of a job that another slot has."""
        with self.repositories.open(config) as repository:
            repository.follow([])
            request, shard = shards.unpack(sent, config, repository, store, interrupt)
            self.checker.run_shard(request, shard, send)

    def close(self) -> None:
        self.checker.close()
        self.repositories.close()


class Attempt:
    """One try at one job. `run` calls the stages, which follow it in the order in which a batch meets them."""

    def __init__(self, context: Context) -> None:
        self._context, self._job = context, context.job
        self._policies: dict[object, CandidateUnderPolicy | JobOutcome] = {}

    def run(self) -> JobOutcome:
        context, delivery = self._context, self._job.progress.delivery
        if delivery is None:
            outcome = self._reach_outcome()
            delivery = deliver.plan(context, outcome)
            if delivery is None:
                return outcome
            self._update(delivery=delivery)
            context.store.begin_delivery(context.config.delivery_timeout)
        with self._stage("deliver"):
            return deliver.deliver(context, delivery)

    def _reach_outcome(self) -> JobOutcome:
        context, step = self._context, self._job.request.step
        if isinstance(step, steps.View):
            return views.view(context, step)
        if isinstance(step, steps.Edit):
            return self._edit_draft(step)

        with self._stage("fetch"):
            context.repository.refresh()
        # An earlier attempt may have moved the branch, so that is settled before anything else.
        if receipt := land.find_receipt(context.job, context.repository):
            return self._landed_earlier(receipt)
        if (landing := self._job.progress.landing) and (outcome := self._land(landing, is_repeat=True)):
            return outcome
        if self._job.in_doubt:
            context.store.missed_landing()
        if refusal := rules.closed_branch(context):
            return refusal
        deliver.validate(context)
        if isinstance(step, steps.Publish):
            return self._publish(step)

        change = self._resolve()
        if isinstance(change, JobOutcome):
            return change
        if isinstance(step, steps.Exec | steps.Installed):
            return self._execute_in_draft(step, change)

        change = self._fix(change)
        if isinstance(change, JobOutcome):
            return change
        if isinstance(step, steps.RunChecks):
            return self._check_draft(step, change)

        # The rest is repeated until the job is first in the merge queue and its branch has held still.
        while True:
            try:
                if outcome := self._take_turn(change):
                    return self._record_question(outcome)
            except Interrupted:
                context.queue.refresh()
            context.repository.refresh()
            # After Redis was restored, the attempt that it has forgotten may still have been at work.
            if receipt := land.find_receipt(context.job, context.repository):
                return self._landed_earlier(receipt)

    def _resolve(self) -> Change | JobOutcome:
        progress = self._job.progress
        if progress.original_candidate is None:
            with self._stage("resolve"):
                if progress.original_parent is None or progress.base is None:
                    parent, base = resolve.starting_point(self._context)
                    self._update(original_parent=parent, base=base)
                assert progress.original_parent and progress.base
                start = resolve.Start(progress.original_parent, progress.base)
                notes, candidate = resolve.resolve_batch(self._context, start)
                self._update(notes=notes, original_candidate=candidate, candidate=candidate)
        if progress.original_parent is None or progress.original_candidate is None:
            return resolve.patch_failed(progress.notes)
        self._context.candidates.need(progress.original_candidate)
        return Change(progress.original_parent, progress.original_candidate)

    def _fix(self, change: Change) -> Change | JobOutcome:
        """The formatter and the lock file's update run once for each job, before any merge."""
        if self._job.progress.fixes is not None:
            return change
        subject = self._under_policy(change, policy_from=self._context.tip())
        if isinstance(subject, JobOutcome):
            return subject
        fixed: fix.Fixed | Verdict = fix.Fixed(change.candidate)
        if change.candidate != change.parent and any(one.fix or one.lock for one in subject.policy.by_environment()):
            if outcome := self._admit(subject):
                return self._record_question(outcome)
            with self._stage("fix"):
                fixed = fix.fix(self._context, subject)
        if isinstance(fixed, Verdict):
            self._update(verdict=fixed, judged=subject.key)
            return _rejection(fixed)
        self._update(original_candidate=fixed.candidate, candidate=fixed.candidate, fixes=fixed.note)
        return Change(change.parent, fixed.candidate)

    def _take_turn(self, change: Change) -> JobOutcome | None:
        """One round in the merge queue. Only the first job acts on what it finds. None asks for another round."""
        queue, request = self._context.queue, self._job.request
        if queue.place.first:
            result = self._merge_check_approve(change, ahead=None)
            return self._land(result) if isinstance(result, Landing) else result

        # While it waits, a job is checked on the candidate ahead. If that lands as it is, the verdict is ready.
        if queue.place.parent and not (request.expect or request.replace):
            try:
                if self._merge_check_approve(change, ahead=queue.place.parent) is None:
                    return None
            except Fault as fault:
                if not fault.lasting:  # a lasting one may be the doing of a job ahead, and if not, it will come again
                    raise
        queue.wait_for_turn()
        return None

    def _merge_check_approve(self, change: Change, ahead: str | None) -> Landing | JobOutcome | None:
        """Merge, check, gate and approve, on the tip or on the candidate `ahead`. None if the jobs ahead changed."""
        context, tip = self._context, self._context.tip()
        target = ahead or tip
        parent = change.parent if target is None or self._job.request.replace else target

        def stop(outcome: JobOutcome) -> JobOutcome | None:
            if ahead is None:
                return outcome
            # Offering the parent itself has the jobs behind build without this change.
            is_current = context.queue.offer(parent, candidate=parent)
            return outcome if is_current else None

        merged = self._merge(change, parent, tip, is_first=ahead is None)
        if isinstance(merged, merge.Unchanged):
            needs_statuses = merged.commit == tip and context.config.forge and self._job.request.lands
            if ahead is None and (needs_statuses or self._job.request.all_pass):
                return self._check_unchanged(merged)
            return stop(merged.outcome)
        if isinstance(merged, JobOutcome):
            return stop(merged)

        subject = self._under_policy(merged, policy_from=target, tip=tip or change.parent)
        if isinstance(subject, JobOutcome):
            return stop(subject)
        if outcome := self._admit(subject):
            return stop(outcome)

        # The jobs behind build on this candidate, unless it has failed already or will stop to wait for a person.
        known = self._known_verdict(subject)
        expects_to_land = not approve.unapproved(context, subject) and (known is None or known.passed)
        if not context.queue.offer(parent, merged.candidate if expects_to_land else parent):
            return None

        verdict = self._check_and_gate(subject)
        if not verdict.passed:
            return stop(_rejection(verdict))

        if not self._job.request.lands:
            headline = f"Verified as candidate {merged.candidate[:12]}, which is on no branch: nothing was committed."
            return self._verified(headline, subject, verdict)
        if question := approve.question(context, subject, verdict.approval_reasons):
            return stop(question)
        return Landing(tip, merged.candidate)

    def _merge(
        self, change: Change, parent: str, tip: str | None, *, is_first: bool
    ) -> Change | merge.Unchanged | JobOutcome:
        self._context.candidates.need(parent)
        # The job's status must not show the changes of a job ahead, which may never land. So until the job is first,
        # its status names the candidate as it was before the merge.
        self._update(candidate=change.candidate)
        with tracing.span("merge"):
            merged = merge.merge(self._context, change, parent, tip)
        if is_first and not isinstance(merged, JobOutcome):
            self._update(candidate=merged.commit if isinstance(merged, merge.Unchanged) else merged.candidate)
        return merged

    def _check_unchanged(self, unchanged: merge.Unchanged) -> JobOutcome | None:
        """The forge gets statuses for the commit all the same. It is judged against its own parent, as when it landed.

        With `all_pass` the caller asks for a green tree, so the commit is judged alone, and can be rejected.
        """
        context, (commit,), outcome, all_pass = self._context, unchanged, unchanged.outcome, self._job.request.all_pass
        parent, tip = context.repository.parent(commit) or commit, context.tip()
        subject = self._under_policy(Change(commit if all_pass else parent, commit), policy_from=tip, tip=commit)
        if isinstance(subject, JobOutcome):
            return subject if all_pass else outcome
        if all_pass and (refusal := rules.refusal(context, subject)):
            return refusal
        self._update(touched_tests=[*map(encodable, touched_tests(context.repository.changes(parent, commit)))])
        if not context.queue.offer(commit, commit):
            return None
        verdict = self._check_and_gate(subject)
        if all_pass and not verdict.passed:
            return _rejection(verdict)
        return outcome.model_copy(update={"summary": f"{outcome.summary}\n{verdict.summary}"})

    def _admit(self, subject: CandidateUnderPolicy) -> JobOutcome | None:
        """What stops a candidate before any of its code runs: a path rule, or a question for a person."""
        self._update(diffstat=subject.diffstat, touched_tests=subject.touched_tests)
        self._record_message(subject.change)
        if refusal := rules.refusal(self._context, subject):
            return refusal
        return approve.question(self._context, subject) if approve.must_ask_before_running(subject) else None

    def _check_and_gate(self, subject: CandidateUnderPolicy) -> Verdict:
        """Run the checks in a sandbox, and have the gate turn their results into yes or no."""
        if known := self._known_verdict(subject):
            return known
        self._update(verdict=None)
        with self._stage("check"):
            verdict = self._context.checks.verdict(rules.check_request(self._context, subject))
        self._update(verdict=verdict, judged=subject.key)
        return verdict

    def _record_question(self, outcome: JobOutcome) -> JobOutcome:
        # Replace the stored approval request only when we ask again. Otherwise the earlier approval would cover
        # reasons that nobody saw.
        if reasons := outcome.approval_reasons:
            assert self._job.progress.candidate
            approval = Approval(candidate=self._job.progress.candidate, reasons=list(reasons.values()))
            self._update(approval=approval, asked_digests=list(reasons))
        return outcome

    def _land(self, landing: Landing, *, is_repeat: bool = False) -> JobOutcome | None:
        """None if someone else moved the branch first, so that the change has to be merged and checked again."""
        context = self._context
        with self._stage("land"):
            self._update(landing=landing)
            context.store.begin_landing()  # the commit point
            if outcome := land.land(context, landing, is_repeat=is_repeat):
                return outcome
        if receipt := land.find_receipt(context.job, context.repository):
            return self._landed_earlier(receipt)
        self._update(landing=None, misses=self._job.progress.misses + 1)
        context.store.missed_landing()
        return land.too_many_misses(context)

    def _landed_earlier(self, receipt: Receipt) -> JobOutcome:
        """The job's progress may be from before that landing, or empty."""
        context, commit = self._context, receipt.commit
        context.store.begin_landing()  # so that nothing ends the job with another outcome
        approval = self._job.progress.approval
        self._update(candidate=commit, approval=approval if approval and approval.approved else None)
        judged = self._job.progress.judged
        if not judged or judged[0] != commit:
            self._update(verdict=None, judged=None)
        if not land.is_on_branch(context, commit):
            self._update(judged=None)  # so that no pull request is opened for what a person has dropped
        elif not self._job.progress.judged:
            self._describe_landed(commit)
        return land.landed_earlier(context, receipt)

    def _describe_landed(self, commit: str) -> None:
        """The forge may not have been told of the commit either, and that takes the checks' results."""
        context, step = self._context, self._job.request.step
        change = Change(context.repository.parent(commit) or commit, commit)
        base = self._job.progress.base or (self._job.draft.head if self._job.draft else change.parent)
        self._update(base=base, diffstat=context.repository.diffstat(*change))
        self._record_message(change)
        if context.config.forge is None:
            return
        try:
            if isinstance(step, steps.Publish):
                self._update(verdict=publish.rejected_change(context, step).verdict, judged=(commit, ""))
            elif isinstance(subject := self._under_policy(change, policy_from=context.tip()), CandidateUnderPolicy):
                self._update(touched_tests=subject.touched_tests)
                self._check_and_gate(subject)
        except (BadRequest, Fault) as error:  # the job has landed, whether or not it can be delivered
            # The queue never gives up on a job past its commit point, so the limits are applied here.
            may_wait = not self._job.overdue if isinstance(error, Unavailable) else self._job.attempts < MAX_ATTEMPTS
            if isinstance(error, Fault) and not error.lasting and may_wait:
                raise

    def _publish(self, step: steps.Publish) -> JobOutcome:
        """Land a rejected candidate on a branch of its own. Only the gate is left out, as a push can start CI."""
        context = self._context
        change, base, verdict = publish.rejected_change(context, step)
        subject = self._under_policy(change, policy_from=publish.policy_commit(context, step))
        if isinstance(subject, JobOutcome):
            return subject
        commit = change.candidate
        self._update(base=base, original_candidate=commit, candidate=commit, verdict=verdict, judged=subject.key)
        if outcome := self._admit(subject) or approve.question(context, subject):
            return self._record_question(outcome)
        outcome = self._land(Landing(None, commit))
        return outcome or rejected("conflict", f"Rejected: {self._job.branch} exists, and holds other work.")

    # A draft's steps take parts of the same path.

    def _edit_draft(self, step: steps.Edit) -> JobOutcome:
        if isinstance(step, steps.Open):
            self._context.repository.refresh()
        start = resolve.starting_point(self._context)
        self._update(base=start.base)
        outcome, notes = drafts.edit(self._context, step, start)
        self._update(notes=list(notes), candidate=outcome.draft and outcome.draft.head)
        if outcome.draft and isinstance(step, steps.Apply):
            self._record_message(Change(start.base, outcome.draft.head))
        return outcome

    def _check_draft(self, step: steps.RunChecks, change: Change) -> JobOutcome:
        subject = self._under_policy(change, policy_from=self._context.tip())
        if isinstance(subject, JobOutcome):
            return subject
        if outcome := self._admit(subject):
            return self._record_question(outcome)
        verdict = self._check_and_gate(subject)
        if not verdict.passed:
            return _rejection(verdict)
        return self._verified(drafts.checked(step, change, verdict), subject, verdict)

    def _execute_in_draft(self, step: steps.Exec | steps.Installed, change: Change) -> JobOutcome:
        subject = self._under_policy(change, policy_from=self._context.tip())
        if isinstance(subject, JobOutcome):
            return subject
        if isinstance(step, steps.Exec) and not subject.policy.allow_exec:
            return rejected("policy", "Rejected by policy: the operator does not allow commands in this repository.")
        if outcome := self._admit(subject):
            return self._record_question(outcome)
        if isinstance(step, steps.Installed):
            return installed.read_installed(self._context, subject, step)
        with self._stage("check"):
            request = rules.check_request(self._context, subject)
            verdict = self._context.checks.execute(request, step.command, step.timeout)
        self._update(verdict=verdict)
        return JobOutcome(status="unchanged", summary=verdict.summary) if verdict.passed else _rejection(verdict)

    # What the stages above share.

    def _under_policy(
        self, change: Change, *, policy_from: str | None, tip: str | None = None
    ) -> CandidateUnderPolicy | JobOutcome:
        """Choose the policy. If the batch edits it, this runs the parent's checks, so the result is cached."""
        key = change, tip or change.parent, policy_from or self._context.default_tip()
        if key not in self._policies:
            self._policies[key] = rules.under_policy(self._context, *key)
        return self._policies[key]

    def _known_verdict(self, subject: CandidateUnderPolicy) -> Verdict | None:
        progress = self._job.progress
        return progress.verdict if progress.judged == subject.key else None

    def _verified(self, headline: str, subject: CandidateUnderPolicy, verdict: Verdict) -> JobOutcome:
        lines = [headline, verdict.summary]
        if reasons := approve.unapproved(self._context, subject, verdict.approval_reasons):
            lines += ["Landing it will need approval.", *reasons]
        return JobOutcome(status="verified", summary="\n".join(filter(None, lines)))

    def _record_message(self, change: Change) -> None:
        if change.candidate != change.parent:
            commit = self._context.repository.objects.read("commit", change.candidate)
            self._update(subject=first_line(parse_message(commit)))

    def _update(self, **fields: Any) -> None:
        """Change the job's progress in memory. It is stored with the next `offer`, landing, wait or result."""
        for name, value in fields.items():
            setattr(self._job.progress, name, value)

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        self._context.store.emit(Event(type="stage", data={"stage": name}))
        started = time.perf_counter()
        try:
            with tracing.span(name):
                yield
        finally:
            timings, spent = self._job.progress.timings, (time.perf_counter() - started) * 1000
            self._update(timings=timings | {name: timings.get(name, 0) + spent})


def _rejection(verdict: Verdict) -> JobOutcome:
    assert verdict.reason
    return rejected(verdict.reason, verdict.summary)
