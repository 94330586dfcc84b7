"""The three ways in which the pipeline gets what sandboxes say of a candidate.

`Checks` runs them. For a draft that is checked ahead, an idle slot takes the draft through the pipeline with
`AheadChecks`, which also sends out each answer. The caller's own `check` or `land` then takes the same path with
`JoinedChecks`, which reads those answers and so needs no slot. It applies every rule itself, and takes an answer only
if it was given to the same question.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal, Protocol

from patchkiln.checks.checker import Checker
from patchkiln.errors import Fault
from patchkiln.gate.verdict import Verdict
from patchkiln.git.commit import COMMITTER, Candidate, Signature
from patchkiln.interrupt import Interrupt
from patchkiln.results import Event, Model
from patchkiln.tree import Changes
from patchkiln.workspace.request import CheckRequest
from patchkiln_sandbox.storage import digest

# The first byte of a message says what the rest is.
_QUESTION, _VERDICT, _CHANGES = b"q", b"v", b"c"


class NotAhead(Exception):
    """The answer cannot come from a run that is made ahead, so the job needs a slot of its own."""


class Checks:
    def __init__(self, checker: Checker) -> None:
        self._checker = checker

    def fix(self, request: CheckRequest) -> Changes | Verdict:
        return self._checker.fix(request)

    def verdict(self, request: CheckRequest) -> Verdict:
        """Run the checks, and have the gate turn their results into yes or no."""
        return request.gate.decide(self._checker.check(request))

    def why_unusable(self, request: CheckRequest) -> str | None:
        return self._checker.why_unusable(request)

    def execute(self, request: CheckRequest, command: str, timeout: float | None) -> Verdict:
        return self._checker.execute(request, command, timeout)

    def environments(self, request: CheckRequest) -> list[CheckRequest]:
        return self._checker.environments(request)

    def changed_setup_files(self, request: CheckRequest) -> list[str]:
        return self._checker.changed_setup_files(request)


class _Question(Model):
    stage: Literal["fix", "check"]
    key: str  # a digest of all that the answer depends on


class AheadChecks(Checks):
    """Sends each question, its events and its answer. The last answer is left for the caller to send, with the end."""

    def __init__(self, checker: Checker, send: Callable[[bytes], None], emit: Callable[[Event], None]) -> None:
        super().__init__(checker)
        self._send, self._emit = send, emit
        self.last_answer: bytes | None = None

    def fix(self, request: CheckRequest) -> Changes | Verdict:
        answer = self._ask("fix", request, super().fix)
        self._send(_encode(answer))
        return answer

    def verdict(self, request: CheckRequest) -> Verdict:
        answer = self._ask("check", request, super().verdict)
        assert isinstance(answer, Verdict)
        self.last_answer = _encode(answer)
        return answer

    def why_unusable(self, request: CheckRequest) -> str | None:
        raise NotAhead  # a draft that edits the policy is checked only when its caller asks

    def _ask(
        self, stage: Literal["fix", "check"], request: CheckRequest, run: Callable[[CheckRequest], Changes | Verdict]
    ) -> Changes | Verdict:
        key = _key(self._checker, request)
        self._send(_QUESTION + _Question(stage=stage, key=key).model_dump_json().encode())
        answer = run(replace(request, emit=self._emit))
        if _key(self._checker, request) != key:  # the image was replaced meanwhile
            raise NotAhead
        return answer


class RunAhead(Protocol):
    """What an `AheadChecks` has sent, and goes on sending."""

    def has_ended(self) -> bool: ...

    def read(self, interrupt: Interrupt) -> Iterator[Event | bytes]:
        """From the first message. They break off if the run is lost."""


class JoinedChecks(Checks):
    """Starts no sandbox. Raises NotAhead where the run has no answer that fits."""

    def __init__(self, checker: Checker, run: RunAhead) -> None:
        super().__init__(checker)
        self._run = run

    def fix(self, request: CheckRequest) -> Changes | Verdict:
        return self._answer("fix", request)

    def verdict(self, request: CheckRequest) -> Verdict:
        is_earlier = self._run.has_ended()
        verdict = self._answer("check", request)
        assert isinstance(verdict, Verdict)
        for check in verdict.checks:
            check.reused = is_earlier and check.status != "skipped"
        return verdict

    def why_unusable(self, request: CheckRequest) -> str | None:
        raise NotAhead

    def _answer(self, stage: Literal["fix", "check"], request: CheckRequest) -> Changes | Verdict:
        try:
            wanted = _Question(stage=stage, key=_key(self._checker, request))
        except Fault:  # such as an image that only another host has
            raise NotAhead from None
        asked = None
        for message in self._run.read(request.interrupt):
            if isinstance(message, bytes) and message.startswith(_QUESTION):
                asked = _Question.model_validate_json(message[1:])
                if asked != wanted and (asked.stage, stage) != ("fix", "check"):
                    break
            elif asked == wanted:
                if isinstance(message, bytes):
                    return _decode(message)
                request.emit(message)
        raise NotAhead


def _key(checker: Checker, request: CheckRequest) -> str:
    """The candidate's id is not part of it, because each job makes its own commit of a draft's tree."""
    repository = request.repository
    commits = request.parent, repository.tree_id(request.candidate), sorted(repository.tags().items())
    options = list(request.must_pass), list(request.only), list(request.extra_args), request.require_approval
    return digest(commits, request.policy.fingerprint, checker.environment_key(request), options, request.all_pass)


def _encode(answer: Changes | Verdict) -> bytes:
    if isinstance(answer, Verdict):
        return _VERDICT + answer.model_dump_json().encode()
    nobody = Signature(*COMMITTER, 0)
    return _CHANGES + Candidate("", answer, "", nobody, nobody).to_bytes()


def _decode(message: bytes) -> Changes | Verdict:
    if message.startswith(_VERDICT):
        return Verdict.model_validate_json(message[1:])
    return Candidate.from_bytes(message[1:]).changes
