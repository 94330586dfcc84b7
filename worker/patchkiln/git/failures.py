"""Tell a remote that is down from one that refuses us, by what git, curl and ssh say."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from patchkiln.errors import Unavailable
from patchkiln.git.process import GitFailed, GitTimedOut

_TO_A_REMOTE = re.compile(r"git (ls-remote|fetch|push|lfs) ")
# The server has answered, or our own settings are wrong. These come first, since git then adds that it was hung up on.
_NEEDS_A_PERSON = re.compile(
    r"Authentication failed|could not read (Username|Password)"
    r"|(returned error:|HTTP|HTTP code|response) 4(?!08|29)\d\d\b|bad/illegal format|URL rejected|redirects followed"
    r"|Permission denied \(|Host key verification failed|Too many authentication failures"
    r"|Unable to negotiate with|ssh: (command )?not found"
    r"|certificate (verification failed|problem)|certificate subject name|error setting certificate|SSL CA cert"
    r"|does not appear to be a git repository|access denied or repository not exported"
    # Over ssh there is no status, so each server has its own words for a repository that it will not show.
    r"|repository .*(not found|does not exist)|Cannot find repository|project .*could not be found|DENIED by ",
    re.IGNORECASE,
)
_RATE_LIMITED = re.compile(r"^remote: .*rate limit", re.IGNORECASE | re.MULTILINE)
_NO_ANSWER = re.compile(
    r"(returned error:|HTTP) (5\d\d|408|429)\b|RPC failed; curl|unable to access 'http"
    r"|Could not resolve host|unable to (connect to|look up)|ssh: connect to host|kex_exchange_identification"
    r"|Connection (refused|reset|timed out|closed|to \S+ closed)|Broken pipe|not responding|i/o timeout|no such host"
    r"|early EOF|remote end hung up|unexpected disconnect|Could not read from remote repository"
    r"|expected flush after ref listing|Server error",
    re.IGNORECASE,
)


def needs_a_person(text: str) -> bool:
    return bool(_NEEDS_A_PERSON.search(text)) and not _RATE_LIMITED.search(text)


@contextmanager
def remote_failures() -> Iterator[None]:
    """Raise an outage as Unavailable, and mark a refusal as lasting. Any other failure may follow one job."""
    try:
        yield
    except GitTimedOut as error:
        raise Unavailable(str(error), service="remote") from error
    except GitFailed as error:
        if not _TO_A_REMOTE.match(str(error)):
            raise
        if needs_a_person(error.detail):
            error.lasting = True
        elif _RATE_LIMITED.search(error.detail) or _NO_ANSWER.search(error.detail):
            raise Unavailable(str(error), service="remote") from error
        raise
