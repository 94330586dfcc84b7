"""The sandbox and gate stages: whether a candidate may land on its parent, and who must be asked first."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

from patchkiln.checks.trial import Trial
from patchkiln.config.policy import POLICY_FILE, Policy
from patchkiln.errors import ConfigError
from patchkiln.gate.rules import Ruling, judge_change, touched_tests
from patchkiln.gate.text import clip
from patchkiln.gate.verdict import Verdict
from patchkiln.jobs import steps
from patchkiln.jobs.record import Ending, rejected
from patchkiln.names import encodable
from patchkiln.pipeline.attempt import Attempt, Ended
from patchkiln.tree import Changes

MAX_AMENDMENT_BYTES = 16 << 10
# A batch that repairs the policy brings its own commands, but is still held to these keys of the branch's.
_RULES = (
    *("protected_paths", "allowed_paths", "max_changed_files", "max_changed_lines", "max_changed_bytes"),
    *("require_approval", "runtime"),
)


@dataclass(frozen=True)
class Case:
    """A candidate on its parent, under a policy. Methods that find against it raise Ended."""

    attempt: Attempt
    policy: Policy
    parent: str
    commit: str
    published: str
    repair: str | None = None  # why the branch's policy cannot be used, if `policy` is the batch's own

    @classmethod
    def of(cls, attempt: Attempt, tip: str | None, parent: str, commit: str, published: str) -> "Case":
        """Under the policy at `tip`. If that is broken, a batch that changes it may be judged by its own version."""
        repository, tip = attempt.repository, tip or attempt.default_tip()
        changes_policy = repository.tree(parent).entry(POLICY_FILE) != repository.tree(commit).entry(POLICY_FILE)
        try:
            case = cls(attempt, attempt.policy(tip), parent, commit, published)
        except ConfigError as error:
            problem = f"The repository's policy at {tip[:12]} is not valid: {error}"
            if not changes_policy:
                raise Ended(
                    rejected("policy", f"{problem}\nA batch that repairs it can land, with approval.")
                ) from None
            return cls(attempt, attempt.config.policy(None), parent, commit, published)._repaired(problem, {})
        if changes_policy and not case._ruling.refusals:
            if case.policy.fingerprint not in attempt.unusable:
                with attempt.stage("check"):
                    alone = replace(case.trial().at(parent), must_pass=(), emit=lambda _: None)
                    attempt.unusable[case.policy.fingerprint] = attempt.judge.why_unusable(alone)
            if cause := attempt.unusable[case.policy.fingerprint]:
                problem = f"The policy at {tip[:12]} fails even without the batch: {clip(cause.splitlines()[0], 200)}"
                return case._repaired(problem, {key: getattr(case.policy, key) for key in _RULES})
        return case

    def _repaired(self, problem: str, rules: dict[str, object]) -> "Case":
        try:
            own = self.attempt.policy(self.commit)
        except ConfigError as error:
            raise Ended(rejected("policy", f"{problem}\nThe batch does not repair it. {error}")) from None
        return replace(self, policy=own.model_copy(update=rules), repair=problem)

    def admit(self) -> None:
        """Apply the rules that need no sandbox."""
        if refusals := self._ruling.refusals:
            raise Ended(rejected("policy", "\n".join(["Rejected by policy.", *refusals]), self._ruling.offending))
        runs_its_own_command = isinstance(self.attempt.job.request.step, steps.Exec)
        if not (self.policy.checks or self.policy.allow_no_checks or runs_its_own_command):
            summary = (
                "Rejected by policy: the repository has no checks.\nAdd some to patchkiln.toml (`patchkiln init` "
                "writes one), or allow this with `allow_no_checks` (for `patchkiln run`, --no-checks)."
            )
            raise Ended(rejected("policy", summary))
        # A person sees the batch's own policy before it runs, and any recipe that runs with the operator's credentials.
        if self.repair or self._guarded_setup_files:
            self.ask()

    def amend(self) -> Changes:
        """Run the fix and lock commands. Returns the job's change with theirs on top, or nothing if they made none."""
        amendment = self.attempt.judge.amend(self.trial())
        if isinstance(amendment, Verdict):
            self._conclude(amendment)
            return {}
        return self._changes | amendment if amendment else {}

    @property
    def verdict(self) -> Verdict | None:
        """The verdict on this very commit under this very policy, if there is one yet."""
        progress = self.attempt.job.progress
        return progress.verdict if progress.judged == (self.commit, self.policy.fingerprint) else None

    def check(self) -> Verdict:
        job, step = self.attempt.job, self.attempt.job.request.step
        verdict = self.verdict
        if verdict is None:
            trial = self.trial()
            if isinstance(step, steps.Check):
                trial = replace(trial, only=step.names, extra_args=step.args)
            job.progress.verdict = None
            with self.attempt.stage("check"):
                verdict = self.attempt.judge.judge(trial)
        self._conclude(verdict)
        return verdict

    def trial(self) -> Trial:
        attempt, request = self.attempt, self.attempt.job.request
        return Trial(
            config=attempt.config,
            policy=self.policy,
            repository=attempt.repository,
            parent=self.parent,
            commit=self.commit,
            published=self.published,
            interrupt=attempt.ledger.interrupt,
            emit=attempt.ledger.emit,
            cache=attempt.ledger.cache,
            must_pass=request.must_pass,
            reuse_passes=isinstance(request.step, steps.Land),
            require_approval=request.require_approval,
        )

    def unapproved(self, findings: list[str] | None = None) -> list[str]:
        """What a person has yet to agree to. `findings` are the gate's own reasons to ask."""
        progress = self.attempt.job.progress
        granted = set(progress.asked if progress.approval and progress.approval.approved else ())
        return [reason for ground, reason in self._grounds(findings or []).items() if ground not in granted]

    def ask(self, findings: list[str] | None = None) -> None:
        if not self.unapproved(findings):
            return
        grounds = self._grounds(findings or [])
        summary = "\n".join(
            [f"Candidate {self.commit[:12]} waits for approval.", *grounds.values(), self.repair or ""]
        ).strip()
        raise Ended(Ending(status="awaiting_approval", summary=summary, grounds=grounds))

    def _grounds(self, findings: list[str]) -> dict[str, str]:
        """Reasons to ask, each under a digest of what it is about, so that an approval covers just what was seen."""
        about: dict[str, object] = dict.fromkeys(findings)
        if self.policy.require_approval or self.attempt.job.request.require_approval:
            about["Approval was asked for."] = None
        if self.repair:
            about[f"The batch would be judged by its own {POLICY_FILE}, because the branch's is broken."] = None
        tree = self.attempt.repository.tree(self.commit)
        about |= {encodable(f"{path} is protected."): tree.entry(path) for path in self._ruling.protected}
        return {
            hashlib.sha256(repr((self.policy.fingerprint, reason, subject)).encode()).hexdigest(): reason
            for reason, subject in about.items()
        }

    def _conclude(self, verdict: Verdict) -> None:
        progress = self.attempt.job.progress
        progress.verdict, progress.judged = verdict, (self.commit, self.policy.fingerprint)
        if verdict.reason:
            raise Ended(rejected(verdict.reason, verdict.summary))

    @cached_property
    def _changes(self) -> Changes:
        return self.attempt.repository.changes(self.parent, self.commit)

    @cached_property
    def _ruling(self) -> Ruling:
        progress = self.attempt.job.progress
        progress.diffstat = self.attempt.repository.diffstat(self.parent, self.commit)
        progress.touched_tests = [encodable(path) for path in touched_tests(self._changes)]
        return judge_change(self.policy, self._changes, progress.diffstat, also_protected=self._guarded_setup_files)

    @cached_property
    def _guarded_setup_files(self) -> list[str]:
        return self.attempt.judge.changed_setup_files(self.trial()) if self.attempt.config.setup_secrets else []


def amend(attempt: Attempt, root: str, own: str) -> str:
    """The job's own commit, with what the fix and lock commands make of it. They run once for each job."""
    progress = attempt.job.progress
    if progress.amendment is not None:
        return own
    amended, case = own, Case.of(attempt, attempt.tip(), root, own, root)
    if own != root and (case.policy.fix or case.policy.lock):
        case.admit()
        with attempt.stage("fix"):
            if changes := case.amend():
                amended = attempt.candidates.make(root, changes)
    progress.own, progress.candidate, progress.amendment = amended, amended, ""
    if amended != own:
        diff = attempt.repository.diff(own, amended, limit=MAX_AMENDMENT_BYTES)
        progress.amendment = encodable(f"The candidate also holds these changes by the fix and lock commands:\n{diff}")
    return amended
