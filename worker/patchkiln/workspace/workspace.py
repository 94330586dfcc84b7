"""A sandbox that holds a commit, and runs the policy's commands with their variables and live output."""

import codecs
import math
import os
import posixpath
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Literal

from patchkiln import helpers, tracing
from patchkiln.gate.verdict import Verdict
from patchkiln.results import CheckResult, CheckStatus, Event
from patchkiln.text import clip, excerpt
from patchkiln.workspace.checkout import GIT_SHIM_DIR
from patchkiln.workspace.credentials import Credentials
from patchkiln.workspace.limits import describe_limit
from patchkiln.workspace.request import CheckRequest
from patchkiln.workspace.tracked import TrackedFiles, describe
from patchkiln_sandbox.api import ENV, REPO, ROOT, Command, Outcome, Sandbox

Reason = Literal["checks_failed", "setup_failed", "policy"]
NO_CREDENTIALS = Credentials({})


class StepFailed(Exception):
    """A step failed, so the checks cannot be run or cannot be believed."""

    def __init__(self, reason: Reason, summary: str, checks: Iterable[CheckResult] = ()) -> None:
        super().__init__(summary)
        self.verdict = Verdict(reason=reason, summary=summary, checks=list(checks))


class Workspace:
    def __init__(
        self, request: CheckRequest, sandbox: Sandbox, tracked: TrackedFiles, credentials: Credentials = NO_CREDENTIALS
    ) -> None:
        self.request, self.sandbox, self.tracked = request, sandbox, tracked
        self.credentials = credentials

    def command(
        self,
        name: str | None,
        script: str,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        timeout: float | None = None,
    ) -> Command:
        """A command with the policy's variables. Its output becomes live events if it has a name."""
        command = policy_command(
            self.request,
            script,
            env={**self.credentials.env, **(env or {})},
            cwd=cwd or self.request.policy.folder,
            timeout=timeout,
        )
        return replace(command, on_output=self._live_log(name) if name else None)

    def run(
        self,
        name: str,
        scripts: list[str],
        reason: Reason,
        env: Mapping[str, str] | None = None,
        rewrite: Callable[[str], str] = str,
    ) -> None:
        """Run the scripts in order, and raise StepFailed at the first that fails. It is named as it was written."""
        if scripts:
            self.request.emit(Event(type="stage", data={"stage": name}))
        for script in scripts:
            with tracing.span(name, commit=self.request.candidate):
                [outcome] = self.sandbox.run([self.command(name, rewrite(script), env=env)])
            if not outcome.ok:
                result = result_of(name, outcome, describe_limit(outcome, self.request.policy.limits))
                result.log = self.credentials.mask(result.log)
                headline = f"{name} {ending(result)}: {clip(' '.join(script.split()), 200)}"
                summary = "\n".join([headline, *filter(None, [result.limit]), excerpt(result.log)])
                raise StepFailed(reason, summary, [result])

    def guard(self, name: str, reason: Reason, checks: Iterable[CheckResult] = ()) -> None:
        """Raise StepFailed if the step called `name` has changed a tracked file."""
        if altered := self.tracked.altered(self.sandbox):
            problem = f"{name} changed tracked files, so what is tested is not what would land:"
            raise StepFailed(reason, self.credentials.mask(f"{problem}\n{describe(altered)}\n"), checks)

    def _live_log(self, name: str) -> Callable[[bytes], None]:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        held = ""

        def on_output(chunk: bytes) -> None:
            nonlocal held
            text, held = self.credentials.mask_so_far(held + decoder.decode(chunk))
            if text:
                self.request.emit(Event(type="log", data={"check": name, "text": text}))

        return on_output


def policy_command(
    request: CheckRequest, script: str, *, env: Mapping[str, str], cwd: str, timeout: float | None
) -> Command:
    policy = request.policy
    cpus = min(math.ceil(policy.limits.cpus), os.cpu_count() or 1)
    return Command(
        script,
        cwd=posixpath.normpath(f"{REPO}/{cwd}"),
        env={**policy.env, "PATCHKILN_ENV": f"{ROOT}/{ENV}", "PATCHKILN_CPUS": str(cpus), **env},
        path=(GIT_SHIM_DIR, f"{ROOT}/{ENV}/bin", f"{ROOT}/{helpers.FOLDER}/bin"),
        timeout=min(timeout or math.inf, policy.limits.timeout),
    )


def result_of(name: str, outcome: Outcome, limit: str | None = None) -> CheckResult:
    status: CheckStatus = "passed" if outcome.ok else "failed"
    if outcome.ending == "timed_out" or outcome.ending == "out_of_memory":
        status = outcome.ending
    return CheckResult(
        name=name,
        status=status,
        exit_code=outcome.exit_code,
        duration_ms=outcome.duration_ms,
        log=outcome.log,
        limit=limit,
    )


def ending(result: CheckResult) -> str:
    endings = {"timed_out": "timed out", "out_of_memory": "ran out of memory"}
    return endings.get(result.status, f"exited with status {result.exit_code}")
