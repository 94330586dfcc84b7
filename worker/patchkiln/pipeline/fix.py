"""Fix: add what the policy's `lock` and `fix` commands change to the candidate."""

from typing import NamedTuple

from patchkiln.gate.verdict import Verdict
from patchkiln.pipeline.context import Context
from patchkiln.pipeline.rules import CandidateUnderPolicy, check_request
from patchkiln.text import encodable

MAX_SHOWN_BYTES = 16 << 10


class Fixed(NamedTuple):
    candidate: str
    note: str = ""  # tells the model what was added to its change


def fix(context: Context, subject: CandidateUnderPolicy) -> Fixed | Verdict:
    """A Verdict says that one of the commands failed."""
    parent, original = subject.change
    fixes = context.checks.fix(check_request(context, subject))
    if isinstance(fixes, Verdict):
        return fixes
    candidate = context.candidates.make(parent, subject.files | fixes) if fixes else original
    if candidate == original:
        return Fixed(original)
    diff = context.repository.diff(original, candidate, limit=MAX_SHOWN_BYTES)
    return Fixed(candidate, encodable(f"The candidate also holds these changes by the fix and lock commands:\n{diff}"))
