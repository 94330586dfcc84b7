"""GitHub and GitHub Enterprise, with a token or as a GitHub App."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from patchkiln.config.forge import PEM
from patchkiln.errors import Fault
from patchkiln.forges.api import ForgeRefused
from patchkiln.forges.forge import CommitStatus, GitHubLike, PullRequest
from patchkiln.forges.throttle import Limit
from patchkiln.results import Model

TOKEN_USE = 45 * 60  # seconds; an installation's token lasts an hour, and a git command may hold one for minutes

_installation_tokens: dict[str, tuple[str, float]] = {}  # by account: the token, and when it was asked for


class _Id(Model):
    id: int


class _Token(Model):
    token: str


class _End(Model):
    ref: str
    sha: str
    repo: _Id | None  # None: a fork that has been deleted


class _Pull(Model):
    number: int
    html_url: str
    state: Literal["open", "closed"]
    merged_at: str | None
    title: str
    body: str | None
    head: _End
    base: _End

    def value(self) -> PullRequest:
        return PullRequest(
            number=self.number,
            url=self.html_url,
            state="merged" if self.merged_at else self.state,
            branch=self.head.ref if self.head.repo == self.base.repo else None,
            into=self.base.ref,
            head=self.head.sha,
            title=self.title,
            body=self.body or "",
        )


class GitHub(GitHubLike):
    WRITE_LIMITS = (Limit(80, 60), Limit(500, 3600))  # GitHub's limits on requests that make content
    HEADERS = {"Accept": "application/vnd.github+json", "X-GitHub-Api-Version": "2022-11-28"}

    def token(self) -> str:
        if self._settings.token:
            return super().token()
        now, account = time.time(), self._api.account
        token, made_at = _installation_tokens.get(account, ("", 0.0))
        if not 0 <= now - made_at < TOKEN_USE:
            token = self._installation_token()
            _installation_tokens[account] = token, now
        return token

    def open_pull_requests(self, branch: str | None = None) -> list[PullRequest]:
        return list(self._list(branch, state="open"))

    def last_closed(self, branch: str, into: str | None) -> PullRequest | None:
        return next((pull for pull in self._list(branch, state="closed") if into in (None, pull.into)), None)

    def create(self, branch: str, into: str, title: str, body: str, *, draft: bool) -> PullRequest:
        fields = {"head": branch, "base": into, "title": title, "body": body, "draft": draft}
        return self._api.read(_Pull, "POST", f"{self._path}/pulls", fields).value()

    def set_status(self, commit: str, branch: str, status: CommitStatus) -> None:
        state = "success" if status.passed else "failure"
        fields = {"state": state, "context": status.name, "description": status.description, "target_url": status.url}
        self._api.send("POST", f"{self._path}/statuses/{commit}", fields)

    def _list(self, branch: str | None, **query: str) -> Iterator[PullRequest]:
        if branch:
            query["head"] = f"{self._repo.partition('/')[0]}:{branch}"
        pulls = map(_Pull.value, self._api.pages(list[_Pull], f"{self._path}/pulls", per_page=100, **query))
        return (pull for pull in pulls if branch in (None, pull.branch))

    def drop_token(self) -> bool:
        _installation_tokens.pop(self._api.account, None)  # another thread may have been refused first
        return not self._settings.token

    def _installation_token(self) -> str:
        as_app = replace(self._api, token=self._app_token, write_limits=(), drop_token=lambda: False)
        try:
            installation = as_app.read(_Id, "GET", f"{self._path}/installation")
        except ForgeRefused as refusal:
            if refusal.status == 404:
                raise ForgeRefused(
                    f"GitHub App {self._settings.app_id} is not installed on {self._repo}.", 404
                ) from None
            raise
        return as_app.read(_Token, "POST", f"/app/installations/{installation.id}/access_tokens").token

    def _app_token(self) -> str:
        import jwt  # it loads the cryptography library, which only an App needs

        assert self._settings.private_key
        key = self._settings.private_key.get_secret_value()
        issued = int(time.time()) - 60  # GitHub advises this, in case our clock is ahead
        try:
            pem = key if PEM in key else Path(key).read_text(encoding="utf-8-sig")
            return jwt.encode({"iss": self._settings.app_id, "iat": issued, "exp": issued + 600}, pem, "RS256")
        except OSError as error:  # the path is not shown, in case it is a key that has lost its first line
            raise Fault(f"forge.private_key cannot be read: {error.strerror}", lasting=True) from None
        except (jwt.PyJWTError, ValueError, TypeError, AttributeError):
            raise Fault("forge.private_key is not an RSA private key in PEM form, with no passphrase.", True) from None
