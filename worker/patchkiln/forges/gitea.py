"""Gitea, and Forgejo, which has the same API."""

from collections.abc import Iterator
from typing import Literal
from urllib.parse import quote

from patchkiln.forges.api import ForgeRefused
from patchkiln.forges.forge import CommitStatus, GitHubLike, PullRequest, split_draft
from patchkiln.results import Model

PAGE = 50  # the most that Gitea gives by default


class _End(Model):
    label: str  # the branch's name; `ref` becomes that of the pull request once the branch is deleted
    sha: str
    repo_id: int


class _Pull(Model):
    number: int
    html_url: str
    state: Literal["open", "closed"]
    merged: bool
    title: str
    body: str
    head: _End
    base: _End

    def value(self) -> PullRequest:
        return PullRequest(
            number=self.number,
            url=self.html_url,
            state="merged" if self.merged else self.state,
            branch=self.head.label if self.head.repo_id == self.base.repo_id else None,
            into=self.base.label,
            head=self.head.sha,
            body=self.body,
            **split_draft(self.title),
        )


class Gitea(GitHubLike):
    def open_pull_requests(self, branch: str | None = None) -> list[PullRequest]:
        return [pull for pull in self._list("open") if branch in (None, pull.branch)]

    def last_closed(self, branch: str, into: str | None) -> PullRequest | None:
        if into and not self._may_have_had_one(branch, into):
            return None
        return next(
            (pull for pull in self._list("closed") if pull.branch == branch and into in (None, pull.into)), None
        )

    def create(self, branch: str, into: str, title: str, body: str, *, draft: bool) -> PullRequest:
        fields = {"head": branch, "base": into, "title": "WIP: " * draft + title, "body": body}
        return self._api.read(_Pull, "POST", f"{self._path}/pulls", fields).value()

    def set_status(self, commit: str, branch: str, status: CommitStatus) -> None:
        state = "success" if status.passed else "failure"
        fields = {"state": state, "context": status.name, "description": status.description}
        self._api.send("POST", f"{self._path}/statuses/{commit}", fields | {"target_url": status.url or ""})

    def _may_have_had_one(self, branch: str, into: str) -> bool:
        """The list cannot be filtered by branch, so this saves reading all of it for a branch that is new."""
        if "/" in into:  # a proxy may decode it, and the answer would then be about another branch
            return True
        head = f"{self._repo.partition('/')[0]}:{branch}"  # with no owner, a branch called `files` names another route
        try:
            self._api.send("GET", f"{self._path}/pulls/{quote(into)}/{quote(head, safe='/:')}")
        except ForgeRefused as refusal:
            if refusal.status == 404:
                return False
            raise
        return True

    def _list(self, state: str) -> Iterator[PullRequest]:
        return map(_Pull.value, self._api.pages(list[_Pull], f"{self._path}/pulls", state=state, limit=PAGE))
