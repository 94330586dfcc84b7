"""A version for a project that takes its own from git, which stays the same from one tag to the next."""

import functools
import re

from patchkiln.git.repository import Repository
from patchkiln.workspace.checkout import tags_on
from patchkiln.workspace.request import CheckRequest

VARIABLE = "PATCHKILN_VERSION"
_TAG = re.compile(r"(?:[\w-]+-)??[vV]?(\d+(?:\.\d+)*(?:[-.]?(?:a|b|rc|alpha|beta|post)[-.]?\d+)?)")
_UNTAGGED = "0.0"


def version_variables(request: CheckRequest) -> dict[str, str]:
    """The variable for `prepare`, if its commands name it."""
    if not any(VARIABLE in script for script in request.policy.prepare):
        return {}
    repository = request.repository
    return {VARIABLE: _version(repository, request.tip, tuple(repository.tags().items()))}


@functools.lru_cache(maxsize=16)
def _version(repository: Repository, commit: str, _tags: object) -> str:
    """A development release of the version after the latest tag's, as setuptools-scm would guess it."""
    releases = [
        (repository.time(tag.commit), list(map(int, re.findall(r"\d+", found[1]))), found[1])
        for tag in tags_on(repository, commit)
        if (found := _TAG.fullmatch(tag.name))
    ]
    latest = max(releases)[-1] if releases else _UNTAGGED
    return re.sub(r"\d+$", lambda last: f"{int(last[0]) + 1}.dev0", latest)
