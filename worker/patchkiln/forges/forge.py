"""What Patchkiln needs of a forge. GitLab calls a pull request a merge request."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple
from urllib.parse import quote

from patchkiln.config.forge import ForgeSettings, Location
from patchkiln.forges.api import Api
from patchkiln.forges.throttle import Limit, Throttle


@dataclass(frozen=True)
class PullRequest:
    number: int
    url: str
    state: Literal["open", "closed", "merged"]
    branch: str | None  # None: it comes from a fork
    into: str
    head: str | None  # its last commit
    title: str  # without `draft_prefix`
    body: str
    draft_prefix: str = ""  # Gitea and GitLab mark a draft by how its title begins


class CommitStatus(NamedTuple):
    name: str
    passed: bool
    description: str
    url: str | None = None


class Forge(ABC):
    """One repository on a forge. Every method may raise `Unavailable` or `ForgeRefused`. Safe across threads."""

    GIT_USER: ClassVar[str] = "x-access-token"  # the name that git gives with a token
    WRITE_LIMITS: ClassVar[Sequence[Limit]] = ()
    HEADERS: ClassVar[dict[str, str]] = {}

    def __init__(self, settings: ForgeSettings, location: Location, ca_file: str | None, throttle: Throttle) -> None:
        self._settings, self._repo = settings, location.repo
        # An App has a limit for each owner that has installed it.
        who = self.token() if settings.token else f"{settings.app_id} {location.repo.partition('/')[0]}"
        account = hashlib.sha256(f"{location.api_url} {who}".encode()).hexdigest()[:24]
        self._api = Api(
            location.api_url, self.token, ca_file, throttle, account, self.WRITE_LIMITS, self.HEADERS, self.drop_token
        )

    def token(self) -> str:
        """A token that is good for some minutes at least, for the API and for git."""
        assert self._settings.token
        return self._settings.token.get_secret_value()

    def check_access(self) -> None:
        """Raise unless the credential can read the repository."""
        self._api.send("GET", self._path)

    @abstractmethod
    def open_pull_requests(self, branch: str | None = None) -> list[PullRequest]:
        """Those that come from that branch of this repository, or all of them. The newest is first."""

    @abstractmethod
    def last_closed(self, branch: str, into: str | None) -> PullRequest | None:
        """The newest that was closed or merged, from `branch` into that branch or into any."""

    @abstractmethod
    def create(self, branch: str, into: str, title: str, body: str, *, draft: bool) -> PullRequest:
        """It is refused, among other causes, if there is an open one already."""

    @abstractmethod
    def update(self, pull: PullRequest, title: str, body: str) -> None:
        """It stays a draft if it is one."""

    @abstractmethod
    def add_labels(self, pull: PullRequest, labels: Sequence[str]) -> None: ...

    @abstractmethod
    def set_status(self, commit: str, branch: str, status: CommitStatus) -> None:
        """It takes the place of an earlier status of the same name, so sending it twice does no harm."""

    def drop_token(self) -> bool:
        """The forge has refused the token. True if a new one can be had."""
        return False

    @property
    @abstractmethod
    def _path(self) -> str:
        """The repository's, in the API."""


class GitHubLike(Forge):
    """What Gitea's API has taken over from GitHub's."""

    def update(self, pull: PullRequest, title: str, body: str) -> None:
        self._api.send("PATCH", f"{self._path}/pulls/{pull.number}", edits(pull, title, body))

    def add_labels(self, pull: PullRequest, labels: Sequence[str]) -> None:
        self._api.send("POST", f"{self._path}/issues/{pull.number}/labels", {"labels": labels})

    @property
    def _path(self) -> str:
        return f"/repos/{quote(self._repo)}"


def split_draft(title: str) -> dict[str, str]:
    """A PullRequest's `title` and `draft_prefix`."""
    prefix = re.match(r"(?:(?:(?:WIP|Draft):|\[(?:WIP|Draft)\]|\(Draft\))\s*)*", title, re.I)
    assert prefix
    return {"title": title[prefix.end() :], "draft_prefix": prefix[0]}


def edits(pull: PullRequest, title: str, body: str, body_field: str = "body") -> dict[str, str]:
    """Only what differs is sent, so that a person's edit of the other field at the same moment is kept."""
    new_title = {"title": pull.draft_prefix + title} if title != pull.title else {}
    return new_title | ({body_field: body} if body != pull.body else {})
